"""Adding corrections to params, and running a model with them.

`KINDS` is the table of the kinds of correction that a model can apply. `corrected` is the forward
pass that applies them, and every way to run a model goes through its `Corrector`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp

from jax_filler.core.contract import (
    AGGREGATION,
    GRAPH,
    OUTPUT,
    Hook,
    Kind,
    Model,
    Site,
    SiteShape,
    uncorrected,
)
from jax_filler.core.kinds import BUILT_IN
from jax_filler.errors import InputError, check_choice
from jax_filler.graph import Block, Graph, GraphLike, prepare, takes_graphs
from jax_filler.params import (
    Arrays,
    Params,
    StoredTable,
    corrections_in,
    corrections_of,
    kinds_in,
    profile_of,
    sketch_of,
    units_of,
    with_arrays,
    with_settings,
    without_kinds,
    without_profile,
    without_repairs,
)
from jax_filler.params.layout import CORRECTIONS, PROFILE, SKETCH, UNITS

KINDS: dict[str, Kind] = {kind.name: kind() for kind in BUILT_IN}
KindClass = TypeVar("KindClass", bound=type[Kind])


def register_kind(kind: KindClass) -> KindClass:
    """Makes every model apply corrections of this `Kind`. It can be used as a class decorator.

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


def kind_named(name: str) -> Kind:
    """Returns a registered kind of correction, or raises an error that lists them all."""
    check_choice("kind of correction", name, KINDS)
    return KINDS[name]


class Corrector:
    """The hook that adds the corrections in `params` to one forward pass.

    Call `begin` before the layers, pass the object itself as their hook, and call `finish` after.
    """

    def __init__(self, params: Params) -> None:
        self._corrections = [
            (site, kind_named(name), arrays) for site, name, arrays in corrections_in(params)
        ]
        self._units = jax.lax.stop_gradient(units_of(params))
        self._params = params
        self._met: dict[str, None] = {}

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
        """Returns the corrected outputs. It raises if the pass never met a corrected site."""
        for name, kind, _ in self._corrections:
            if name not in (self._met if kind.place == AGGREGATION else (kind.place,)):
                raise InputError(
                    f"The params have a {kind.name} correction for {name!r}, but this model's "
                    f"sites are {', '.join((*self._met, OUTPUT))}. Was it fitted on another model?"
                )
        if self._units is not None:
            outputs = outputs * self._units["scale"] + self._units["offset"]
        site = output_site(self._params, graph, outputs)
        changed, known = _applied(self._at(OUTPUT, OUTPUT), site, outputs), site.is_stored
        return changed if known is None else jnp.where(graph.own(known)[:, None], outputs, changed)

    def _at(self, name: str, place: str) -> list[tuple[Kind, Arrays]]:
        return [
            (kind, arrays)
            for site, kind, arrays in self._corrections
            if site == name and kind.place == place
        ]


def output_site(params: Params, graph: Graph, outputs: jax.Array) -> Site:
    """Returns the site at which corrections see the `outputs` of a model with these params."""
    site = Site(OUTPUT, lambda graph, h: outputs, graph, (graph.nodes,))
    if (table := StoredTable.of(params)) is None:
        return site
    return site._replace(is_stored=table.knows(graph), stored_rows=table.rows(graph))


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


@takes_graphs(returns="nodes")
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
    corrector = Corrector(params)
    graph = corrector.begin(graph)
    outputs = model.forward(params, graph, functools.partial(around, corrector), key)
    return corrector.finish(graph, outputs)


def predict(model: Model, params: Params, graph: GraphLike) -> jax.Array:
    """Runs `model.apply` as a program that is compiled once for each model and shape."""
    return _predict_by_node(model, without_profile(params), prepare(graph))


@takes_graphs(returns="intermediate")
def predict_for_program(model: Model, params: Params, graph: Graph) -> jax.Array:
    """Does `predict`, for a result that only goes to another function that `takes_graphs`."""
    return _predict(model, without_profile(params), graph)


@jax.jit(static_argnums=0)
def _predict(model: Model, params: Params, graph: Graph) -> jax.Array:
    return model.apply(params, graph)


