"""The layout of the params, and the functions that read and write each of their parts.

Training gives a model its *base* weights. A *repair*, such as FILLER, leaves those unchanged and
adds *corrections*: fitted terms that keep the model accurate when the graph's edges change. A
correction acts at a *site*, which is a layer's aggregation, the `"graph"` before the first layer,
or the `"output"`. Its *kind*, such as `"filler"`, names the equation that applies its arrays. Some
of those arrays are *settings*, numbers that no optimizer may change. They are stored in a form that
withstands weight decay (see `settings.py`), and the functions here return their plain values.

The params are a dict with these entries, any of which may be absent:

    {
        "params":      the base weights
        "corrections": {site: {kind: arrays}}
        "task":        {name: {}}, what the model predicts, such as "multiclass"
        "weighted":    {}, present if the model was trained with edge weights
        "schema":      {text: {}}, how the training graph was read from its files, packed as text
        "units":       a regression predicts `outputs * scale + offset`, with these two arrays
        "stored":      a `StoredTable` of another system's outputs, in place of base weights
        "profile":     statistics of the training graph, with which `drift` compares later graphs
        "base_sketch": a sample of the base weights' entries from when the corrections were fitted,
                       which shows if the weights have been replaced since
    }

All of it is dicts and float arrays, so that `jit`, `grad`, Orbax and Flax take it as it is. A
string leaf would break `jit`, and an integer leaf `grad`. A fact that decides which program is
compiled, such as the task or the order of the corrections, is therefore a key that holds an empty
dict. Other code asks the functions here, and gets typed values.

Params may also come from the caller's own model, whose weights could lie under a key such as
`"task"` by chance. So several functions check an entry's form, and not only its key. Params of
several training runs are stacked along a leading *seed axis* of every array.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.params.settings import PAIRS, as_arrays

Params = Mapping[str, Any]
Arrays = Mapping[str, jax.Array]

CORRECTIONS, TASK, WEIGHTED, UNITS = "corrections", "task", "weighted", "units"
STORED, PROFILE, SKETCH, SCHEMA = "stored", "profile", "base_sketch", "schema"
# Among a correction's arrays, this key holds `{kind: {}}` for each kind that applies before it at
# the same site. The first correction at a site has no such entry.
_AFTER = "applies_after"


class Correction(NamedTuple):
    """One term that a repair has added to a model.

    Attributes:
        site: where it acts: a layer's name, `"graph"` or `"output"`.
        kind: the kind of correction, such as `"filler"`. It names the `Kind` that has the equation.
        arrays: the fitted arrays by name, with each setting as its plain value.
    """

    site: str
    kind: str
    arrays: Arrays


def corrections_in(params: Params) -> list[Correction]:
    """Lists all corrections. At each site, they come in the order in which they apply."""
    return [
        Correction(site, kind, _readable(kinds[kind]))
        for site, kinds in params.get(CORRECTIONS, {}).items()
        for kind in _in_order(kinds)
    ]


def corrections_of(params: Params, kind: str) -> dict[str, Arrays]:
    """Returns the arrays of one kind of correction, by site.

    Example:
        >>> repaired = jf.with_zero_filler(model, params, graph)
        >>> jf.corrections_of(repaired, "filler")["layer_1"]["kernel"].shape
        (16, 6)
    """
    sites = params.get(CORRECTIONS, {})
    return {site: _readable(kinds[kind]) for site, kinds in sites.items() if kind in kinds}


def kinds_in(params: Params) -> set[str]:
    """Returns the names of the kinds of correction that the params have."""
    return {kind for kinds in params.get(CORRECTIONS, {}).values() for kind in kinds}


def with_arrays(params: Params, kind: str, by_site: Mapping[str, Params]) -> Params:
    """Returns `params` in which the correction of this kind has the arrays `by_site`.

    The kind is removed from every site that `by_site` lacks. At a site that has the kind already,
    it keeps its place in the order of corrections, and at any other it comes last. The arrays are
    stored as they are given, so their settings must have been through `with_settings`.
    """
    sites = {}
    for site in {**params.get(CORRECTIONS, {}), **by_site}:
        kinds = params.get(CORRECTIONS, {}).get(site, {})
        sites[site] = {name: kinds[name] for name in _in_order(kinds)}
        if site in by_site:
            sites[site][kind] = by_site[site]
        else:
            sites[site].pop(kind, None)
    return _with_sites(params, sites)


def without_kinds(params: Params, unwanted: Collection[str]) -> Params:
    """Returns `params` without the corrections of these kinds."""
    sites = {
        site: {name: kinds[name] for name in _in_order(kinds) if name not in unwanted}
        for site, kinds in params.get(CORRECTIONS, {}).items()
    }
    return _with_sites(params, sites)


def _with_sites(params: Params, sites: Mapping[str, Mapping[str, Params]]) -> Params:
    """Returns `params` with `sites` as all its corrections, and records their order at each site.

    The order is the one in which each site's dict lists its kinds. That alone would not last, since
    JAX sorts a dict's keys. If no correction is left, the sketch of the base weights goes too.
    """
    stored: dict[str, dict[str, Params]] = {}
    for site, kinds in sites.items():
        for place, (kind, arrays) in enumerate(kinds.items()):
            earlier: dict[str, Params] = (
                {_AFTER: {name: {} for name in list(kinds)[:place]}} if place else {}
            )
            stored.setdefault(site, {})[kind] = _without(arrays, _AFTER) | earlier
    return {**params, CORRECTIONS: stored} if stored else _without(params, CORRECTIONS, SKETCH)


def _in_order(kinds: Mapping[str, Params]) -> list[str]:
    """Returns the names of one site's kinds of correction, in the order in which they apply.

    A kind's place is the number of kinds that are recorded as coming before it. In params without
    such records, the order is alphabetical.
    """
    return sorted(kinds, key=lambda name: (len(kinds[name].get(_AFTER, ())), name))


def _readable(arrays: Params) -> Arrays:
    """Returns a correction's arrays with plain settings, and without the record of its order."""
    return as_arrays(_without(arrays, _AFTER))


