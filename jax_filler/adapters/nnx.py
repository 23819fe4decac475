"""The adapter for Flax NNX models.

The model is split into its arrays and its structure, and merged into a fresh copy for each trace.
In that copy each chosen submodule gets a subclass that marks its calls as a site.
"""

from typing import TYPE_CHECKING, Any

import jraph

from jax_filler.adapters.arrays import FloatArrays, FloatSplit
from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.functions import Function, call_with
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.adapters.tracing import Keys
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike
from jax_filler.models.base import Rngs
from jax_filler.startup import check_version

if TYPE_CHECKING:
    from flax.nnx import Module


def from_nnx(
    model: "Module",
    graph: GraphLike,
    *,
    sites: Sites = (),
    apply: Function | None = None,
    rngs: Rngs | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a copy of a trained Flax NNX model. Call the model's `eval()` first.

    It returns `(model, params)`, as `from_apply` does. That function also says which outputs and
    weights are accepted, and which errors are raised.

    Args:
        model: the trained module. Only its `nnx.Param`s are ever trained.
        graph: a graph on which the attached model is checked against the original.
        sites: the submodules that aggregate over neighbours, by path (`"convs/0"`) or by class.
            Functions and jraph's layers can be named too, as in `from_apply`. Only FILLER and the
            Aggregation Buffer need sites.
        apply: a function `(model, graph) -> logits`, which may be jitted. By default the call is
            `model(graph)`.
        rngs: a key or a dict of keys, for a model that draws random numbers even when it predicts.
            By default the call is then `model(graph, rngs=nnx.Rngs(rngs))`, and an `apply` takes
            them as its last argument. Training derives new keys.
        train_apply: a function `(model, graph, key) -> logits` with dropout. `train` uses it.

    Example:
        >>> from flax import nnx
        >>> class Conv(nnx.Linear):
        ...     def __call__(self, graph):
        ...         h = super().__call__(graph.nodes)
        ...         return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))
        >>> net = nnx.Sequential(Conv(300, 6, rngs=nnx.Rngs(0)))
        >>> model, params = jf.adapters.from_nnx(net, graph, sites=Conv)
        >>> [site.name for site in model.sites]
        ['layers/0']
    """
    check_version("flax", InputError)
    from flax import nnx

    if not isinstance(model, nnx.Module):
        raise InputError(f"Expected an nnx.Module, but got {type(model).__name__}.")
    selection = Selection(sites)
    definition, *parts = nnx.split(model, nnx.Param, ...)
    trained, others = (FloatSplit(nnx.to_pure_dict(part)) for part in parts)
    marked_classes = {
        path: _marked_class(name, module, selection)
        for path, module in nnx.iter_modules(model)
        if selection.includes(name := "/".join(map(str, path)), module)
    }

    def restore(weights: FloatArrays, state: FloatArrays | None) -> "Module":
        is_one = trained.is_one_seed(weights)
        return nnx.merge(
            definition, trained.rebuild(weights, is_one), others.rebuild(state, is_one)
        )

    def call_model(copy: Function, graph: jraph.GraphsTuple, rngs: Rngs | None = None) -> object:
        return copy(graph) if rngs is None else copy(graph, rngs=nnx.Rngs(rngs))

    def call(copy: "Module", graph: jraph.GraphsTuple, keys: Keys) -> object:
        return call_with(apply or call_model, train_apply, (copy,), graph, keys)

    def run(copy: "Module", graph: jraph.GraphsTuple, keys: Keys) -> object:
        for path, module in list(nnx.iter_modules(copy)):
            if path in marked_classes:
                # A wrapper would hide the module's attributes, and move its variables.
                object.__setattr__(module, "__class__", marked_classes[path])
        return call(copy, graph, keys)

    attached = AttachedModel(run, restore, Keys(rngs=rngs))
    return checked(attached, nest(trained.floats, others.floats), graph, call, selection)


def _marked_class(path: str, module: "Module", selection: Selection) -> type:
    """Returns a subclass of the module's class whose `__call__` is marked as the site `path`."""
    base: Any = type(module)

    def call(self: "Module", /, *args: object, **kwargs: object) -> object:
        return selection.call(path, self, base.__call__, (self, *args), kwargs)

    return type(base)(base.__name__, (base,), {"__call__": call})
