"""Corrections: terms that methods add to a model, and their place in the params.

They lie beside the base weights and the record of the task:

    {"params": ..., "task": {name: {}}, "corrections": {site: {kind: arrays}}}
"""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core.contract import Hook, Model, Params, Site, SiteShape, uncorrected
from jax_filler.core.settings import Setting, as_arrays, value_of
from jax_filler.errors import InputError, check_choice
from jax_filler.graph import Block, Graph, GraphLike, prepare

Arrays = Mapping[str, jax.Array]
# Where a kind can act, in the order of a pass. The first and the last are also their sites' names.
GRAPH, AGGREGATION, OUTPUT = "graph", "aggregation", "output"
WEIGHTED = "weighted"  # an empty entry, if the model was trained with edge weights
TASK = "task"  # its name is a key, since a string breaks `jit`
# The key in params of an `offset` and a `scale`, which put outputs into the labels' units.
UNITS = "units"
# The key of a table of `outputs`, whose `known` rows no correction changes.
STORED = "stored"
# The key of what `harden` records of the training graph, by which drift is told. No pass reads it.
PROFILE = "profile"
# The key of a sketch of the base weights that the corrections belong to. No pass reads it either.
SKETCH = "base_sketch"


class Kind:
    """One kind of correction. Subclass it, and pass the class to `register_kind`.

    Its arrays must be floats, since a string breaks `jit` and an integer breaks `grad`.

    Attributes:
        name: its key in params and in files. The kinds at one site apply in alphabetical order.
        at_output: whether it changes the model's output, as the site `"output"`, in place of an
            aggregation. That site's input is the features.
        at_graph: whether it changes the graph before the first layer, as the site `"graph"`. Its
            value is then the mask `graph.links`, and all that follows sees the new degrees.
        settings: the names of those scalars among its arrays that must not be trained.
        is_fitted_last: whether it is fitted on top of all other corrections. It then applies after
            them, and goes when one of them is removed or fitted again.
    """

    name: ClassVar[str]
    at_output: ClassVar[bool] = False
    at_graph: ClassVar[bool] = False
    settings: ClassVar[tuple[str, ...]] = ()
    is_fitted_last: ClassVar[bool] = False

    @property
    def place(self) -> str:
        """Where in a pass the correction acts: `"graph"`, `"aggregation"` or `"output"`."""
        return GRAPH if self.at_graph else OUTPUT if self.at_output else AGGREGATION

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        """Returns the corrected `value`, which is `[receivers, width]`, or `[slots]` at the graph.

        It must be a pure function, since it runs under `jit` and `grad`.
        """
        raise NotImplementedError

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        """Whether the arrays have the names and shapes that this site needs."""
        return True

    def describe(self, arrays: Arrays) -> str:
        """Returns a short phrase that `describe_corrections` prints for this correction."""
        return self.name

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        """Returns the arrays of a weaker or stronger correction, by default by scaling them all.

        At strength 0 the correction must change nothing.
        """
        return {name: strength * array for name, array in arrays.items()}

    def as_kernel(self, arrays: Arrays, graph: Graph) -> jax.Array | None:
        """Returns `K` if the correction only adds `h @ K` on this graph, and otherwise None.

        A layer with a skip connection adds `K` to its own kernel, which saves a matrix product.
        """
        return None


KINDS: dict[str, Kind] = {}
KindClass = TypeVar("KindClass", bound=type[Kind])


def register_kind(kind: KindClass) -> KindClass:
    """A class decorator. From then on, every model applies corrections of this `Kind`.

    Defining a class again, as a notebook does, replaces it. Another class's name is refused.

    Example:
        >>> @jf.register_kind
        ... class Shift(jf.Kind):
        ...     name, at_output = "shift", True
        ...
        ...     def apply(self, arrays, site, value):
        ...         return value + arrays["by"]
        >>> shifted = jf.with_correction(params, "shift", {"output": {"by": jnp.ones(6)}})
    """
    known = type(KINDS.get(kind.name, kind()))
    if (known.__module__, known.__name__) != (kind.__module__, kind.__name__):
        raise InputError(f"The name {kind.name!r} belongs to {known.__module__}.{known.__name__}.")
    if kind.name in KINDS:
        jax.clear_caches()  # compiled programs hold the old definition
    KINDS[kind.name] = kind()
    return kind


