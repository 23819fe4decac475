"""Finds the directions in feature space along which the two ends of an edge are correlated.

The features are first reduced to their leading principal components. Within those, a regularised
canonical correlation analysis between the edges' two ends gives the directions. `fit` multiplies
the two maps into the kernel of `grading.profiles`. All of this runs on the host, in NumPy and
SciPy.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import scipy.linalg
import scipy.sparse

_POWER_STEPS = 3
# A feature within `_GAP_WIDTH` standard deviations of its mean may be a missing value that was
# filled in. A node counts as incomplete if it has more of them than the `_USUAL_GAPS` quantile.
_GAP_WIDTH, _USUAL_GAPS = 0.15, 0.995
# A smaller share of gaps than this leaves enough features to judge a node's edges by.
_LEAST_GAPS = 1 / 3
# Of fewer columns than this, all lie near their means by chance too often.
_FEWEST_FOR_GAPS = 3
# The ridge, in mean eigenvalues, is 1 up to this many directed edges, then falls to `_LEAST_RIDGE`.
_SLOTS_FOR_RIDGE_1, _LEAST_RIDGE = 2000, 0.1

Rows: TypeAlias = np.ndarray | scipy.sparse.csr_array  # `[rows, features]`


class EdgeSample(NamedTuple):
    """A sample of edges: the row numbers of their two ends, and a weight, each `[edges]`."""

    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray

    def where(self, mask: np.ndarray) -> "EdgeSample":
        return EdgeSample(*(array[mask] for array in self))


def principal_components(x: Any, width: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Returns the arrays with which `grading.profiles` projects rows to at most `width` columns.

    `x` is a NumPy or SciPy matrix. If under half of its entries are non-zero, its columns are
    weighted like words in a text. Otherwise they are standardised.
    """
    # The values decide, and not the storage format, which must not change a result.
    if (x != 0).sum() < np.prod(x.shape) / 2:
        arrays = _of_words(scipy.sparse.csr_array(x, dtype=np.float64), width, rng)
    else:
        arrays = _of_columns(x.toarray() if scipy.sparse.issparse(x) else x, width, rng)
    return {name: array.astype(np.float32) for name, array in arrays.items()}


