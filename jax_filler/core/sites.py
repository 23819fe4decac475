"""Finds the shapes of a model's aggregations and outputs. The model is traced, and never run."""

import functools
from typing import Any

import jax

from jax_filler.core.contract import Model, Site, SiteShape, uncorrected
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare, takes_graphs
from jax_filler.params import Params


def list_sites(model: Model, params: Params, graph: GraphLike) -> tuple[SiteShape, ...]:
    """Lists the aggregations that can take a correction, in the order in which they run.

    Example:
        >>> [(site.name, site.width) for site in jf.list_sites(model, params, graph)]
        [('layer_0', 16), ('layer_1', 6)]
    """
    return _list_sites(model, params, prepare(graph))


@takes_graphs(returns="intermediate")
def _list_sites(model: Model, params: Params, graph: Graph) -> tuple[SiteShape, ...]:
    leaves, structure = jax.tree.flatten((params, graph))
    shapes = tuple(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in map(jax.typeof, leaves))
    return _trace_sites(model, structure, shapes)


@functools.lru_cache(maxsize=32)
def _trace_sites(
    model: Model, structure: jax.tree_util.PyTreeDef, shapes: tuple[jax.ShapeDtypeStruct, ...]
) -> tuple[SiteShape, ...]:
    """Traces the model on params and a graph of these shapes, and records each site."""
    found: list[SiteShape] = []

    def run(params: Params, graph: Graph) -> jax.Array:
        def record(site: Site) -> jax.Array:
            z = uncorrected(site)
            if site.reads_graph:
                widths = tuple(h.shape[1] for h in site.inputs)
                found.append(SiteShape(site.name, widths, z.shape[1], site.h is graph.nodes))
            return z

        return model.forward(params, graph, record)

    jax.eval_shape(run, *structure.unflatten(shapes))
    if not found:
        raise InputError(
            f"No layer of {type(model).__name__} reads the graph as a site, so there is nothing "
            "to correct. In your own model, name the aggregating layers in `sites`, or "
            "wrap each in `jax_filler.adapters.site`. `harden` and `fit_backfill` need no site."
        )
    return tuple(found)


@takes_graphs(returns="intermediate")
def output_width(model: Any, params: Params | None, graph: Graph, seed_axes: int = 0) -> int:
    """Returns the number of columns of the model's outputs.

    Without `params`, the model must have an `init`. `seed_axes` is 1 if they have a seed axis.
    """
    if hasattr(model, "num_classes"):
        return model.num_classes

    def outputs(params: Params | None) -> jax.Array:
        if params is None:
            return model.apply(model.init(jax.random.key(0), graph), graph)
        return model.apply(jax.tree.map(lambda leaf: leaf[(0,) * seed_axes], params), graph)

    return jax.eval_shape(outputs, params).shape[1]


def predicts_graphs(model: Model) -> bool:
    """Returns whether the model's outputs have a row for each graph, and not for each node."""
    return getattr(model, "predicts_graphs", False)


def output_count(model: Model, graph: Graph) -> int:
    """Returns the number of rows of the model's outputs, padding included."""
    return len(graph.whole.n_node) if predicts_graphs(model) else graph.num_nodes


def output_mask(model: Model, graph: Graph) -> jax.Array:
    """Returns the mask of those rows of the model's outputs that are neither padding nor hidden."""
    return graph.graph_mask() if predicts_graphs(model) else graph.node_mask


def check_node_outputs(model: Model, purpose: str) -> None:
    """Raises if the model predicts for whole graphs. The message says what `purpose` needs."""
    if predicts_graphs(model):
        raise InputError(
            f"{purpose} needs an output for each node, but this model predicts for whole graphs. "
            "`fit_filler` and `fit_buffer` can repair it."
        )
