"""The adapter for Equinox models.

An Equinox module is a pytree, so its sites are marked by building a copy in which each chosen
submodule is wrapped.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jraph

from jax_filler.adapters.arrays import FloatArrays, FloatSplit
from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.functions import Function, call_with
from jax_filler.adapters.marks import call_marked
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.adapters.tracing import Keys
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike
from jax_filler.models.base import Rngs

if TYPE_CHECKING:
    import equinox


def from_equinox(
    model: "equinox.Module",
    graph: GraphLike,
    *,
    sites: Sites = (),
    state: "equinox.nn.State | None" = None,
    apply: Function | None = None,
    rngs: Rngs | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained Equinox model. Pass it through `eqx.nn.inference_mode` first.

    It returns `(model, params)`, as `from_apply` does. That function also says which outputs and
    weights are accepted, and which errors are raised.

    Args:
        model: the trained module. Its float arrays are the weights.
        graph: a graph on which the attached model is checked against the original.
        sites: the submodules that aggregate over neighbours, by path (`"convs/0"`) or by class.
            Functions and jraph's layers can be named too, as in `from_apply`. Only FILLER and the
            Aggregation Buffer need sites.
        state: the module's `eqx.nn.State`, if it has one.
        apply: a function `(model, graph) -> logits`, or with a state
            `(model, state, graph) -> logits`. It may be jitted. By default the call is
            `model(graph)` or `model(graph, state)`.
        rngs: a key, for a model that draws random numbers even when it predicts. By default the
            model gets it as `key=`, and an `apply` as its last argument. Training derives new keys.
        train_apply: a version of `apply` with dropout, which takes a key as its last argument.
            `train` uses it.

    Example:
        >>> import equinox as eqx
        >>> class Conv(eqx.Module):
        ...     kernel: jax.Array
        ...     def __call__(self, graph, key=None):
        ...         h = graph.nodes @ self.kernel
        ...         return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))
        >>> net = eqx.nn.Sequential([Conv(jnp.eye(300, 6))])
        >>> model, params = jf.adapters.from_equinox(net, graph, sites=Conv)
        >>> [site.name for site in model.sites]
        ['layers/0']
    """
    import equinox as eqx

    if not isinstance(model, eqx.Module):
        raise InputError(f"Expected an eqx.Module, but got {type(model).__name__}.")
    selection, has_state = Selection(sites), state is not None
    trained, statistics = FloatSplit(model), FloatSplit(state)

    def restore(weights: FloatArrays, kept: FloatArrays | None) -> object:
        is_one = trained.is_one_seed(weights)
        module = trained.rebuild(weights, is_one)
        return (module, statistics.rebuild(kept, is_one)) if has_state else module

    def call_model(module: Function, *arguments: object) -> object:
        """Calls the module on `(graph, state)`, given `(state, graph, key)` or a part of those."""
        given, keys = arguments[: 1 + has_state], arguments[1 + has_state :]
        return module(*given[::-1], key=keys[0]) if keys else module(*given[::-1])

    def call(weights: Any, graph: jraph.GraphsTuple, keys: Keys) -> object:
        given = weights if has_state else (weights,)
        return call_with(apply or call_model, train_apply, given, graph, keys)

    def run(weights: Any, graph: jraph.GraphsTuple, keys: Keys) -> object:
        if has_state:
            return call((_mark_sites(weights[0], selection), weights[1]), graph, keys)
        return call(_mark_sites(weights, selection), graph, keys)

    attached = AttachedModel(run, restore, Keys(rngs=rngs))
    return checked(attached, nest(trained.floats, statistics.floats), graph, call, selection)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Marked:
    """A wrapper that takes a submodule's place in the pytree, and marks its calls as a site.

    Other attributes are looked up on the submodule, so the parent module can still read them.
    """

    marked_layer: Function
    site_name: str = dataclasses.field(metadata={"static": True})

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return call_marked(self.site_name, self.marked_layer, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "marked_layer"), name)


def _mark_sites(node: object, selection: Selection, *path: str) -> object:
    """Returns a copy of the pytree with each chosen submodule or function wrapped in `_Marked`."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    copy = node
    if not jax.tree_util.treedef_is_leaf(structure):
        named = ((jax.tree_util.keystr(key, simple=True), child) for key, child in children)
        marked = [_mark_sites(child, selection, *path, part) for part, child in named]
        copy = jax.tree.unflatten(structure, marked)
    name = "/".join(path)
    return _Marked(copy, name) if callable(copy) and selection.includes(name, node) else copy