def _without(entries: Params, *names: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}


def recorded_task(params: object) -> str | None:
    """Returns the task that the params were trained for, or None if they have no record of it.

    An entry `"task"` that holds arrays is a part of the caller's own model, and is no such record.
    """
    return _recorded(params, TASK)


def schema_of(params: object) -> str | None:
    """Returns how the training graph was read from its files, or None if that is not recorded.

    The result is the packed text that `Graph.schema` has. `datasets.schema.from_token` unpacks it.
    """
    return _recorded(params, SCHEMA)


def with_schema(params: Params, schema: str | None) -> Params:
    """Returns `params` with this packed schema, or with none if `schema` is None.

    If the entry `"schema"` holds arrays, it is a part of the caller's own model, and nothing
    changes.
    """
    if jax.tree.leaves(params.get(SCHEMA)):
        return params
    return _without(params, SCHEMA) | ({} if schema is None else {SCHEMA: {schema: {}}})


def _recorded(params: object, name: str) -> str | None:
    """Returns `text` if `params[name]` has the form `{text: {}}`, and None if it holds arrays."""
    record = params.get(name) if isinstance(params, Mapping) else None
    is_record = isinstance(record, Mapping) and not jax.tree.leaves(record)
    return next(iter(record or ()), None) if is_record else None


def units_of(params: Params) -> Arrays | None:
    """Returns a regression's `offset` and `scale`, each `[targets]`, or None if there are none.

    The layers' outputs times `scale` plus `offset` are in the units of the labels.
    """
    return as_arrays(params.get(UNITS))


def profile_of(params: Params) -> Arrays | None:
    """Returns the profile of the training graph, or None if the params have none.

    `harden` records it. It has the graph's number of nodes, its mean degree and distribution of
    degrees, each feature's range, and the share of its edges that looked wrong.
    """
    return as_arrays(params[PROFILE]) if _has_profile(params) else None


