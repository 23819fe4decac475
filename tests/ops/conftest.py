import jax
import numpy as np
import pytest

from jax_filler import ops


class Reference:
    """The operations on an index, in dense float64 NumPy."""

    def __init__(self, index):
        self.shape, self.nnz = index.shape, index.nnz
        self.count = int(index.indptr[-1])
        self.rows = np.asarray(index.rows)[: self.count]
        self.cols = np.asarray(index.cols)[: self.count]

    def spmm(self, values, x, transpose=False):
        matrix = np.zeros((*self.shape, values.shape[1]))
        np.add.at(matrix, (self.rows, self.cols), values[: self.count])
        formula = "jih,jhf->ihf" if transpose else "ijh,jhf->ihf"
        return np.einsum(formula, matrix, np.asarray(x, np.float64))

    def sddmm(self, a, b):
        dots = np.einsum("ihf,jhf->ijh", np.asarray(a, np.float64), np.asarray(b, np.float64))
        out = np.zeros((self.nnz, a.shape[1]))
        out[: self.count] = dots[self.rows, self.cols]
        return out

    def attention(self, weights, row_scores, col_scores, slope=0.2):
        out = np.zeros((self.nnz, row_scores.shape[1]))
        for row in range(self.shape[0]):
            live = np.flatnonzero((self.rows == row) & (weights[: self.count] > 0))
            if len(live):
                scores = np.float64(row_scores[row]) + col_scores[self.cols[live]]
                logits = np.where(scores > 0, scores, slope * scores)
                shares = weights[live, None] * np.exp(logits - logits.max(0))
                out[live] = shares / shares.sum(0)
        return out

    def attention_gradient(self, weights, row_scores, col_scores, d_alpha):
        """By central differences. Heads do not interact, so they are nudged together."""
        scores = np.concatenate([row_scores, col_scores]).astype(np.float64)

        def loss(scores):
            return (self.attention(weights, *np.split(scores, [self.shape[0]])) * d_alpha).sum(0)

        nudges = 1e-7 * np.eye(len(scores))[:, :, None]
        gradient = np.array([loss(scores + nudge) - loss(scores - nudge) for nudge in nudges])
        return np.split(gradient / 2e-7, [self.shape[0]])


@pytest.fixture(scope="session")
def reference():
    return Reference


@pytest.fixture(scope="session")
def random_index():
    """Builds a pattern with a hub row, a hub column, empty rows and columns, and repeats."""

    def build(seed, shape=(13, 9), nnz=60, backend="auto"):
        rng = np.random.default_rng(seed)
        ids = []
        for size in shape:
            odds = rng.random(size) * (rng.random(size) < 0.7)
            odds[rng.integers(size)] += odds.sum() / 2 + 1e-3
            ids.append(rng.choice(size, nnz, p=odds / odds.sum()))
        return ops.SparseIndex.from_coordinates(*ids, shape, backend=backend)[0]

    return build


@pytest.fixture
def normal():
    rng = np.random.default_rng(0)
    return lambda *shape: rng.standard_normal(shape, np.float32)


@pytest.fixture(scope="module")
def quick_compiles():
    """On arrays this small, optimising the machine code is most of a test's time."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)
