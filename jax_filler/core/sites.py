"""Finding a model's aggregations, without running it."""

import functools
from typing import Any, NamedTuple

import jax

from jax_filler.core.contract import Model, Params, Site, uncorrected
from jax_filler.errors import InputError
from jax_filler.graph import Graph


class SiteShape(NamedTuple):
    """An aggregation that can take a correction.

    Attributes:
        name: the layer's name.
        input_widths: of the inputs of all layers up to this one.
        width: of its output.
        reads_features: whether its input is the graph's own features.
    """

    name: str
    input_widths: tuple[int, ...]
    width: int
    reads_features: bool


def list_sites(model: Model, params: Params, graph: Graph) -> tuple[SiteShape, ...]:
    """The sites that read the graph, in the order in which they run."""
    leaves, structure = jax.tree.flatten((params, graph))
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
            f"No layer of {type(model).__name__} reads the graph, so there is nothing to correct."
        )
    return tuple(found)
