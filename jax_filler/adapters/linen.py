"""The adapter for Flax Linen models, which marks their sites through `nn.intercept_methods`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jraph

from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.functions import Function, call_with
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike

if TYPE_CHECKING:
    from flax.linen import Module
    from flax.linen.module import InterceptorContext


def from_linen(
    model: "Module | Function",
    variables: Params,
    graph: GraphLike,
    *,
    sites: Sites = (),
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained Flax Linen model, without any change to its code.

    It returns `(model, params)`, and raises the same errors as `from_apply`.

    Args:
        model: a module that is called on a `GraphsTuple`, or any function
            `(variables, graph) -> logits` that applies a module without dropout. It may be jitted.
        variables: all of the model's collections. Those besides `params` are never trained.
        graph: a graph on which the attached model is checked against the original.
        sites: the submodules that aggregate over neighbours, by path (`"block/conv"`) or by class.
            Only FILLER and the Aggregation Buffer need them. A model without any also attaches, and
            `harden` and `fit_backfill` need none.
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
    apply = model.apply if isinstance(model, nn.Module) else model
    selection = Selection(sites)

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

    def run(variables: Params, graph: jraph.GraphsTuple, key: jax.Array | None) -> object:
        with nn.intercept_methods(mark):
            return call_with(apply, train_apply, (variables,), graph, key)

    others = unfreeze(dict(variables))
    params = nest(others.pop("params"), others)
    attached = AttachedModel(run, lambda weights, state: {"params": weights, **(state or {})})
    return checked(attached, params, graph, apply, selection.check_fired)
