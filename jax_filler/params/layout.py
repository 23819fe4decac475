"""The layout of the params, and the functions that read and write each of their parts.

    {
        "params":      the model's own weights
        "corrections": {site: {kind: arrays}}, the terms that repairs have added
        "task":        {name: {}}
        "weighted":    {}, if the model was trained with edge weights
        "schema":      {text: {}}, how the training graph was read from its files
        "units":       an `offset` and a `scale`, which put a regression's outputs into its units
        "stored":      a `StoredTable`, in place of weights
        "profile":     what `harden` records of the training graph, by which drift is told
        "base_sketch": some entries of the weights that the corrections were fitted for
    }

All of it is dicts and float arrays, so that `jit`, `grad`, Orbax and Flax take it as it is. A
string would break `jit`, and an integer `grad`. A fact that decides which program is compiled, such
as the task or the order of the corrections, is therefore a key that holds an empty dict. Other code
asks the functions here, and gets typed values.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.params.settings import as_arrays

Params = Mapping[str, Any]
Arrays = Mapping[str, jax.Array]

CORRECTIONS, TASK, WEIGHTED, UNITS = "corrections", "task", "weighted", "units"
STORED, PROFILE, SKETCH, SCHEMA = "stored", "profile", "base_sketch", "schema"
# Among a correction's arrays, this key names the kinds that its site had before it.
_AFTER = "applies_after"


class Correction(NamedTuple):
    """One term that a repair has added to a model.

    Attributes:
        site: where it acts: a layer's name, `"graph"` or `"output"`.
        kind: the name of the `Kind` that applies it.
        arrays: what was fitted, with each setting as its plain value.
    """

    site: str
    kind: str
    arrays: Arrays


def corrections_in(params: Params) -> list[Correction]:
    """Lists all corrections. Those at one site come in the order in which they apply."""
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
    """Returns `params` in which this kind of correction has these arrays, and no other sites.

    At a site that has the kind already, it keeps its place in the order. Elsewhere it comes last.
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
    """Stores these corrections, and the order in which each site lists its kinds.

    The dicts' own order would not last, since JAX sorts their keys.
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
    """Sorts a site's kinds as they apply. Where no order is recorded, that is by their names."""
    return sorted(kinds, key=lambda name: (len(kinds[name].get(_AFTER, ())), name))


def _readable(arrays: Params) -> Arrays:
    return as_arrays(_without(arrays, _AFTER))


def _without(entries: Params, *names: str) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}


def recorded_task(params: object) -> str | None:
    """Returns the task that the params were trained for, or None if they have no record of it.

    A user's own weights under the key `"task"` are not taken for one.
    """
    return _recorded(params, TASK)


def schema_of(params: object) -> str | None:
    """Returns the `Graph.schema` of the training graph, or None if the params have none."""
    return _recorded(params, SCHEMA)


def with_schema(params: Params, schema: str | None) -> Params:
    """Returns `params` with this schema, or without any. A user's own weights keep their key."""
    if jax.tree.leaves(params.get(SCHEMA)):
        return params
    return _without(params, SCHEMA) | ({} if schema is None else {SCHEMA: {schema: {}}})


def _recorded(params: object, name: str) -> str | None:
    """Returns the text that `params[name]` holds as its only key, if it holds no arrays."""
    record = params.get(name) if isinstance(params, Mapping) else None
    is_record = isinstance(record, Mapping) and not jax.tree.leaves(record)
    return next(iter(record or ()), None) if is_record else None


def units_of(params: Params) -> Arrays | None:
    """Returns the `offset` and the `scale` of a regression's outputs, each `[targets]`."""
    return as_arrays(params.get(UNITS))


def profile_of(params: Params) -> Arrays | None:
    """Returns the profile of the training graph, or None if the params have none.

    A user's own weights under the key `"profile"` are not taken for one.
    """
    found = as_arrays(params.get(PROFILE))
    return found if isinstance(found, Mapping) and "degree_shares" in found else None


def sketch_of(params: Params) -> Arrays | None:
    """Returns the sketch of the base weights that `staleness` made, if there is one."""
    return as_arrays(params.get(SKETCH))


def without_profile(params: Params) -> Params:
    """Removes the graph's profile and the base weights' sketch, neither of which a pass reads."""
    return _without(params, SKETCH, *([] if profile_of(params) is None else [PROFILE]))


def without_repairs(params: Params) -> Params:
    """Returns the params as training left them, with no correction, profile or sketch."""
    return _without(without_profile(params), CORRECTIONS)


def base_weights(params: Params) -> Params:
    """Returns only what a model's `layers` read: no correction, and no regression's units."""
    return _without(without_repairs(params), UNITS)


def check_only_weights(params: Params) -> None:
    """Raises if running the layers one by one would leave a part of `params` out."""
    if params.get(CORRECTIONS) or UNITS in params:
        raise InputError(
            "The layers alone would leave out the corrections in these params, or the units of a "
            "regression's outputs. Use `model.apply`, or for the bare layers pass "
            "`jax_filler.core.base_weights(params)`."
        )


class StoredTable(NamedTuple):
    """Another system's outputs, which stand in for a model's weights. No repair changes its rows.

    Attributes:
        outputs: `[rows, width]`, with zeros for a node that the table does not know.
        known: `[rows]`, 1 for a node that it knows, and otherwise 0.
        mean: the mean prediction over the known nodes.
    """

    outputs: jax.Array
    known: jax.Array
    mean: jax.Array

    @classmethod
    def of(cls, params: Params) -> Self | None:
        """Returns the table in `params`. A user's own weights under its key are not one."""
        found = params.get(STORED)
        is_table = isinstance(found, Mapping) and found.keys() == set(cls._fields)
        return cls(**params[STORED]) if is_table else None

    def as_params(self) -> Params:
        """Returns params that hold this table."""
        return {STORED: self._asdict()}

    def knows(self, graph: Graph) -> jax.Array:
        """Returns the mask `[senders]` of the nodes that have a row."""
        known = jnp.take(self.known, graph.numbers, mode="fill", fill_value=0)
        return (known > 0) & (graph.numbers >= 0)

    def rows(self, graph: Graph) -> jax.Array:
        """Returns the table's row for each sender of `graph`. That of a new node means nothing."""
        return jnp.take(self.outputs, graph.numbers, axis=0, mode="clip")

    def knows_on_host(self, graph: Graph) -> np.ndarray:
        """Computes `knows` in NumPy. With a seed axis, a node must be known to every seed."""
        known = np.atleast_2d(np.asarray(self.known)).min(axis=0) > 0
        return np.append(known, False)[np.minimum(np.asarray(graph.numbers), len(known))]
