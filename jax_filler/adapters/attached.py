"""`AttachedModel`, which presents a user's JAX model as a `Model` that the methods accept.

The methods need to replace the output of each aggregation, and to run one again on another graph.
The user's code offers neither, so it is traced into a flat program (see `tracing.py`), which a
forward pass then evaluates from one site to the next.

A *site* is one call of a layer that aggregates over neighbours, and a *hook* is a function that is
called in its place and may add a correction to its result. The traced program runs on the graph
with one *spare* node appended, which takes the dropped edges (see `padding.py`). Its node arrays
therefore have `nodes + 1` rows, and the *real* rows are all but the last.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import chex
import jax
import jax.numpy as jnp
import jraph

from jax_filler import unstable
from jax_filler.adapters.marks import node_array
from jax_filler.adapters.padding import PaddedFeatures, padded_tuple, with_spare_row
from jax_filler.adapters.program import Value, Values, Variable
from jax_filler.adapters.tracing import Keys, Trace, TracedSite, trace_model
from jax_filler.core import Hook, Params, Site, SiteShape, corrected
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import are_exact_integers, dense
from jax_filler.models.base import Rngs
from jax_filler.ops.bits import named_key
from jax_filler.params.staleness import check_not_stale

WeightsAndState = tuple[chex.ArrayTree, chex.ArrayTree | None]
# Calls the user's model on its weights, in their original form, and on a graph.
Run = Callable[[Any, jraph.GraphsTuple, Keys], object]


def nest(weights: chex.ArrayTree, state: chex.ArrayTree | None = None) -> Params:
    """Returns the params of an `AttachedModel` with these weights and this untrained state.

    The weights lie one level deeper than the user's own code expects. That code therefore fails on
    hardened params, where it would otherwise ignore the corrections without a word.
    """
    return {"params": {"original": weights}} | ({"state": state} if jax.tree.leaves(state) else {})


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AttachedModel:
    """A user's JAX model as an adapter returns it, ready for the methods of this package.

    It runs on whole graphs only, not on sampled batches or row blocks. Print it to see its sites,
    which are the aggregating layers that can take a correction. Only FILLER and the Aggregation
    Buffer need sites: `harden` and `fit_backfill` also work on a model that has none.

    Its params are `{"params": {"original": weights}, "state": ..., "corrections": ...}`, where
    `state` holds what is not trained, such as running statistics.

    Attributes:
        sites: each site's name and widths, in the order in which the sites run. It may be empty.
        num_classes: the width of the logits.
        predicts_graphs: whether the logits have a row for each graph of a batch, and not for each
            node. FILLER and the buffer repair such a model, and all that reads nodes refuses it.
    """

    _run: Run
    # Puts the weights and the state back into the form that the user's code takes.
    _restore: Callable[..., Any]
    _keys: Keys
    sites: tuple[SiteShape, ...] = ()
    num_classes: int = 0
    predicts_graphs: bool = False
    _feature_type: str | None = None  # the features' integer type, if the model looks them up
    _rounding: float = 0.0  # the machine epsilon of the least precise type that it computes in

    def apply(
        self,
        params: Params,
        graph: GraphLike,
        /,
        *,
        key: jax.Array | None = None,
        rngs: Rngs | None = None,
    ) -> jax.Array:
        """Returns the logits `[nodes or graphs, classes]`, with the corrections in `params`.

        Args:
            params: the params that the adapter or a fit returned.
            graph: the graph or the batch to run on.
            key: a key that makes this a training pass, as in `forward`.
            rngs: keys for the model, in place of those that the adapter was given. As in a
                built-in model, `{"dropout": key}` also makes this a training pass.
        """
        _weights_and_state(params)  # Refuses the wrong params before `jit` fails less clearly.
        check_not_stale(params)
        keys = self._keys_for(key)
        if rngs is not None:
            is_named = key is None and isinstance(rngs, Mapping)
            keys = Keys(rngs.get("dropout") if is_named else key, rngs)  # type: ignore[union-attr]
        return _apply(self, params, prepare(graph), keys)

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        """Returns the logits with `hook(site)` in place of each site's output.

        With a `key`, the model runs its `train_apply` if it has one. Otherwise it runs with new
        `rngs` that are derived from the key, if it takes any. If the model looks up integer
        features and the graph's are not exact integers, all logits are NaN.
        """
        logits = _Pass(self, params, graph, self._keys_for(key)).run(hook)
        if self._feature_type is None:
            return logits
        return jnp.where(are_exact_integers(dense(graph.nodes)), logits, jnp.nan)

    def original(self, params: Params) -> chex.ArrayTree:
        """Returns the base weights, without corrections, in the form that the adapter was given."""
        return self._restore(*_weights_and_state(params))

    def _keys_for(self, key: jax.Array | None) -> Keys:
        """Returns the random keys of a forward pass.

        Without a `key` they are the keys that the adapter was given. With one, new keys are derived
        from it.
        """
        if key is None:
            return self._keys
        rngs = jax.tree.map_with_path(
            lambda path, _: named_key(key, jax.tree_util.keystr(path)), self._keys.rngs
        )
        return Keys(key, rngs)

    def _user_code(self, params: Params, graph: Graph) -> tuple[Callable[..., jax.Array], object]:
        """Returns the user's training pass as a function, and an argument to trace it with.

        A checkpoint uses that trace to tell two models apart.
        """
        nodes = jax.ShapeDtypeStruct(
            (graph.num_nodes + 1, graph.nodes.shape[1]), self._feature_type or "float32"
        )
        given = (
            _weights_and_state(params),
            jax.eval_shape(padded_tuple, graph)._replace(nodes=nodes),
        )

        def run(given: tuple[WeightsAndState, jraph.GraphsTuple]) -> jax.Array:
            keys = self._keys_for(jax.random.key(0))
            return node_array(self._run(self._restore(*given[0]), given[1], keys), "The model")

        return run, given

    def _trace(self, params: Params, graph: Graph, keys: Keys) -> Trace:
        """Traces the user's model for graphs with the shapes of `graph`."""

        def run(arrays: WeightsAndState, padded: jraph.GraphsTuple, keys: Keys) -> object:
            if self._feature_type is not None:
                padded = padded._replace(nodes=padded.nodes.astype(self._feature_type))
            return self._run(self._restore(*arrays), padded, keys)

        axes = unstable.varying_axes((params, graph, keys))
        trace = trace_model(run, _weights_and_state(params), graph, keys, axes)
        unit = "graphs" if self.predicts_graphs else "nodes"
        rows = 1 + (len(graph.whole.n_node) if self.predicts_graphs else graph.num_nodes)
        if len(shape := trace.logits.shape) != 2 or shape[0] != rows:
            raise InputError(
                f"The model must give logits [{unit}, classes], but gives {list(shape)} for {rows} "
                f"{unit}, of which one is padding. A model for whole graphs must pool by `n_node`."
            )
        return trace

    def __repr__(self) -> str:
        sites = (f"\n  {s.name}: {s.input_widths[-1]} -> {s.width}" for s in self.sites)
        classes = f"{self.num_classes} classes{' for each graph' * self.predicts_graphs}"
        return f"AttachedModel with {classes} and the sites{''.join(sites)}"


