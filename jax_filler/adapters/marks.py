"""Marks where a site begins and ends, so that it can be found in the model's jaxpr.

A site is a layer that aggregates over neighbours. Its inputs and its output pass through JAX's
`checkpoint_name`, which computes the identity but leaves a named equation in the jaxpr. A mark that
stays behind in one of the user's caches therefore changes no result.
"""

import functools
from collections.abc import Callable, Iterator
from typing import TypeGuard, TypeVar, cast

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

    Use it to give a site a name of your choice, or to mark only some calls of a layer. Every
    adapter of a JAX model finds these marks, beside those that its `sites` argument asks for.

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
    args, kwargs = mark_inputs((args, kwargs), name)
    try:
        result = layer(*args, **kwargs)
    except Exception as error:
        blame(error, name)
        raise
    return mark_output(result, name)


def blame(error: BaseException, name: str) -> None:
    """Adds a note to `error` which says that it was raised inside the site `name`."""
    error.add_note(f"{_NOTE}{name!r}")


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


def node_array(result: object, source: str) -> jax.Array:
    """Extracts the node states from what a layer or a model returned.

    They may be the result itself, the nodes of a `GraphsTuple`, or first in a tuple or list.
    `source` names the layer or the model in the error for anything else.
    """
    if isinstance(result, jraph.GraphsTuple):
        result = result.nodes
    elif _is_sequence(result) and result:
        return node_array(result[0], source)
    if not _is_table(result):
        is_array = isinstance(result, jax.Array | np.ndarray)
        found = jax.typeof(result).str_short() if is_array else type(result).__name__
        raise InputError(
            f"{source} must return floats [nodes, width], alone, as the nodes of a GraphsTuple or "
            f"first in a tuple. It returned {found}."
        )
    return jnp.asarray(result)


def _is_sequence(value: object) -> TypeGuard[tuple[object, ...] | list[object]]:
    """Whether the value is a plain tuple or list. A named tuple is neither."""
    return type(value) in (tuple, list)


def _is_table(value: object) -> TypeGuard[jax.Array | np.ndarray]:
    """Whether the value is a float array with at least two axes, as node states are."""
    return (
        isinstance(value, jax.Array | np.ndarray)
        and value.ndim >= 2
        and jnp.issubdtype(value.dtype, jnp.floating)
    )


def mark_inputs(value: Result, name: str) -> Result:
    """Marks every traced float table in nested tuples, lists and dicts, and in a graph's nodes."""
    # `jax.tree.map` is no use here: it would copy arguments that have state, such as `nnx.Rngs`.
    marked: object = value
    if isinstance(value, jraph.GraphsTuple):
        marked = value._replace(nodes=mark_inputs(value.nodes, name))
    elif _is_sequence(value):
        marked = type(value)(mark_inputs(item, name) for item in value)
    elif isinstance(value, dict) and type(value) is dict:
        marked = {key: mark_inputs(item, name) for key, item in value.items()}
    elif unstable.is_traced(value) and _is_table(value):
        marked = checkpoint_name(value, f"{INPUT} {name}")
    return cast(Result, marked)


def mark_output(result: Result, name: str) -> Result:
    """Marks the node states in a layer's result, and leaves the rest of the result as it is."""
    if _is_sequence(result) and result:
        return cast(Result, type(result)([mark_output(result[0], name), *result[1:]]))
    z = checkpoint_name(node_array(result, f"Site {name!r}"), f"{OUTPUT} {name}")
    return cast(Result, result._replace(nodes=z) if isinstance(result, jraph.GraphsTuple) else z)