_predict_by_node = takes_graphs(returns="nodes")(_predict)


def graph_kinds(params: Params) -> list[str]:
    """Returns the names of those kinds in `params` that change the graph before the first layer."""
    return sorted(name for name in kinds_in(params) if kind_named(name).at_graph)


def without_graph_corrections(params: Params) -> Params:
    """Removes the corrections of the graph, for a graph that has been through them already."""
    return without_kinds(params, names) if (names := graph_kinds(params)) else params


def with_graph_corrected(params: Params, graph: Graph) -> tuple[Params, Graph]:
    """Applies only the corrections of the graph, and returns the other params with the new graph.

    A model gives the same outputs for the pair that this returns as for the pair that it was given.
    """
    if not (names := graph_kinds(params)):
        return params, graph
    alone = without_kinds({CORRECTIONS: params[CORRECTIONS]}, kinds_in(params) - set(names))
    return without_kinds(params, names), _corrected_graph(alone, graph)


@takes_graphs(returns="graph")
def _corrected_graph(params: Params, graph: Graph) -> Graph:
    # Only the links leave the compiled program, which would copy all other arrays.
    return graph.with_links(_corrected_links(params, graph))


@jax.jit
def _corrected_links(params: Params, graph: Graph) -> jax.Array:
    return Corrector(params).begin(graph).links


def describe_corrections(params: Params) -> str:
    """Returns a line for each correction in `params`, with its site.

    Example:
        >>> print(jf.describe_corrections(jf.with_zero_filler(model, params, graph)))
        layer_0: filler
        layer_1: filler
    """
    return "\n".join(
        f"{site}: {kind_named(name).describe(arrays)}"
        for site, name, arrays in corrections_in(params)
    )


def with_correction(params: Params, kind: str, by_site: Mapping[str, Arrays]) -> Params:
    """Returns `params` with a correction of this kind, which has these arrays at each site.

    It applies after the corrections that are there already. If one of them is of the same kind, the
    new one takes its place.

    Example:
        >>> repaired = jf.with_zero_filler(model, params, graph)
        >>> moved = jf.with_correction(params, "filler", jf.corrections_of(repaired, "filler"))
    """
    settings = kind_named(kind).settings
    protected = {site: with_settings(arrays, settings) for site, arrays in by_site.items()}
    return with_arrays(params, kind, protected)


def without_correction(params: Params, kind: str | None = None) -> Params:
    """Returns `params` without one kind of correction, such as `"filler"`, or by default any.

    The blend goes with any correction that it was fitted on. Without any, `harden`'s profile of
    the training graph goes too.

    Example:
        >>> repaired = jf.with_zero_filler(model, params, graph)
        >>> "corrections" in jf.without_correction(repaired, "filler")
        False
    """
    if kind is None:
        return without_repairs(params)
    is_present = kind_named(kind).name in kinds_in(params)
    return before_fit(params, kind) if is_present else without_kinds(params, ())


def before_fit(params: Params, *kinds: str) -> Params:
    """Returns `params` without these kinds, and without those that were fitted on top of all."""
    on_top = (name for name in kinds_in(params) if name in KINDS and KINDS[name].is_fitted_last)
    return without_kinds(params, {*kinds, *on_top})


def as_settings(params: Params) -> Params:
    """Undoes `as_arrays`, so that weight decay again reaches no setting, unit or record."""
    records = {UNITS: units_of(params), PROFILE: profile_of(params), SKETCH: sketch_of(params)}
    params = {**params, **{key: with_settings(found) for key, found in records.items() if found}}
    for name in kinds_in(params) & KINDS.keys():
        params = with_correction(params, name, corrections_of(params, name))
    return params


def at_strength(params: Params, kind: str, strength: float) -> Params:
    """Returns `params` with its freshly fitted correction of this kind made weaker or stronger."""
    # On the host, where scaling compiles nothing.
    sites = jax.device_get(corrections_of(params, kind))
    scaled = {
        site: kind_named(kind).at_strength(arrays, float(strength))
        for site, arrays in sites.items()
    }
    return with_correction(params, kind, jax.device_put(scaled))