# Inlined, so that a training loop can lift a frozen model's products out of its body.
@functools.partial(jax.jit, static_argnums=0, inline=True)
def _apply(model: AttachedModel, params: Params, graph: Graph, keys: Keys) -> jax.Array:
    return corrected(dataclasses.replace(model, _keys=keys), params, graph)


def _weights_and_state(params: Params) -> WeightsAndState:
    """Undoes `nest`, and refuses params that an adapter did not make."""
    weights = params.get("params") if isinstance(params, Mapping) else None
    if not isinstance(weights, Mapping) or "original" not in weights:
        raise InputError("Pass the params that the adapter returned, not the original ones.")
    return weights["original"], params.get("state")


class _Pass:
    """One forward pass, which runs the traced program up to each site and then calls the hook."""

    def __init__(self, model: AttachedModel, params: Params, graph: Graph, keys: Keys) -> None:
        self._model, self._params, self._graph, self._keys = model, params, graph, keys
        self._trace = model._trace(params, graph, keys)
        self._values = self._trace.inputs(_weights_and_state(params), graph, keys)

    def run(self, hook: Hook) -> jax.Array:
        """Returns the logits. What `hook` returns for a site is what the later layers receive."""
        trace = self._trace
        inputs: tuple[Features, ...] = ()
        for position, site in enumerate(trace.sites):
            if site.source is trace.features:
                h = self._graph.nodes
            else:
                h = _real_rows(trace, site.source, self._values)
            inputs += (h,)
            aggregate = functools.partial(self._aggregate, position, h)
            z = hook(Site(site.name, aggregate, self._graph, inputs))
            self._values[site.output] = _padded_like(trace.varying(z), site.output)
        return _real_rows(trace, trace.logits, self._values)

    def _aggregate(self, position: int, given_h: Features, graph: Graph, h: Features) -> jax.Array:
        """Returns what the site at `position` computes from the node states `h` on `graph`.

        `given_h` is the site's input in this pass. If the hook passes other states or another
        graph, the values that depend on them are computed again. Earlier sites keep the outputs
        that they had in this pass.
        """
        trace, values = self._trace, self._values
        if graph is not self._graph:
            if not trace.fits(graph):
                trace = self._model._trace(self._params, graph, self._keys)
            values = trace.inputs(_weights_and_state(self._params), graph, self._keys)
            for earlier, here in zip(self._trace.sites[:position], trace.sites, strict=False):
                values[here.output] = self._values[earlier.output]
        site = trace.sites[position]
        if graph is not self._graph or h is not given_h:
            stale = trace.program.reached_from(site.entries)
            values = {variable: v for variable, v in values.items() if variable not in stale}
            values |= dict.fromkeys(site.entries, _as_input(trace.varying(h), site, trace))
        return _real_rows(trace, site.result, values)


def _real_rows(trace: Trace, variable: Variable, values: Values) -> jax.Array:
    """Evaluates `variable`, and returns it as `[rows, width]` without the spare node or graph.

    Further axes, such as attention heads, are laid side by side. The type is float32 or wider.
    """
    rows = trace.program.evaluate(variable, values)[:-1]
    return rows.reshape(rows.shape[0], -1).astype(jnp.promote_types(rows.dtype, jnp.float32))


def _padded_like(rows: jax.Array, variable: Variable) -> jax.Array:
    """Undoes `_real_rows`: adds the padding node's row, and restores the shape and the type."""
    return with_spare_row(rows).reshape(variable.shape).astype(variable.dtype)


def _as_input(h: Features, site: TracedSite, trace: Trace) -> Value:
    """Returns the node states `h` in the padded form in which the site's layer receives them."""
    if site.source is trace.features:
        return PaddedFeatures(h)
    return _padded_like(dense(h), site.source)