def _of_words(
    x: scipy.sparse.csr_array, width: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Finds the components of sparse rows, weighted by TF-IDF and brought to unit length."""
    holders, squares = (x != 0).sum(axis=0), (x * x).sum(axis=0)
    rarity = np.log((1 + x.shape[0]) / (1 + holders))
    # Unlike a flag, a column whose values vary is informative even if every node has an entry.
    is_flag = np.isclose(x.sum(axis=0) ** 2, holders * squares, atol=0)
    sizes = np.sqrt(np.where(holders > 0, squares, np.inf) / np.maximum(holders, 1))
    scales = np.where(is_flag, rarity, np.maximum(rarity, 1)) / sizes
    x = (x * scales[None]).tocsr()
    x = (x / np.maximum(np.sqrt((x * x).sum(axis=1)), 1e-30)[:, None]).tocsr().astype(np.float32)
    # Taking out the mean's direction centres the rows, whatever their length. Columns of both
    # signs are taken to be centred already.
    centre = x.mean(axis=0) * (x.min(axis=0).toarray().ravel() >= 0)
    basis = _leading_directions(x, width, centre, rng)
    kernel = scales[:, None] * basis
    return {"mean": np.zeros(len(scales)), "kernel": kernel, "bias": np.zeros(basis.shape[1])}


def _of_columns(x: np.ndarray, width: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Finds the components of standardised dense columns, and appends a constant coordinate.

    It also returns `gap_widths` and `most_gaps`, which detect nodes whose features are missing.
    """
    mean = x.mean(axis=0, dtype=np.float64).astype(np.float32)
    x = x - mean
    spread = np.sqrt(np.einsum("ij,ij->j", x, x, dtype=np.float64) / len(x))
    # A column that varies by rounding alone is a constant.
    scales = 1 / np.where(spread > 1e-6 * abs(mean), spread, np.inf)
    x *= scales
    # With a constant beside them, rows of unit length still tell how far out a node lies.
    basis = np.pad(_leading_directions(x, width - 1, 0 * mean, rng), [(0, 0), (0, 1)])
    bias = np.eye(basis.shape[1])[-1] * np.sqrt(((x @ basis) ** 2).sum(axis=1).mean())
    # Some features lie near their means by chance, but hardly ever all that vary.
    gaps = np.count_nonzero((abs(x) < _GAP_WIDTH) & (scales > 0), axis=1)
    most, varying = np.quantile(gaps, _USUAL_GAPS, method="higher"), np.count_nonzero(scales)
    most = max(most, _LEAST_GAPS * varying)
    most = min(most, varying - 1) if varying >= _FEWEST_FOR_GAPS else varying
    return {
        "mean": mean,
        "kernel": scales[:, None] * basis,
        "bias": bias,
        "gap_widths": _GAP_WIDTH * spread * (scales > 0),
        "most_gaps": np.array([most]),
    }


def _leading_directions(
    x: Rows, most: int, left_out: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Approximates the span of the leading right singular vectors of `x`, by subspace iteration.

    The result is `[features, min(features, most)]`. Its columns are orthogonal to `left_out`.
    """
    left_out = (left_out / max(np.linalg.norm(left_out), 1e-30)).astype(np.float32)

    def without(basis: np.ndarray) -> np.ndarray:
        return basis - np.outer(left_out, left_out @ basis)

    if x.shape[1] <= most:
        return without(np.eye(x.shape[1], dtype=np.float32))
    basis = without(rng.standard_normal((x.shape[1], most), np.float32))
    for _ in range(_POWER_STEPS):
        basis = without(scipy.linalg.qr(without(x.T @ (x @ basis)), mode="economic")[0])
    return basis


def correlated_directions(
    z: np.ndarray, fitted: EdgeSample, held: EdgeSample
) -> tuple[np.ndarray, ...]:
    """Returns a square matrix that maps the rows `z` to weighted directions, and a sign for each.

    The sign says whether an edge's two ends are positively or negatively correlated along that
    direction. The directions come from the `fitted` edges, and their weights from the correlations
    on the `held` edges, less what chance would give. A direction that only memorises the fitted
    edges therefore gets no weight.
    """
    within, between = _covariances(z, fitted)
    size = np.clip(_SLOTS_FOR_RIDGE_1 / len(fitted.weights), _LEAST_RIDGE, 1)
    ridge = max(size * np.trace(within) / len(within), 1e-12) * np.eye(len(within))
    _, directions = scipy.linalg.eigh(between, within + ridge)
    within, between = _covariances(z, held)
    spread, together = (((m @ directions) * directions).sum(0) for m in (within + ridge, between))
    chance = np.sqrt(2 * (held.weights**2).sum()) / held.weights.sum()
    sizes = np.maximum(abs(together) / spread - chance, 0)
    # For two normal variables with correlation r, the log likelihood ratio against independence
    # has their product with the weight r / (1 - r²). Each end gets the square root of that.
    return directions * np.sqrt(sizes / (1 - sizes**2)), np.where(together < 0, -1, 1)


def _covariances(z: np.ndarray, edges: EdgeSample) -> tuple[np.ndarray, np.ndarray]:
    """Returns the covariance of an edge's end with itself, and with the other end.

    Both are `[width, width]` and symmetric. The first and the second ends are centred separately,
    since users and items each have their own mean.
    """
    weights, shape = np.float32(edges.weights / edges.weights.sum()), (len(z), len(z))
    joint = scipy.sparse.csr_array((weights, (edges.first, edges.second)), shape)
    shares = joint.sum(axis=1), joint.sum(axis=0)
    first, second = (np.float64(share @ z) for share in shares)
    within = np.float64((z.T * sum(shares)) @ z) - np.outer(first, first) - np.outer(second, second)
    between = np.float64(z.T @ (joint @ z)) - np.outer(first, second)
    return within / 2, (between + between.T) / 2