def _is_known(name: str) -> bool:
    if name not in KINDS:
        # The package is imported lazily, and the built-in methods register their kinds on import.
        importlib.import_module("jax_filler.methods.kinds")
    return name in KINDS


def _check_kind(name: str) -> None:
    if not _is_known(name):
        check_choice("kind of correction", name, KINDS)


class Corrector:
    """The hook that adds the corrections in `params`, between `begin` and `finish`."""

    def __init__(self, params: Params) -> None:
        self._sites: Mapping[str, Mapping[str, Arrays]] = as_arrays(params.get("corrections", {}))
        self._units = jax.lax.stop_gradient(units_of(params))
        self._table = {STORED: params[STORED]} if has_stored_outputs(params) else None
        self._met: dict[str, None] = {}
        for kinds in self._sites.values():
            for name in kinds:
                _check_kind(name)

    def begin(self, graph: Graph) -> Graph:
        """Applies the corrections of the graph, and returns the graph that the layers run on."""
        if not (present := self._at(GRAPH, GRAPH)):
            return graph
        if isinstance(graph, Block):
            name = present[0][0].name
            raise InputError(
                f"The {name} correction needs the whole graph, not a sample or a block of it. "
                f"Take it out with `without_correction(params, {name!r})`, and fit it afterwards."
            )
        site = Site(GRAPH, lambda graph, h: graph.links, graph, (graph.nodes,))
        return graph.with_links(graph.links & _applied(present, site, graph.links))

    def __call__(self, site: Site) -> jax.Array:
        if not site.reads_graph:
            return uncorrected(site)
        self._met[site.name] = None
        present = self._at(site.name, AGGREGATION)
        if present and site.merged is not None:
            (kind, arrays), *others = present
            _check(kind, arrays, site, jax.eval_shape(lambda: uncorrected(site)).shape[1])
            if (kernel := kind.as_kernel(arrays, site.graph)) is not None:
                return _applied(others, site, site.merged(site.graph, site.h, kernel))
        return _applied(present, site, uncorrected(site))

    def finish(self, graph: Graph, outputs: jax.Array) -> jax.Array:
        """The corrected outputs of a pass. Raises if that never met a site with a correction."""
        for name, kinds in self._sites.items():
            for kind in kinds:
                place = KINDS[kind].place
                if name not in (self._met if place == AGGREGATION else (place,)):
                    raise InputError(
                        f"The params have a {kind} correction for {name!r}, but this model's sites "
                        f"are {', '.join((*self._met, OUTPUT))}. Was it fitted on another model?"
                    )
        if self._units is not None:
            outputs = outputs * self._units["scale"] + self._units["offset"]
        known = None if self._table is None else is_stored(self._table, graph)
        site = Site(OUTPUT, lambda graph, h: outputs, graph, (graph.nodes,), is_stored=known)
        changed = _applied(self._at(OUTPUT, OUTPUT), site, outputs)
        return changed if known is None else jnp.where(graph.own(known)[:, None], outputs, changed)

    def _at(self, site: str, place: str) -> list[tuple[Kind, Arrays]]:
        kinds = [(KINDS[name], arrays) for name, arrays in self._sites.get(site, {}).items()]
        kinds.sort(key=lambda pair: (pair[0].is_fitted_last, pair[0].name))
        return [(kind, arrays) for kind, arrays in kinds if kind.place == place]


def has_stored_outputs(params: Params) -> bool:
    """Whether the params hold a table of stored outputs, and not a user's weights of that name."""
    table = params.get(STORED)
    return isinstance(table, Mapping) and table.keys() == {"outputs", "known", "mean"}


def is_stored(params: Params, graph: Graph) -> jax.Array:
    """Returns the mask `[senders]` of the nodes that the table in `params` has a row for."""
    known = jnp.take(params[STORED]["known"], graph.numbers, mode="fill", fill_value=0)
    return (known > 0) & (graph.numbers >= 0)


def stored_on_host(params: Params, graph: Graph) -> np.ndarray:
    """Computes `is_stored` in NumPy. With a seed axis, a node must be known to every seed."""
    known = np.atleast_2d(np.asarray(params[STORED]["known"])).min(axis=0) > 0
    return np.append(known, False)[np.minimum(np.asarray(graph.numbers), len(known))]


def _applied(corrections: list[tuple[Kind, Arrays]], site: Site, value: jax.Array) -> jax.Array:
    for kind, arrays in corrections:
        _check(kind, arrays, site, value.shape[1] if value.ndim > 1 else 1)
        value = kind.apply(arrays, site, value)
    return value


