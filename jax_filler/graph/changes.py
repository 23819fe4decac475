"""Where a change to a graph is computed: in NumPy, as one program, or in the caller's."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.graph.sharding import place
from jax_filler.ops.bits import is_key
from jax_filler.ops.parts import dealt_like

Change = TypeVar("Change", bound=Callable[..., Any])

# Up to here NumPy has finished before XLA would have compiled.
_MOST_BYTES_ON_HOST = 1 << 28


def graph_change(change: Change) -> Change:
    """Decorates `change(graph, ...) -> graph`, which keeps shapes and takes NumPy or JAX arrays.

    Under a trace it is part of the caller's program. Otherwise it runs in NumPy, or for a large
    graph as one program. New arrays lie where the old ones did, and all others are shared.
    Of a partitioned graph, `change` gets the `parts`.
    """

    def new_leaves(graph: Any, *args: Any, **kwargs: Any) -> list[Any]:
        pairs = zip(*map(jax.tree.leaves, (graph, change(graph, *args, **kwargs))), strict=True)
        return [None if new is old else dealt_like(old, new) for old, new in pairs]

    # Only new arrays are returned, since `jit` would copy the others.
    compiled = jax.jit(new_leaves, keep_unused=True)  # the arguments bring the devices

    @functools.wraps(change)
    def run(graph: Any, *args: Any, **kwargs: Any) -> Any:
        if graph.parts is not graph:
            return graph.with_parts(run(graph.parts, *args, **kwargs))
        given = jax.tree.leaves((graph, args, kwargs))
        if any(map(unstable.is_traced, given)):
            traceable, args, kwargs = jax.tree.map(_in_jax, (graph, args, kwargs))
            return _with_same_features(change(traceable, *args, **kwargs), graph)
        leaves, structure = jax.tree.flatten(graph)
        arrays = [leaf for leaf in given if isinstance(leaf, jax.Array) and not is_key(leaf)]
        is_small = sum(array.nbytes for array in arrays) <= _MOST_BYTES_ON_HOST
        if is_small and all(array.is_fully_replicated for array in arrays):
            with jax.ensure_compile_time_eval():
                on_host, args, kwargs = jax.tree.map(_in_numpy, (graph, args, kwargs))
                changed = list(map(_placed_like, leaves, new_leaves(on_host, *args, **kwargs)))
        else:
            changed = compiled(graph, *args, **kwargs)
        merged = (old if new is None else new for old, new in zip(leaves, changed, strict=True))
        return _with_same_features(jax.tree.unflatten(structure, merged), graph)

    return run  # type: ignore[return-value]


def _with_same_features(changed: Any, graph: Any) -> Any:
    """Methods know the features by identity, which a rebuilt sparse matrix would lose."""
    pairs = zip(jax.tree.leaves(changed.nodes), jax.tree.leaves(graph.nodes), strict=True)
    is_same = all(new is old for new, old in pairs)
    return dataclasses.replace(changed, nodes=graph.nodes) if is_same else changed


def _in_jax(leaf: Any) -> Any:
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def _in_numpy(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_key(leaf) else leaf


def _placed_like(old: Any, new: np.ndarray | None) -> Any:
    if new is None or not isinstance(old, jax.Array):
        return new
    return place(new, old.sharding) if old.committed else jax.device_put(new)
