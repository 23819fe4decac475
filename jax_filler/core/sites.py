"""Finding a model's aggregations, without running it."""

import functools
from typing import Any

import jax

from jax_filler.core.contract import Model, Site, SiteShape, uncorrected
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.params import Params


def list_sites(model: Model, params: Params, graph: GraphLike) -> tuple[SiteShape, ...]:
    """The aggregations that can take a correction, in the order in which they run.

    Example:
        >>> [(site.name, site.width) for site in jf.list_sites(model, params, graph)]
        [('layer_0', 16), ('layer_1', 6)]
    """
    leaves, structure = jax.tree.flatten((params, prepare(graph).parts))
    shapes = tuple((jax.typeof(leaf).shape, jax.typeof(leaf).dtype) for leaf in leaves)
    return _trace_sites(model, structure, shapes)


@functools.lru_cache(maxsize=32)
def _trace_sites(model: Model, structure: Any, shapes: tuple[Any, ...]) -> tuple[SiteShape, ...]:
    found: list[SiteShape] = []

    def run(params: Params, graph: Graph) -> jax.Array:
        def record(site: Site) -> jax.Array:
            z = uncorrected(site)
            if site.reads_graph:
                widths = tuple(h.shape[1] for h in site.inputs)
                found.append(SiteShape(site.name, widths, z.shape[1], site.h is graph.nodes))
            return z

        return model.forward(params, graph, record)

    jax.eval_shape(run, *structure.unflatten(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    if not found:
        raise InputError(
            f"No layer of {type(model).__name__} reads the graph as a site, so there is nothing "
            "to correct. In your own model, name the aggregating layers in `sites`, or "
            "wrap each in `jax_filler.adapters.site`. `harden` and `fit_backfill` need no site."
        )
    return tuple(found)


def output_width(model: Any, params: Params | None, graph: Graph, seed_axes: int = 0) -> int:
    """How many outputs the model gives for each node."""
    if hasattr(model, "num_classes"):
        return model.num_classes

    def outputs(params: Any, graph: Graph = graph.parts) -> jax.Array:
        if params is None:
            return model.apply(model.init(jax.random.key(0), graph), graph)
        return model.apply(jax.tree.map(lambda leaf: leaf[(0,) * seed_axes], params), graph)

    return jax.eval_shape(outputs, params).shape[1]
