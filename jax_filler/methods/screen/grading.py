"""The correction at the graph: from features to each edge's grade, and from those to a verdict.

    profile(x) = unit((x - mean) K + b)
    grade(u, v) = the bin of sum(signs profile(u) profile(v))
    odds that an edge is wrong = ratio[grade] share / (1 - share)

`ratio` says how many times more often random pairs have a grade than real edges do. The share of
wrong edges is the one figure of the whole graph, and needs only the number of edges of each grade.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jax_filler import core
from jax_filler.core import Arrays, Site, SiteShape
from jax_filler.graph import Graph
from jax_filler.graph.features import dense, linear
from jax_filler.graph.sharding import sum_over_devices
from jax_filler.ops import SparseIndex, SparseMatrix, sddmm
from jax_filler.ops.host import array_module

GRADES = 64
# The shares that are tried are the multiples of this, up to 0.95.
_STEP, _STEPS = 1 / 400, 380
# In slots, of which an undirected edge has two.
_STANDARD_ERRORS = 2


class Verdict(NamedTuple):
    """What a screen makes of a graph.

    Attributes:
        share: of its edges that are wrong.
        probabilities: `[GRADES]`, that an edge of each grade is.
        is_dropped: `[GRADES]`.
    """

    share: Any
    probabilities: Any
    is_dropped: Any


@core.register_kind
class Screen(core.Kind):
    """Drops an edge if `strength` times the odds that it is wrong exceed 1.

    `nearest` and `grades_per_unit` place the bins, and `ratios` came from `edges_seen` slots. A
    node with more than `most_gaps` dense features within `gap_widths` of their means has not filled
    them in. It has no profile, and keeps its edges.
    """

    name = "screen"
    at_graph = True
    settings = ("strength", "nearest", "grades_per_unit", "edges_seen")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graded, found = judge(arrays, site.graph, value)
        return value & ~found.is_dropped[graded]

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        features, width = site.input_widths[-1], jnp.shape(arrays.get("signs", 0))
        gaps = {"gap_widths": (features,), "most_gaps": (1,)} if "gap_widths" in arrays else {}
        return {name: jnp.shape(array) for name, array in arrays.items()} == {
            **gaps,
            **dict.fromkeys(self.settings, ()),
            **dict.fromkeys(("bias", "signs"), width),
            "mean": (features,),
            "kernel": (features, *width),
            "ratios": (GRADES,),
        }

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, "strength": arrays["strength"] * strength}

    def describe(self, arrays: Arrays) -> str:
        strengths = np.unique(arrays["strength"])
        return f"screen with strength {', '.join(f'{value:g}' for value in strengths)}"


def judge(arrays: Arrays, graph: Graph, links: jax.Array) -> tuple[jax.Array, Verdict]:
    """The grade of each slot, and the verdict on these `links`."""
    arrays = jax.lax.stop_gradient(arrays)
    rows = profiles(arrays, jax.lax.stop_gradient(graph.nodes))
    graded = grades(arrays, graph.index, graph.own(rows), rows)
    counts = jnp.zeros(GRADES, jnp.int32).at[graded].add(links.astype(jnp.int32))
    return graded, verdict(arrays, sum_over_devices(counts))


def profiles(arrays: Arrays, h: Any) -> Any:
    """A row for each of `h`. NumPy's or SciPy's rows give NumPy's, and compile nothing."""
    is_on_host = isinstance(h, np.ndarray) or scipy.sparse.issparse(h)
    convert: Any = np.asarray if is_on_host else jnp.asarray
    mean, kernel, bias = (convert(arrays[name]) for name in ("mean", "kernel", "bias"))
    if is_on_host:
        z = h @ kernel - mean @ kernel if scipy.sparse.issparse(h) else (h - mean) @ kernel
    else:
        with jax.default_matmul_precision("highest"):
            is_sparse = isinstance(h, SparseMatrix)
            z = linear(h, kernel) - mean @ kernel if is_sparse else linear(h - mean, kernel)
    xp, z = array_module(z), z + bias
    if "gap_widths" in arrays:  # a gap in a table is filled with its column's mean
        rows = h.toarray() if scipy.sparse.issparse(h) else dense(h)
        gaps = (abs(rows - mean) < convert(arrays["gap_widths"])).sum(axis=1, keepdims=True)
        z = xp.where(gaps > convert(arrays["most_gaps"]), 0, z)
    return z / xp.sqrt(xp.maximum((z * z).sum(axis=1, keepdims=True), 1e-30))


def grades(arrays: Arrays, index: SparseIndex, receivers: Any, senders: Any) -> jax.Array:
    """`[nnz]`, from the profiles of the index's rows and of its columns."""
    return grade_of(arrays, sddmm(index, receivers * arrays["signs"], senders))


def pair_grades(arrays: Arrays, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`[pairs]`, from the profiles of each pair's two ends. In NumPy."""
    return grade_of(arrays, likeness(arrays, first, second))


def likeness(arrays: Arrays, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From -1 to 1, for each pair of profiles."""
    return np.einsum("ij,ij->i", first * np.asarray(arrays["signs"]), second)


def distance(likeness: Any) -> Any:
    """Even bins of this are finest near a likeness of 1, where few features put all edges."""
    xp = array_module(likeness)
    return xp.sqrt(xp.maximum(1 - likeness, 0))


def grade_of(arrays: Arrays, likeness: Any) -> Any:
    """From 1 for the most alike. 0 is for an end without any known feature."""
    xp = array_module(likeness)
    nearest, per_unit = (xp.asarray(arrays[name]) for name in ("nearest", "grades_per_unit"))
    bins = xp.clip((distance(likeness) - nearest) * per_unit, 0, GRADES - 2).astype(np.int32)
    return xp.where(likeness == 0, 0, 1 + bins)


def verdict(arrays: Arrays, counts: Any) -> Verdict:
    """From the number of slots of each grade. NumPy's counts give NumPy's arrays.

    The share is the largest at which the likelihood still rises by more than chance explains, in
    this graph and in the one that was fitted on. So it is 0 where the grades tell nothing.
    """
    xp = array_module(counts)
    ratios, strength, seen = (xp.asarray(arrays[n]) for n in ("ratios", "strength", "edges_seen"))
    counts, shares = counts.astype(np.float32), _STEP * np.arange(_STEPS, dtype=np.float32)
    slopes = (ratios - 1) / (1 + shares[:, None] * (ratios - 1))
    variances = (counts * slopes**2).sum(axis=1) * (1 + counts.sum() / seen)
    rises = (counts * slopes).sum(axis=1) > _STANDARD_ERRORS * xp.sqrt(variances)
    share = np.float32(_STEP) * rises.sum(dtype=np.float32)
    odds = ratios * share / (1 - share)
    odds = xp.where(np.arange(GRADES) == 0, 0, odds)  # nothing is known of such an edge
    return Verdict(share, odds / (1 + odds), strength * odds > 1)
