"""The adapter for Haiku models, which marks their sites through `hk.intercept_methods`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

import chex

from jax_filler.adapters.attached import AttachedModel
from jax_filler.adapters.functions import Function, attach_function
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.core import Params
from jax_filler.graph import GraphLike
from jax_filler.models.base import Rngs

if TYPE_CHECKING:
    import haiku


def from_haiku(
    model: "haiku.Transformed | haiku.TransformedWithState | Function",
    params: chex.ArrayTree,
    graph: GraphLike,
    *,
    sites: Sites = (),
    state: chex.ArrayTree | None = None,
    rngs: Rngs | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained Haiku model, without any change to its code.

    It returns `(model, params)`, as `from_apply` does. That function also says which outputs and
    weights are accepted, and which errors are raised.

    Args:
        model: `hk.without_apply_rng(hk.transform(f))`, where `f` takes a `GraphsTuple`, or any
            function `(params, graph) -> logits` that applies such a model. It may be jitted.
        params: its trained weights.
        graph: a graph on which the attached model is checked against the original.
        sites: the modules that aggregate over neighbours, by their name in `params` or by class.
            Functions and jraph's layers can be named too, as in `from_apply`. Only FILLER and the
            Aggregation Buffer need sites.
        state: the state of a model from `hk.transform_with_state`. If it is given, the function
            takes `(params, state, graph)`.
        rngs: the key of a model that is not wrapped in `hk.without_apply_rng`. A function takes it
            as its last argument. Training derives new keys.
        train_apply: a version of the function with dropout, which takes a key as its last argument.
            `train` uses it.

    Example:
        >>> import haiku as hk
        >>> class Conv(hk.Module):
        ...     def __call__(self, graph):
        ...         h = hk.Linear(6)(graph.nodes)
        ...         return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))
        >>> net = hk.without_apply_rng(hk.transform(lambda graph: Conv()(graph)))
        >>> weights = jax.jit(net.init)(key, data.graph)
        >>> model, params = jf.adapters.from_haiku(net, weights, graph, sites="conv")
    """
    import haiku as hk

    selection = Selection(sites)

    def mark(
        method: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: "haiku.MethodContext",
    ) -> object:
        if context.method_name != "__call__":
            return method(*args, **kwargs)
        return selection.call(context.module.module_name, context.module, method, args, kwargs)

    def marking() -> AbstractContextManager[object]:
        return hk.intercept_methods(mark)

    def apply(*arguments: object) -> object:
        if not isinstance(model, hk.Transformed | hk.TransformedWithState):
            return model(*arguments)
        if rngs is None:
            return model.apply(*arguments)
        *weights, graph, key = arguments
        return model.apply(*weights, key, graph)

    return attach_function(apply, params, graph, state, rngs, train_apply, selection, marking)
