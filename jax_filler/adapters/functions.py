"""The adapters for models that are plain JAX functions.

`from_apply` takes a whole forward pass, and `from_layers` builds one from a stack of layers. The
helpers that call a user's function also serve the adapters of the frameworks.
"""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import chex
import jax
import jraph

from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.marks import call_marked, node_array
from jax_filler.adapters.padding import with_spare_row
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.adapters.tracing import Keys
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike
from jax_filler.models.base import Rngs

# A user's function. Each adapter's docstring says which arguments it gets.
Function = Callable[..., object]


def from_apply(
    apply: Function,
    params: chex.ArrayTree,
    graph: GraphLike,
    *,
    sites: Sites = (),
    state: chex.ArrayTree | None = None,
    rngs: Rngs | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained model that is any JAX function of its weights and a graph.

    Args:
        apply: a function `(params, graph) -> logits`, without dropout. It may be jitted. The logits
            are `[nodes, classes]`, or `[graphs, classes]` for a model of whole graphs. They may
            also be the nodes of a `GraphsTuple`, or come first in a tuple.
        params: its trained weights, a pytree of float arrays. They may be traced, or be a stack of
            several seeds' weights, whose leading axis the returned params then have too.
        graph: a graph on which the attached model is checked against the original.
        sites: the functions that aggregate over neighbours: your own, or jraph's layers such as
            `jraph.GraphConvolution`. Each call of one is a site, as is a layer wrapped in `site`.
            Only FILLER and the Aggregation Buffer need sites.
        state: arrays that are not trained, such as running statistics. If it is given, `apply`
            takes `(params, state, graph)`.
        rngs: a key or a dict of keys, for a model that draws random numbers even when it predicts.
            If it is given, `apply` takes it as its last argument. Training derives new keys.
        train_apply: a version of `apply` with dropout, which takes a key as its last argument.
            `train` uses it.

    Returns:
        The attached model and its params, for `harden`, `evaluate` and the `fit_*` functions.

    Raises:
        InputError: if a site never runs, ignores the edges or is random, or if the attached model
            with a zero correction does not give the original logits.

    Example:
        >>> import jraph
        >>> def mean(graph, h):
        ...     return h + jraph.segment_mean(h[graph.senders], graph.receivers, len(h))
        >>> def apply(kernel, graph):
        ...     return mean(graph, graph.nodes @ kernel)
        >>> kernel = np.eye(300, 6, dtype="float32")
        >>> model, params = jf.adapters.from_apply(apply, kernel, graph, sites=mean)
        >>> model
        AttachedModel with 6 classes and the sites
          mean: 6 -> 6
    """
    selection = Selection(sites)
    return attach_function(apply, params, graph, state, rngs, train_apply, selection, nullcontext)


def attach_function(
    apply: Function,
    params: chex.ArrayTree,
    graph: GraphLike,
    state: chex.ArrayTree | None,
    rngs: Rngs | None,
    train_apply: Function | None,
    selection: Selection,
    marking: Callable[[], AbstractContextManager[object]],
) -> tuple[AttachedModel, Params]:
    """Does the work of `from_apply`, with a way for a framework to mark the sites.

    The model is traced inside the context `marking()`, which must mark the calls of the submodules
    in `selection`. The original that it is checked against runs outside that context.
    """
    has_state = state is not None

    def restore(weights: chex.ArrayTree, kept: chex.ArrayTree | None) -> chex.ArrayTree:
        return (weights, state if kept is None else kept) if has_state else weights

    def call(weights: Any, graph: jraph.GraphsTuple, keys: Keys) -> object:
        return call_with(apply, train_apply, weights if has_state else (weights,), graph, keys)

    def run(weights: object, graph: jraph.GraphsTuple, keys: Keys) -> object:
        with marking():
            return call(weights, graph, keys)

    model = AttachedModel(run, restore, Keys(rngs=rngs))
    return checked(model, nest(params, state), graph, call, selection)


def call_with(
    apply: Function,
    train_apply: Function | None,
    weights: tuple[object, ...],
    graph: jraph.GraphsTuple,
    keys: Keys,
) -> object:
    """Calls `train_apply` if there is one and a key for it, and otherwise calls `apply`.

    A model with neither a `train_apply` nor `rngs` therefore trains without dropout.
    """
    if keys.dropout is not None and train_apply is not None:
        return train_apply(*weights, graph, keys.dropout)
    return apply(*weights, graph) if keys.rngs is None else apply(*weights, graph, keys.rngs)


def from_layers(
    layers: Mapping[str, Function | tuple[Function, Function]],
    params: chex.ArrayTree,
    graph: GraphLike,
) -> tuple[AttachedModel, Params]:
    """Builds a model from a stack of plain functions. Each layer computes

        z = aggregate(params, graph, h) + correction
        h = update(params, z, h)

    Each `aggregate` becomes a site, the place where FILLER and the Aggregation Buffer add their
    correction. `harden` and `fit_backfill` need no sites. The function returns `(model, params)`,
    and raises the same errors as `from_apply`.

    Args:
        layers: a dict from each site's name to `(aggregate, update)` or to `aggregate` alone, in
            the order in which they run. `aggregate` gets a `GraphsTuple` whose nodes are `h`. If it
            returns a `GraphsTuple`, the next layer gets that one's edges and globals. `update` sees
            no padding, so it may take statistics over all nodes.
        params: the trained weights of all layers. Each function gets all of them.
        graph: a graph on which the model is checked against a plain run of the layers.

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

    def run(
        params: chex.ArrayTree, graph: jraph.GraphsTuple, keys: Keys, padded: bool = True
    ) -> object:
        for name, (aggregate, update) in stack.items():
            h = graph.nodes
            result = call_marked(name, functools.partial(aggregate, params), graph, h)
            z = node_array(result, f"Site {name!r}")
            if update is not None and padded:
                z = with_spare_row(cast(jax.Array, update(params, z[:-1], h[:-1])))
            elif update is not None:
                z = cast(jax.Array, update(params, z, h))
            graph = (result if isinstance(result, jraph.GraphsTuple) else graph)._replace(nodes=z)
        return graph.nodes

    model = AttachedModel(run, lambda weights, state: weights, Keys())
    return checked(model, nest(params), graph, functools.partial(run, padded=False), Selection(()))


def _aggregate_and_update(name: object, layer: object) -> tuple[Function, Function | None]:
    """Checks one entry of `layers`, and returns its two functions. The update may be None."""
    match name, layer:
        case str(), (aggregate, update) if callable(aggregate) and callable(update):
            return aggregate, update
        case str(), aggregate if callable(aggregate):
            return aggregate, None
    raise InputError(
        f"Layer {name!r} needs a string as its name, and (aggregate, update) or aggregate alone."
    )
