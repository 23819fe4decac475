"""The `graph_change` decorator, which decides where a change to a graph is computed.

Outside `jit`, JAX compiles a program for each operation, which takes longer than dropping the edges
of a small graph in NumPy. So a change is written once for both libraries, and runs in NumPy, as one
compiled program, or as part of the caller's program.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.graph.programs import takes_graphs
from jax_filler.graph.sharding import place
from jax_filler.ops import backends
from jax_filler.ops.bits import is_key
from jax_filler.ops.rows import sharded_like

Change = TypeVar("Change", bound=Callable[..., object])

# Up to this size, NumPy has finished before XLA would have compiled for a CPU.
_MOST_BYTES_ON_HOST = 1 << 28


def graph_change(change: Change) -> Change:
    """Decorates a function `change(graph, ...) -> graph` so that it runs where it is quickest.

    The function must keep all shapes, and must accept both NumPy and JAX arrays. Under a trace it
    becomes part of the caller's program. Otherwise it runs in NumPy, or as one compiled program if
    the graph is large, sharded or on an accelerator. Each new array is placed on the devices of the
    one that it replaces, and all other arrays are shared with the old graph.
    """

    def new_leaves(graph: object, *args: object, **kwargs: object) -> list[jax.Array | None]:
        pairs = zip(*map(jax.tree.leaves, (graph, change(graph, *args, **kwargs))), strict=True)
        return [None if new is old else sharded_like(old, new) for old, new in pairs]

    # Only new arrays are returned, since `jit` would copy the others.
    compiled = jax.jit(new_leaves, keep_unused=True)  # unused arguments still fix the devices

    @takes_graphs(returns="graph")
    @functools.wraps(change)
    def run(graph: Any, *args: object, **kwargs: object) -> object:
        given = jax.tree.leaves((graph, args, kwargs))
        if any(map(unstable.is_traced, given)):
            traceable, args, kwargs = jax.tree.map(_in_jax, (graph, args, kwargs))
            return _with_same_features(change(traceable, *args, **kwargs), graph)
        leaves, structure = jax.tree.flatten(graph)
        arrays = [leaf for leaf in given if isinstance(leaf, jax.Array) and not is_key(leaf)]
        is_small = sum(array.nbytes for array in arrays) <= _MOST_BYTES_ON_HOST
        is_on_host = not (arrays and backends.this_platform().is_accelerator)
        if is_on_host and is_small and all(array.is_fully_replicated for array in arrays):
            with jax.ensure_compile_time_eval():
                on_host, args, kwargs = jax.tree.map(_in_numpy, (graph, args, kwargs))
                changed = list(map(_placed_like, leaves, new_leaves(on_host, *args, **kwargs)))
        else:
            changed = compiled(graph, *args, **kwargs)
        merged = (old if new is None else new for old, new in zip(leaves, changed, strict=True))
        return _with_same_features(jax.tree.unflatten(structure, merged), graph)

    return run  # type: ignore[return-value]


def _with_same_features(changed: Any, graph: Any) -> object:
    """Returns `changed` with the very object `graph.nodes`, if the feature arrays are the same.

    Methods recognise features by object identity, which a sparse matrix loses when its pytree is
    flattened and rebuilt.
    """
    pairs = zip(jax.tree.leaves(changed.nodes), jax.tree.leaves(graph.nodes), strict=True)
    is_same = all(new is old for new, old in pairs)
    return dataclasses.replace(changed, nodes=graph.nodes) if is_same else changed


def _in_jax(leaf: object) -> object:
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _in_numpy(leaf: object) -> object:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf) else leaf


def _placed_like(old: object, new: ArrayLike | None) -> ArrayLike | None:
    """Puts `new` on the devices of `old`, if that is a JAX array. None, for unchanged, stays."""
    if new is None or not isinstance(old, jax.Array):
        return new
    return place(new, old.sharding) if old.committed else jax.device_put(new)
