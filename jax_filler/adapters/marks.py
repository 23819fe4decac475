"""Marks where a site begins and ends, so that it can be found in the model's jaxpr.

A site is a layer that aggregates over neighbours. Its inputs and its output pass through JAX's
`checkpoint_name`, which computes the identity but leaves a named equation in the jaxpr. A mark that
stays behind in one of the user's caches therefore changes no result.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import jraph
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from jax_filler import unstable
from jax_filler.errors import InputError

Result = TypeVar("Result")

INPUT, OUTPUT = "jax_filler.input", "jax_filler.output"
_NOTE = "Raised in site "


def site(name: str, layer: Callable[..., Result]) -> Callable[..., Result]:
    """Returns `layer`, marked as an aggregation that can be corrected. Its results do not change.

    Use it where there is no module to name in `sites`, as for the closure that
    `jraph.GraphConvolution` returns. Every adapter of a JAX model finds these marks. Only FILLER
    and the Aggregation Buffer need them: a model without any site also attaches, and `harden` and
    `fit_backfill` need none.

    Args:
        name: the site's key in `params["corrections"]`.
        layer: a function that takes the node states, as an array or in a `GraphsTuple`, among any
            other arguments. It returns new node states, as an array, in a `GraphsTuple` or first in
            a tuple.

    Example:
        >>> double = jf.adapters.site("conv", lambda h: 2 * h)
        >>> double(jnp.ones((1, 2))).tolist()
        [[2.0, 2.0]]
    """
    if not isinstance(name, str) or not name or not callable(layer):
        raise InputError("A site is a name and a function, as in site('conv1', layer).")
    return functools.partial(call_marked, name, layer)


def call_marked(
    name: str, layer: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    """Calls `layer` with a mark on its output, and on each argument that could be node states.

    Which of the marked arguments really holds the node states is decided later, from the trace. An
    exception from the layer gets a note with the site's name, which `culprit` reads.
    """
    args, kwargs = _mark_inputs((args, kwargs), f"{INPUT} {name}")
    try:
        result = layer(*args, **kwargs)
    except Exception as error:
        error.add_note(f"{_NOTE}{name!r}")
        raise
    return _mark_output(result, name)


def culprit(error: Exception) -> str:
    """Returns the subject for a message about `error`: the site that raised it, or "The model"."""
    notes = [note for note in getattr(error, "__notes__", ()) if note.startswith(_NOTE)]
    return f"Site {notes[0].removeprefix(_NOTE)}" if notes else "The model"


def read_mark(equation: unstable.Equation) -> tuple[str, str] | None:
    """Returns `INPUT` or `OUTPUT` with the site's name if the equation is a mark, or else None."""
    if equation.primitive.name != "name":
        return None
    kind, _, name = str(equation.params["name"]).partition(" ")
    return (kind, name) if kind in (INPUT, OUTPUT) else None


def marks_inside(equation: unstable.Equation) -> Iterator[str]:
    """Yields the site's name for each mark in the equation's branches or body, at any depth."""
    for value in equation.params.values():
        for body in value if isinstance(value, tuple) else (value,):
            for inner in getattr(body, "eqns", ()):
                if mark := read_mark(inner):
                    yield mark[1]
                yield from marks_inside(inner)


def node_array(result: Any, source: str) -> jax.Array:
    """Extracts the node states from what a layer or a model returned.

    They may be the result itself, the nodes of a `GraphsTuple`, or first in a tuple or list.
    `source` names the layer or the model in the error for anything else.
    """
    if isinstance(result, jraph.GraphsTuple):
        result = result.nodes
    elif type(result) in (tuple, list) and result:
        return node_array(result[0], source)
    if not _is_table(result):
        shape = f" {result.dtype}{list(result.shape)}" if hasattr(result, "dtype") else ""
        raise InputError(
            f"{source} must return floats [nodes, width], alone, as the nodes of a GraphsTuple or "
            f"first in a tuple. It returned {type(result).__name__}{shape}."
        )
    return jnp.asarray(result)


def _is_table(value: object) -> bool:
    """Whether the value is a float array with at least two axes, as node states are."""
    return (
        isinstance(value, jax.Array | np.ndarray)
        and value.ndim >= 2
        and jnp.issubdtype(value.dtype, jnp.floating)
    )


def _mark_inputs(value: Any, label: str) -> Any:
    """Marks every traced float table in nested tuples, lists and dicts, and in a graph's nodes."""
    # `jax.tree.map` is no use here: it would copy arguments that have state, such as `nnx.Rngs`.
    if isinstance(value, jraph.GraphsTuple):
        return value._replace(nodes=_mark_inputs(value.nodes, label))
    if type(value) in (tuple, list):
        return type(value)(_mark_inputs(item, label) for item in value)
    if type(value) is dict:
        return {key: _mark_inputs(item, label) for key, item in value.items()}
    is_traced = unstable.is_traced(value)
    return checkpoint_name(value, label) if is_traced and _is_table(value) else value


def _mark_output(result: Any, name: str) -> Any:
    """Marks the node states in a layer's result, and leaves the rest of the result as it is."""
    if type(result) in (tuple, list) and result:
        return type(result)([_mark_output(result[0], name), *result[1:]])
    z = checkpoint_name(node_array(result, f"Site {name!r}"), f"{OUTPUT} {name}")
    return result._replace(nodes=z) if isinstance(result, jraph.GraphsTuple) else z
