"""What hardening records of the training graph, so that a later graph can be compared with it."""

import jax
import numpy as np

from jax_filler.core import Arrays, Params, corrections_of
from jax_filler.core.contract import GRAPH
from jax_filler.core.kinds.ranges import fit_range
from jax_filler.graph import Graph, takes_graphs
from jax_filler.methods.screen import Screen, suspect_edges
from jax_filler.params import with_settings
from jax_filler.params.layout import PROFILE
from jax_filler.params.staleness import with_sketch

DEGREE_STEPS = np.r_[0, 2 ** np.arange(16)]


def with_profile(params: Params, graph: Graph) -> Params:
    """Returns one seed's `params` with the graph's profile, and a sketch of their weights."""
    return with_sketch({**params, PROFILE: with_settings(graph_profile(params, graph))})


def graph_profile(params: Params, graph: Graph) -> dict[str, np.ndarray]:
    """Measures the graph's degrees, its features' ranges, and what a screen in `params` doubts."""
    degree = np.asarray(graph.degree)[np.asarray(graph.node_mask)]
    arrays = {
        "nodes": len(degree),
        "mean_degree": degree.mean(dtype=float),
        "degree_shares": degree_shares(degree),
        "suspect_share": suspect_share(params, graph) or 0.0,
        **_feature_ranges(graph),
    }
    return {name: np.asarray(value, np.float32) for name, value in arrays.items()}


@takes_graphs()
@jax.jit
def _feature_ranges(graph: Graph) -> Arrays:
    return fit_range(graph.nodes, graph.node_mask)


def degree_shares(degree: np.ndarray) -> np.ndarray:
    """Returns the share of the nodes that have at most each of the `DEGREE_STEPS`."""
    counts = np.bincount(np.searchsorted(DEGREE_STEPS, degree), minlength=len(DEGREE_STEPS))
    return np.cumsum(counts[: len(DEGREE_STEPS)]) / len(degree)


def suspect_share(params: Params, graph: Graph) -> float | None:
    """Returns the share of edges that look wrong, or None without a screen that can tell."""
    return None if active_screen(params) is None else suspect_edges(params, graph).share


def active_screen(params: Params) -> Arrays | None:
    """Returns the screen's arrays, unless there is none or its strength is 0."""
    arrays = corrections_of(params, Screen.name).get(GRAPH)
    return arrays if arrays is not None and np.any(arrays["strength"]) else None
