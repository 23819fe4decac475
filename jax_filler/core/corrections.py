"""The terms that the methods add to an aggregation, and their place in the params.

    z = aggregate(graph, h) + scale(graph) * (inputs @ kernel + bias)

They lie beside the base weights, as `{"params": ..., "corrections": {site: {kind: arrays}}}`.

| Kind     | Arrays                                | Scale                                         |
|----------|---------------------------------------|-----------------------------------------------|
| `filler` | `kernel`, `exponent`                  | `(1 + mean_degree)^-exponent`                 |
| `filler` | `kernel`, `exponent`, `degree_weight` | `(1 + weight mean_degree degree)^-exponent` |
| `buffer` | `kernel_0`, ..., one per input; `bias`| `1 / (1 + degree)`                            |
"""

import functools
from collections.abc import Mapping

import chex
import jax
from jax import lax

from jax_filler.core.contract import Model, Params, Site, uncorrected
from jax_filler.errors import check_choice
from jax_filler.graph import Features, Graph, GraphLike, prepare

FILLER, BUFFER = "filler", "buffer"
KINDS = (FILLER, BUFFER)

Arrays = Mapping[str, jax.Array]


class Corrector:
    """The hook that adds the corrections in `params`. Make one for each trace.

    Passes that share a corrector also share its products of the features, in both directions.
    """

    def __init__(self, params: Params) -> None:
        self._corrections: Mapping[str, Mapping[str, Arrays]] = params.get("corrections", {})
        self._products: dict[tuple[int, ...], tuple[Features, Graph, jax.Array]] = {}
        for kinds in self._corrections.values():
            for kind in kinds:
                check_choice("kind of correction", kind, KINDS)

    def __call__(self, site: Site) -> jax.Array:
        filler = self._corrections.get(site.name, {}).get(FILLER)
        if filler is not None and site.merged is not None:
            scale = filler_scale(filler, site.graph)
            if scale.ndim == 0:
                z = site.merged(site.graph, site.h, scale * filler["kernel"])
                return self.add_to(z, site, kinds=(BUFFER,))
        return self.add_to(uncorrected(site), site)

    def add_to(self, z: jax.Array, site: Site, kinds: tuple[str, ...] = KINDS) -> jax.Array:
        """`z` plus the site's corrections."""
        present, graph = self._corrections.get(site.name, {}), site.graph
        if FILLER in kinds and FILLER in present:
            filler = present[FILLER]
            z = z + filler_scale(filler, graph) * self._product(graph, site.h, filler["kernel"])
        if BUFFER in kinds and BUFFER in present:
            # A sum of products is the product of the concatenation, without building it.
            buffer, (features, *hidden) = present[BUFFER], site.inputs
            term = self._product(graph, features, buffer["kernel_0"], buffer["bias"])
            for position, h in enumerate(hidden, 1):
                term = term + self._product(graph, h, buffer[f"kernel_{position}"])
            z = z + (1 / (1 + graph.own(graph.degree)))[:, None] * term
        return z

    def _product(
        self, graph: Graph, h: Features, kernel: jax.Array, bias: jax.Array | None = None
    ) -> jax.Array:
        chex.assert_shape(kernel, (h.shape[1], None))
        # The entry keeps `h` alive, so that no other array can take its id.
        ids = id(h), id(kernel), id(bias)
        known = self._products.get(ids)
        if known is None or known[1].index is not graph.index:
            product = graph.own_linear(h, kernel)
            known = self._products[ids] = h, graph, product if bias is None else product + bias
        return known[2]


def filler_scale(filler: Arrays, graph: Graph) -> jax.Array:
    """`[receivers, 1]`, or a scalar where it is one number for all."""
    degree = graph.mean_degree
    if "degree_weight" in filler:
        degree = lax.stop_gradient(filler["degree_weight"]) * degree * graph.degree
    scale = (1 + degree) ** -lax.stop_gradient(filler["exponent"])
    return scale if scale.ndim == 0 else graph.own(scale)[:, None]


def scale_filler(params: Params, strength: float) -> Params:
    """`params` with their FILLER term multiplied by `strength`."""
    fillers = {
        name: {**filler, "kernel": strength * filler["kernel"]}
        for name, filler in corrections_of(params, FILLER).items()
    }
    return with_correction(params, FILLER, fillers)


def corrections_of(params: Params, kind: str) -> dict[str, Arrays]:
    """The arrays of one kind of correction, by site."""
    sites = params.get("corrections", {})
    return {site: kinds[kind] for site, kinds in sites.items() if kind in kinds}


def with_correction(params: Params, kind: str, by_site: Mapping[str, Arrays]) -> Params:
    """`params` with this correction in place of an earlier one of its kind."""
    params = without_correction(params, kind)
    sites = dict(params.get("corrections", {}))
    for site, arrays in by_site.items():
        sites[site] = {**sites.get(site, {}), kind: dict(arrays)}
    return {**params, "corrections": sites}


def without_correction(params: Params, kind: str | None = None) -> Params:
    """`params` without the `"filler"` or the `"buffer"` correction; by default, without both."""
    base = {name: value for name, value in params.items() if name != "corrections"}
    if kind is None:
        return base
    check_choice("kind of correction", kind, KINDS)
    sites = {
        site: others
        for site, kinds in params.get("corrections", {}).items()
        if (others := {name: arrays for name, arrays in kinds.items() if name != kind})
    }
    return {**base, "corrections": sites} if sites else base


def predict(model: Model, params: Params, graph: GraphLike) -> jax.Array:
    """`model.apply`, compiled once for each model and shape."""
    return _predict(model, params, prepare(graph))


@functools.partial(jax.jit, static_argnums=0)
def _predict(model: Model, params: Params, graph: Graph) -> jax.Array:
    return model.apply(params, graph)
