"""The screen's correction, which grades each edge by its ends' features and drops the worst.

    profile(x) = unit((x - mean) kernel + bias)
    likeness(u, v) = sum(signs profile(u) profile(v))
    odds that an edge is wrong = ratios[grade] share / (1 - share)

A node's *profile* is a unit vector computed from its features. An edge's *grade* is the bin into
which the likeness of its two ends falls. `ratios` says how many times more often random pairs have
a grade than real edges do. The `share` of wrong edges is the only quantity that depends on the
whole graph, and is estimated from the number of edges of each grade.

A *slot* is an entry of the graph's sparse index, so an undirected edge takes two. Most functions
here also run in NumPy, for the fit and for the predictor in `jax_filler.serving`.
"""

from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.graph import Graph
from jax_filler.graph.features import dense, linear
from jax_filler.graph.sharding import sum_over_devices
from jax_filler.ops import SparseIndex, SparseMatrix, sddmm
from jax_filler.ops.host import array_module
from jax_filler.params import Arrays
from jax_filler.support.constants import GRADES, SHARE_STEP, SHARE_STEPS, STANDARD_ERRORS

Array = TypeVar("Array", jax.Array, np.ndarray)


class Verdict(NamedTuple):
    """A screen's conclusion about one graph, in JAX's arrays or in NumPy's.

    Attributes:
        share: the estimated share of the graph's edges that are wrong.
        probabilities: `[GRADES]`, the probability that an edge of each grade is wrong.
        is_dropped: `[GRADES]`, whether the edges of each grade are dropped.
    """

    share: jax.Array | np.float32
    probabilities: jax.Array | np.ndarray
    is_dropped: jax.Array | np.ndarray


class Screen(Kind):
    """The correction that drops an edge if `strength` times the odds that it is wrong exceeds 1.

    `mean [features]`, `kernel [features, width]`, `bias [width]` and `signs [width]` give the
    likeness of two nodes. `nearest` and `grades_per_unit` are the start and the density of the
    bins. `ratios [GRADES]` was estimated from `edges_seen` slots. `is_judged [GRADES]` is 0 for the
    grade of edges at a node without a profile, since nothing speaks against those.

    For dense features there are also `gap_widths [features]` and `most_gaps [1]`. A node with more
    than `most_gaps` features within `gap_widths` of their means is taken to have missing values.
    Its profile is zero, and it keeps its edges.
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
            **({"is_judged": (GRADES,)} if "is_judged" in arrays else {}),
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
    """Returns the grade of each slot, and the verdict on the edges in the mask `links [slots]`."""
    arrays = jax.lax.stop_gradient(arrays)
    rows = profiles(arrays, jax.lax.stop_gradient(graph.nodes))
    graded = grades(arrays, graph.index, graph.own(rows), rows)
    counts = jnp.zeros(GRADES, jnp.int32).at[graded].add(links.astype(jnp.int32))
    return graded, verdict(arrays, sum_over_devices(counts))


def profiles(arrays: Arrays, h: Any) -> Any:
    """Returns the profiles `[rows, width]` of the features `h`: unit vectors, or zero if unknown.

    If `h` is a NumPy or SciPy array, the result is computed in NumPy, and nothing is compiled.
    """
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


def grades(
    arrays: Arrays, index: SparseIndex, receivers: jax.Array, senders: jax.Array
) -> jax.Array:
    """Returns the grade of each slot, from the profiles of the index's rows and of its columns."""
    return grade_of(arrays, sddmm(index, receivers * arrays["signs"], senders))


def pair_grades(arrays: Arrays, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the grades `[pairs]`, from the profiles of each pair's two ends, in NumPy."""
    return grade_of(arrays, likeness(arrays, first, second))


def likeness(arrays: Arrays, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns the signed dot product of each pair of profiles, which lies between -1 and 1."""
    return np.einsum("ij,ij->i", first * np.asarray(arrays["signs"]), second)


def distance(likeness: Array) -> Array:
    """Returns `sqrt(1 - likeness)`, the scale on which the grades' bins are evenly spaced.

    The bins are thus finest near a likeness of 1, where all edges lie if there are few features.
    """
    xp = array_module(likeness)
    return xp.sqrt(xp.maximum(1 - likeness, 0))


def grade_of(arrays: Arrays, likeness: Array) -> Array:
    """Returns the grade of each likeness, from 1 for the most alike to `GRADES - 1`.

    A likeness of exactly 0 comes from an end without a profile, and gets the grade 0.
    """
    xp = array_module(likeness)
    nearest, per_unit = (xp.asarray(arrays[name]) for name in ("nearest", "grades_per_unit"))
    bins = xp.clip((distance(likeness) - nearest) * per_unit, 0, GRADES - 2).astype(np.int32)
    return xp.where(likeness == 0, 0, 1 + bins)


def verdict(arrays: Arrays, counts: jax.Array | np.ndarray) -> Verdict:
    """Estimates the share of wrong edges from `counts [GRADES]`, and decides which grades go.

    The counts are modelled as a mixture of real edges and random pairs. The share is the largest at
    which the likelihood still rises by more than chance explains, allowing for the sampling noise
    of this graph and of the one that the screen was fitted on. It is therefore 0 where the grades
    tell nothing. If `counts` is a NumPy array, so are the results.
    """
    xp = array_module(counts)
    ratios, strength, seen = (xp.asarray(arrays[n]) for n in ("ratios", "strength", "edges_seen"))
    counts, shares = (
        counts.astype(np.float32),
        SHARE_STEP * np.arange(SHARE_STEPS, dtype=np.float32),
    )
    slopes = (ratios - 1) / (1 + shares[:, None] * (ratios - 1))
    variances = (counts * slopes**2).sum(axis=1) * (1 + counts.sum() / seen)
    rises = (counts * slopes).sum(axis=1) > STANDARD_ERRORS * xp.sqrt(variances)
    share = np.float32(SHARE_STEP) * rises.sum(dtype=np.float32)
    odds = ratios * share / (1 - share)
    if "is_judged" in arrays:  # screens in files up to version 3 judge every grade
        odds = xp.where(xp.asarray(arrays["is_judged"]) > 0, odds, 0)
    return Verdict(share, odds / (1 + odds), strength * odds > 1)