def _check(kind: Kind, arrays: Arrays, site: Site, width: int) -> None:
    shape = SiteShape(site.name, tuple(h.shape[1] for h in site.inputs), width)
    if not kind.check(arrays, shape):
        found = ", ".join(f"{name} {list(jax.typeof(a).shape)}" for name, a in arrays.items())
        raise InputError(
            f"The {kind.name} correction at {site.name!r} holds {found}, which does not fit a site "
            f"from width {shape.input_widths[-1]} to {width}. Was it fitted on another model?"
        )


def corrected(
    model: Model,
    params: Params,
    graph: Graph,
    key: jax.Array | None = None,
    around: Callable[[Hook, Site], jax.Array] = lambda hook, site: hook(site),
) -> jax.Array:
    """Runs a forward pass with all the corrections in `params`.

    At each aggregation it calls `around(hook, site)`, which may change the site or the result.
    """
    if graph.parts is not graph:
        return graph.collect(corrected(model, params, graph.parts, key, around))
    corrector = Corrector(params)
    graph = corrector.begin(graph)
    outputs = model.forward(params, graph, functools.partial(around, corrector), key)
    return corrector.finish(graph, outputs)


def without_graph_corrections(params: Params) -> Params:
    """Removes the corrections of the graph, for a graph that has been through them already."""
    if not (names := graph_kinds(params)):
        return params
    sites = {
        site: others
        for site, kinds in params["corrections"].items()
        if (others := {name: arrays for name, arrays in kinds.items() if name not in names})
    }
    rest = {name: value for name, value in params.items() if name != "corrections"}
    return {**rest, "corrections": sites} if sites else rest


def with_graph_corrected(params: Params, graph: Graph) -> tuple[Params, Graph]:
    """Applies only the corrections of the graph, and returns the other params with the new graph.

    A model gives the same outputs for the pair that this returns as for the pair that it was given.
    """
    if not (names := graph_kinds(params)):
        return params, graph
    alone = {"corrections": {GRAPH: {name: params["corrections"][GRAPH][name] for name in names}}}
    links = _corrected_links(as_arrays(alone), graph.parts)
    return without_graph_corrections(params), graph.with_parts(graph.parts.with_links(links))


def graph_kinds(params: Params) -> list[str]:
    names = params.get("corrections", {}).get(GRAPH, {})
    return [name for name in names if _is_known(name) and KINDS[name].at_graph]


@jax.jit
def _corrected_links(params: Params, graph: Graph) -> jax.Array:
    return Corrector(params).begin(graph).links


def corrections_of(params: Params, kind: str) -> dict[str, Arrays]:
    """The arrays of one kind of correction, by site.

    Example:
        >>> repaired = jf.with_zero_filler(model, params, graph)
        >>> jf.corrections_of(repaired, "filler")["layer_1"]["kernel"].shape
        (16, 6)
    """
    sites = params.get("corrections", {})
    return {site: as_arrays(kinds[kind]) for site, kinds in sites.items() if kind in kinds}


def describe_corrections(params: Params) -> str:
    """A line for each correction in `params`, with its site.

    Example:
        >>> print(jf.describe_corrections(jf.with_zero_filler(model, params, graph)))
        layer_0: filler
        layer_1: filler
    """
    Corrector(params)
    sites = as_arrays(params.get("corrections", {})).items()
    return "\n".join(f"{s}: {KINDS[k].describe(a)}" for s, kinds in sites for k, a in kinds.items())


def with_correction(params: Params, kind: str, by_site: Mapping[str, Arrays]) -> Params:
    """`params` with these arrays for each site, in place of an earlier correction of that kind.

    Example:
        >>> repaired = jf.with_zero_filler(model, params, graph)
        >>> moved = jf.with_correction(params, "filler", jf.corrections_of(repaired, "filler"))
    """
    _check_kind(kind)
    sites = dict(_without(params, {kind}).get("corrections", {}))
    for site, arrays in by_site.items():
        sites[site] = {**sites.get(site, {}), kind: _protected(kind, arrays)}
    return {**params, "corrections": sites}