def _has_profile(params: Params) -> bool:
    # Every profile has this entry, the distribution of degrees. The caller's own weights under the
    # key "profile" would not.
    found = params.get(PROFILE)
    return isinstance(found, Mapping) and "degree_shares" in found.get(PAIRS, found)


def sketch_of(params: Params) -> Arrays | None:
    """Returns the sketch of the base weights, or None if the params have none.

    The sketch is a sample of the weights' entries from when the corrections were fitted.
    `staleness.py` records it, and compares it with the present weights.
    """
    return as_arrays(params.get(SKETCH))


def without_profile(params: Params) -> Params:
    """Removes the profile and the sketch, neither of which a forward pass reads."""
    return _without(params, SKETCH, *([PROFILE] if _has_profile(params) else []))


def without_repairs(params: Params) -> Params:
    """Returns the params as training left them, with no correction, profile or sketch."""
    return _without(without_profile(params), CORRECTIONS)


def base_weights(params: Params) -> Params:
    """Returns `params` without corrections, profile, sketch or a regression's units.

    This is what a model's `layers` accept, since they would apply neither corrections nor units.
    The records of the task, the edge weights and the schema stay.
    """
    return _without(without_repairs(params), UNITS)


def check_only_weights(params: Params) -> None:
    """Raises if `params` has corrections or units, which the bare layers would silently ignore."""
    if params.get(CORRECTIONS) or UNITS in params:
        raise InputError(
            "The layers alone would leave out the corrections in these params, or the units of a "
            "regression's outputs. Use `model.apply`, or for the bare layers pass "
            "`jax_filler.core.base_weights(params)`."
        )


class StoredTable(NamedTuple):
    """A table of another system's outputs, such as embeddings, in place of a model's weights.

    A graph says which row belongs to each of its nodes in `graph.numbers`, which has -1 for a *new*
    node, one without a row. Repairs estimate the outputs of the nodes that the table does not know,
    and leave the outputs of the known nodes as they are.

    Below, `[senders]` is an axis with an entry for each node that sends messages. In a whole graph
    those are all its nodes.

    Attributes:
        outputs: `[rows, width]`, with zeros in the row of a node whose outputs are not known.
        known: `[rows]`, 1 for a row that holds outputs, and otherwise 0.
        mean: the mean prediction over the known nodes, as probabilities if the task has classes. A
            new node without a known neighbour starts from it.
    """

    outputs: jax.Array
    known: jax.Array
    mean: jax.Array

    @classmethod
    def of(cls, params: Params) -> Self | None:
        """Returns the table in `params`, or None if there is none.

        An entry `"stored"` with other keys than a table's is a part of the caller's own model.
        """
        found = params.get(STORED)
        is_table = isinstance(found, Mapping) and found.keys() == set(cls._fields)
        return cls(**params[STORED]) if is_table else None

    def as_params(self) -> Params:
        """Returns params that hold this table."""
        return {STORED: self._asdict()}

    def knows(self, graph: Graph) -> jax.Array:
        """Returns the mask `[senders]` of the graph's nodes whose outputs are in the table."""
        known = jnp.take(self.known, graph.numbers, mode="fill", fill_value=0)
        # A new node's number, -1, would otherwise be read as the last row.
        return (known > 0) & (graph.numbers >= 0)

    def rows(self, graph: Graph) -> jax.Array:
        """Returns `[senders, width]`, the table's row for each of the graph's nodes.

        A node that the table does not know gets a meaningless row, so mask the result with `knows`.
        """
        return jnp.take(self.outputs, graph.numbers, axis=0, mode="clip")

    def knows_on_host(self, graph: Graph) -> np.ndarray:
        """Computes `knows` in NumPy. With a seed axis, a node must be known to every seed."""
        known = np.atleast_2d(np.asarray(self.known)).min(axis=0) > 0
        # The appended False is read both for -1 and for any number past the last row.
        return np.append(known, False)[np.minimum(np.asarray(graph.numbers), len(known))]
