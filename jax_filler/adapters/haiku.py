"""Haiku."""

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
    """Attaches to an unmodified Haiku model.

    Args:
        model: `hk.without_apply_rng(hk.transform(f))`, where `f` takes a `GraphsTuple`, or any
            function `(params, graph) -> logits` that applies one. It may be jitted.
        params: its trained weights.
        graph: a graph on which the result is checked.
        sites: the aggregating modules, by their name in `params` or by class.
        state: of `hk.transform_with_state`. If given, the function is `(params, state, graph)`.
        train_apply: the function with dropout, and with a key as its last argument.

    Returns and raises what `from_apply` does.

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

    def mark(method: Function, args: Any, kwargs: Any, context: Any) -> Any:
        if context.method_name != "__call__":
            return method(*args, **kwargs)
        return selection.call(context.module.module_name, context.module, method, args, kwargs)

    def marking() -> Any:
        return hk.intercept_methods(mark)

    apply: Any = getattr(model, "apply", model)
    return attach_function(apply, params, graph, state, train_apply, selection, marking)