def without_correction(params: Params, kind: str | None = None) -> Params:
    """`params` without the correction of this kind, such as `"filler"`; by default, without any.

    The blend goes with any correction that it was fitted on. Without any, `harden`'s profile of
    the training graph goes too.

    Example:
        >>> repaired = jf.with_zero_filler(model, params, graph)
        >>> "corrections" in jf.without_correction(repaired, "filler")
        False
    """
    if kind is None:
        return {k: v for k, v in without_profile(params).items() if k != "corrections"}
    _check_kind(kind)
    return before_fit(params, kind) if corrections_of(params, kind) else _without(params, set())


def base_weights(params: Params) -> Params:
    """`params` with only what a model's `layers` read: no correction, and no regression's units."""
    return {name: value for name, value in without_correction(params).items() if name != UNITS}


def check_only_weights(params: Params) -> None:
    """Raises if running the layers one by one would leave a part of `params` out."""
    if params.get("corrections") or UNITS in params:
        raise InputError(
            "The layers alone would leave out the corrections in these params, or the units of a "
            "regression's outputs. Use `model.apply`, or for the bare layers pass "
            "`jax_filler.core.base_weights(params)`."
        )


def before_fit(params: Params, *kinds: str) -> Params:
    """`params` without what a new fit of these kinds replaces, or makes stale."""
    present = {kind for site in params.get("corrections", {}).values() for kind in site}
    return _without(
        params, {*kinds, *(k for k in present if _is_known(k) and KINDS[k].is_fitted_last)}
    )


def _without(params: Params, unwanted: set[str]) -> Params:
    sites = {
        site: others
        for site, kinds in params.get("corrections", {}).items()
        if (others := {name: arrays for name, arrays in kinds.items() if name not in unwanted})
    }
    if sites:
        return {**params, "corrections": sites}
    return {name: value for name, value in params.items() if name not in ("corrections", SKETCH)}


def profile_of(params: Params) -> Arrays | None:
    """Returns the profile of the training graph, or None if the params have none.

    A user's own weights under the key `"profile"` are not taken for one.
    """
    found = params.get(PROFILE)
    return as_arrays(found) if isinstance(found, Mapping) and "degree_shares" in found else None


def sketch_of(params: Params) -> Arrays | None:
    return as_arrays(params.get(SKETCH))


def without_profile(params: Params) -> Params:
    """Removes the graph's profile and the base weights' sketch, neither of which a pass reads."""
    records = (SKETCH,) if profile_of(params) is None else (SKETCH, PROFILE)
    if not any(name in params for name in records):
        return params
    return {name: value for name, value in params.items() if name not in records}


def units_of(params: Params) -> Arrays | None:
    return as_arrays(params.get(UNITS))


def as_settings(params: Params) -> Params:
    """The inverse of `as_arrays`: units, profile, sketch and settings are no leaves."""
    protected = dict(params)
    if units := units_of(params):
        protected[UNITS] = {name: Setting(array, 1) for name, array in units.items()}
    if profile := profile_of(params):
        seeds = jnp.ndim(profile["nodes"])
        protected[PROFILE] = {k: Setting(v, jnp.ndim(v) - seeds) for k, v in profile.items()}
    if sketch := sketch_of(params):
        seeds = jnp.ndim(sketch["axes"])
        protected[SKETCH] = {k: Setting(v, jnp.ndim(v) - seeds) for k, v in sketch.items()}
    if "corrections" in params:
        protected["corrections"] = {
            site: {kind: _protected(kind, arrays) for kind, arrays in kinds.items()}
            for site, kinds in params["corrections"].items()
        }
    return protected


def _protected(kind: str, arrays: Arrays) -> dict[str, Any]:
    settings = KINDS[kind].settings if _is_known(kind) else ()
    return {k: Setting(value_of(v), 0) if k in settings else v for k, v in arrays.items()}


def at_strength(params: Params, kind: str, strength: float) -> Params:
    """`params` with its freshly fitted correction of this kind made weaker or stronger."""
    # On the host, where scaling compiles nothing.
    sites = jax.device_get(corrections_of(params, kind))
    scaled = {
        site: KINDS[kind].at_strength(arrays, float(strength)) for site, arrays in sites.items()
    }
    return with_correction(params, kind, jax.device_put(scaled))


def predict(model: Model, params: Params, graph: GraphLike) -> jax.Array:
    """Runs `model.apply` as a program that is compiled once for each model and shape."""
    graph = prepare(graph)
    return graph.collect(_predict(model, as_arrays(without_profile(params)), graph.parts))


@functools.partial(jax.jit, static_argnums=0)
def _predict(model: Model, params: Params, graph: Graph) -> jax.Array:
    return model.apply(params, graph)
