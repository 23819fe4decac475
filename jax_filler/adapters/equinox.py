"""Equinox."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jraph

from jax_filler.adapters.arrays import split_floats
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
    """Attaches to an Equinox model. Pass it through `eqx.nn.inference_mode` first.

    Args:
        model: the trained module. Its float arrays are the weights.
        graph: a graph on which the result is checked.
        sites: the aggregating submodules, by path (`"convs/0"`) or by class.
        state: its `eqx.nn.State`, if it has one.
        apply: `(model, graph) -> logits`, or with a state `(model, state, graph)`. By default
            `model(graph)` or `model(graph, state)`. It may be jitted.
        train_apply: `apply` with dropout, and with a key as its last argument. `train` uses it.

    Returns and raises what `from_apply` does.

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

    def restore(weights: Any, statistics: Any) -> Any:
        module = with_weights(weights)
        return (module, with_state(statistics)) if has_state else module

    def call(weights: Any, graph: jraph.GraphsTuple, key: jax.Array | None = None) -> Any:
        return call_with(plain_apply, train_apply, weights if has_state else (weights,), graph, key)

    def run(weights: Any, graph: jraph.GraphsTuple, key: jax.Array | None) -> Any:
        if has_state:
            return call((_mark_sites(weights[0], selection), weights[1]), graph, key)
        return call(_mark_sites(weights, selection), graph, key)

    attached = AttachedModel(run, restore)
    return checked(attached, nest(weights, statistics), graph, call, selection.check_fired)


def _call_with_state(model: Any, state: Any, graph: jraph.GraphsTuple) -> Any:
    return model(graph, state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Marked:
    """A submodule in its place in the pytree, with its calls marked."""

    marked_layer: Any
    site_name: str = dataclasses.field(metadata={"static": True})

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_marked(self.site_name, self.marked_layer, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "marked_layer"), name)


def _mark_sites(node: Any, selection: Selection, *path: str) -> Any:
    """A copy of the pytree in which each chosen submodule or function is `_Marked`."""
    children, structure = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    copy = node
    if not jax.tree_util.treedef_is_leaf(structure):
        named = ((jax.tree_util.keystr(key, simple=True), child) for key, child in children)
        marked = [_mark_sites(child, selection, *path, part) for part, child in named]
        copy = jax.tree.unflatten(structure, marked)
    name = "/".join(path)
    return _Marked(copy, name) if callable(node) and selection.includes(name, node) else copy
