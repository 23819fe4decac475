"""The adapter for Haiku models, which marks their sites through `hk.intercept_methods`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import chex

from jax_filler.adapters.attached import AttachedModel
from jax_filler.adapters.functions import Function, attach_function
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.core import Params
from jax_filler.graph import GraphLike

if TYPE_CHECKING:
    import haiku


def from_haiku(
    model: "haiku.Transformed | haiku.TransformedWithState | Function",
    params: chex.ArrayTree,
    graph: GraphLike,
    *,
    sites: Sites = (),
    state: chex.ArrayTree | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained Haiku model, without any change to its code.

    It returns `(model, params)`, and raises the same errors as `from_apply`.

    Args:
        model: `hk.without_apply_rng(hk.transform(f))`, where `f` takes a `GraphsTuple`, or any
            function `(params, graph) -> logits` that applies such a model. It may be jitted.
        params: its trained weights.
        graph: a graph on which the attached model is checked against the original.
        sites: the modules that aggregate over neighbours, by their name in `params` or by class.
            Only FILLER and the Aggregation Buffer need them. A model without any also attaches, and
            `harden` and `fit_backfill` need none.
        state: the state of a model from `hk.transform_with_state`. If it is given, the function
            takes `(params, state, graph)`.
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

    apply: Any = getattr(model, "apply", model)
    return attach_function(apply, params, graph, state, train_apply, selection, marking)
