"""The adapter for Equinox models.

An Equinox module is a pytree, so its sites are marked by building a copy in which each chosen
submodule is wrapped.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jraph

from jax_filler.adapters.arrays import FloatArrays, split_floats
from jax_filler.adapters.attached import AttachedModel, nest
from jax_filler.adapters.check import checked
from jax_filler.adapters.functions import Function, call_model, call_with
from jax_filler.adapters.marks import call_marked
from jax_filler.adapters.selection import Selection, Sites
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike

if TYPE_CHECKING:
    import equinox


def from_equinox(
    model: "equinox.Module",
    graph: GraphLike,
    *,
    sites: Sites = (),
    state: "equinox.nn.State | None" = None,
    apply: Function | None = None,
    train_apply: Function | None = None,
) -> tuple[AttachedModel, Params]:
    """Attaches to a trained Equinox model. Pass it through `eqx.nn.inference_mode` first.

    It returns `(model, params)`, and raises the same errors as `from_apply`.

    Args:
        model: the trained module. Its float arrays are the weights.
        graph: a graph on which the attached model is checked against the original.
        sites: the submodules that aggregate over neighbours, by path (`"convs/0"`) or by class.
            Only FILLER and the Aggregation Buffer need them. A model without any also attaches, and
            `harden` and `fit_backfill` need none.
        state: the module's `eqx.nn.State`, if it has one.
        apply: a function `(model, graph) -> logits`, or with a state
            `(model, state, graph) -> logits`. It may be jitted. By default the call is
            `model(graph)` or `model(graph, state)`.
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
    (weights, with_weights), (statistics, with_state) = split_floats(model), split_floats(state)
    plain_apply = apply or (_call_with_state if has_state else call_model)

    def restore(weights: FloatArrays, statistics: FloatArrays | None) -> object:
        module = with_weights(weights)
        return (module, with_state(statistics)) if has_state else module

    def call(weights: Any, graph: jraph.GraphsTuple, key: jax.Array | None = None) -> object:
        return call_with(plain_apply, train_apply, weights if has_state else (weights,), graph, key)

    def run(weights: Any, graph: jraph.GraphsTuple, key: jax.Array | None) -> object:
        if has_state:
            return call((_mark_sites(weights[0], selection), weights[1]), graph, key)
        return call(_mark_sites(weights, selection), graph, key)

    attached = AttachedModel(run, restore)
    return checked(attached, nest(weights, statistics), graph, call, selection.check_fired)


def _call_with_state(
    model: Function, state: "equinox.nn.State", graph: jraph.GraphsTuple
) -> object:
    return model(graph, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Marked:
    """A wrapper that takes a submodule's place in the pytree, and marks its calls as a site.

    Other attributes are looked up on the submodule, so the parent module can still read them.
    """

    marked_layer: Any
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
    return _Marked(copy, name) if callable(node) and selection.includes(name, node) else copy
