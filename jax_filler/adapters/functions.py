"""Models that are plain functions."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import chex
import jax
import jraph

from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.marks import call_marked, node_array
from jax_filler.adapters.padding import with_spare_row
from jax_filler.adapters.selection import Selection
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike

Function = Callable[..., Any]


def from_apply(
    apply: Function,
    params: chex.ArrayTree,
    graph: GraphLike,
    *,
    state: chex.ArrayTree | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to any JAX function whose aggregations are wrapped in `site`.

    Args:
        apply: `(params, graph) -> logits`, without dropout. It may be jitted. The logits may also
            be the nodes of a `GraphsTuple`, or come first in a tuple.
        params: its trained weights, a pytree of float arrays.
        graph: a graph on which the result is checked.
        state: arrays that are not trained. If given, `apply` is `(params, state, graph)`.
        train_apply: `apply` with dropout, and with a key as its last argument. `train` uses it.

    Returns:
        The model and its params, for `fit_filler`, `fit_buffer` and `evaluate`.

    Raises:
        InputError: if a site never fires, ignores the graph or is random, or if a zero correction
            does not give the original logits.

    Example:
        >>> import jraph
        >>> def mean(graph, h):
        ...     return h + jraph.segment_mean(h[graph.senders], graph.receivers, len(h))
        >>> def apply(kernel, graph):
        ...     return jf.adapters.site("conv", mean)(graph, graph.nodes @ kernel)
        >>> model, params = jf.adapters.from_apply(apply, np.eye(300, 6, dtype="float32"), graph)
        >>> model
        AttachedModel with 6 classes and the sites
          conv: 6 -> 6
    """
    return attach_function(apply, params, graph, state, train_apply, Selection(()), nullcontext)


def attach_function(
    apply: Function,
    params: chex.ArrayTree,
    graph: GraphLike,
    state: Any,
    train_apply: Function | None,
    selection: Selection,
    marking: Callable[[], AbstractContextManager[Any]],
) -> tuple[AttachedModel, Params]:
    """`from_apply`, for a framework that marks the `selection` inside the context `marking()`."""
    has_state = state is not None

    def restore(weights: Any, kept: Any) -> Any:
        return (weights, state if kept is None else kept) if has_state else weights

    def call(weights: Any, graph: jraph.GraphsTuple, key: jax.Array | None = None) -> Any:
        return call_with(apply, train_apply, weights if has_state else (weights,), graph, key)

    def run(weights: Any, graph: jraph.GraphsTuple, key: jax.Array | None) -> Any:
        with marking():
            return call(weights, graph, key)

    model = AttachedModel(run, restore)
    return checked(model, nest(params, state), graph, call, selection.check_fired)


def call_model(model: Function, graph: jraph.GraphsTuple) -> Any:
    return model(graph)


def call_with(
    apply: Function,
    train_apply: Function | None,
    weights: tuple[Any, ...],
    graph: jraph.GraphsTuple,
    key: jax.Array | None,
) -> Any:
    """A model without a `train_apply` trains without dropout."""
    if key is None or train_apply is None:
        return apply(*weights, graph)
    return train_apply(*weights, graph, key)


def from_layers(
    layers: Mapping[str, Function | tuple[Function, Function]],
    params: chex.ArrayTree,
    graph: GraphLike,
) -> tuple[AttachedModel, Params]:
    """Makes a model of a stack of plain functions.

        z = aggregate(params, graph, h) + correction
        h = update(params, z, h)

    Args:
        layers: for each site's name, in order, `(aggregate, update)`, or `aggregate` alone.
            `aggregate` gets a `GraphsTuple` whose nodes are `h`. If it returns one, the next layer
            gets that one's edges and globals. `update` sees no padding, so it may take statistics
            over all nodes.
        params: the trained weights of all layers. Each function gets the whole of them.
        graph: a graph on which the result is checked.

    Returns and raises what `from_apply` does.

    Example:
        >>> import jraph
        >>> def aggregate(kernel, graph, h):
        ...     return jraph.segment_sum((h @ kernel)[graph.senders], graph.receivers, len(h))
        >>> kernel = np.eye(300, 6, dtype="float32")
        >>> model, params = jf.adapters.from_layers({"conv": aggregate}, kernel, graph)
        >>> model.apply(params, graph).shape
        (2000, 6)
    """
    if not isinstance(layers, Mapping):
        raise InputError("layers must be a dict from each site's name to (aggregate, update).")
    stack = {name: _aggregate_and_update(name, layer) for name, layer in layers.items()}

    def run(params: Any, graph: jraph.GraphsTuple, key: Any = None, padded: bool = True) -> Any:
        for name, (aggregate, update) in stack.items():
            h: Any = graph.nodes
            result = call_marked(name, functools.partial(aggregate, params), graph, h)
            z = node_array(result, f"Site {name!r}")
            if update is not None and padded:
                z = with_spare_row(update(params, z[:-1], h[:-1]))
            elif update is not None:
                z = update(params, z, h)
            graph = (result if isinstance(result, jraph.GraphsTuple) else graph)._replace(nodes=z)
        return graph.nodes

    model = AttachedModel(run, lambda weights, state: weights)
    return checked(model, nest(params), graph, functools.partial(run, padded=False))


def _aggregate_and_update(name: Any, layer: Any) -> tuple[Function, Function | None]:
    match name, layer:
        case str(), (aggregate, update) if callable(aggregate) and callable(update):
            return aggregate, update
        case str(), aggregate if callable(aggregate):
            return aggregate, None
    raise InputError(
        f"Layer {name!r} needs a string as its name, and (aggregate, update) or aggregate alone."
    )
