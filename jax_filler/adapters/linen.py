"""The adapter for Flax Linen models, which marks their sites through `nn.intercept_methods`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jraph

from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.functions import Function, call_with
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.adapters.tracing import Keys
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike
from jax_filler.models.base import Rngs

if TYPE_CHECKING:
    from flax.linen import Module
    from flax.linen.module import InterceptorContext


def from_linen(
    model: "Module | Function",
    variables: Params,
    graph: GraphLike,
    *,
    sites: Sites = (),
    rngs: Rngs | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained Flax Linen model, without any change to its code.

    It returns `(model, params)`, as `from_apply` does. That function also says which outputs and
    weights are accepted, and which errors are raised.

    Args:
        model: a module that is called on a `GraphsTuple`, or any function
            `(variables, graph) -> logits` that applies a module without dropout. It may be jitted.
        variables: all of the model's collections. Those besides `params` are never trained.
        graph: a graph on which the attached model is checked against the original.
        sites: the submodules that aggregate over neighbours, by path (`"block/conv"`) or by class.
            Functions and jraph's layers can be named too, as in `from_apply`. Only FILLER and the
            Aggregation Buffer need sites.
        rngs: the `rngs` of a module that draws random numbers even when it predicts. A function
            takes them as its last argument. Training derives new keys.
        train_apply: a function `(variables, graph, key) -> logits` with dropout. `train` uses it.

    Example:
        >>> import flax.linen as nn
        >>> class Conv(nn.Module):
        ...     @nn.compact
        ...     def __call__(self, graph):
        ...         h = nn.Dense(6)(graph.nodes)
        ...         return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))
        >>> net = nn.Sequential([Conv()])
        >>> variables = jax.jit(net.init)(key, data.graph)
        >>> model, params = jf.adapters.from_linen(net, variables, graph, sites=Conv)
        >>> [site.name for site in model.sites]
        ['layers_0']
    """
    import flax.linen as nn
    from flax.core import unfreeze

    if not isinstance(variables, Mapping) or "params" not in variables:
        raise InputError('variables must hold all collections, as in {"params": ...}.')
    selection = Selection(sites)

    def apply(variables: Params, graph: jraph.GraphsTuple, *rngs: Rngs) -> object:
        if isinstance(model, nn.Module):
            return model.apply(variables, graph, rngs=rngs[0] if rngs else None)  # type: ignore[arg-type]
        return model(variables, graph, *rngs)

    def mark(
        method: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        context: "InterceptorContext",
    ) -> object:
        module = context.module
        if context.method_name != "__call__" or module.scope is None:
            return method(*args, **kwargs)
        return selection.call("/".join(module.path), module, method, args, kwargs)

    def call(variables: Params, graph: jraph.GraphsTuple, keys: Keys) -> object:
        return call_with(apply, train_apply, (variables,), graph, keys)

    def run(variables: Params, graph: jraph.GraphsTuple, keys: Keys) -> object:
        with nn.intercept_methods(mark):
            return call(variables, graph, keys)

    def restore(weights: Params, state: Params | None) -> Params:
        return {"params": weights, **(state or {})}

    others = unfreeze(dict(variables))
    params = nest(others.pop("params"), others)
    return checked(AttachedModel(run, restore, Keys(rngs=rngs)), params, graph, call, selection)
