"""Stores the node features of a live graph, and pads some of their rows for the model.

`DenseRows` and `SparseRows` have the same methods. A `Store` uses the one that matches the features
of the graph that it started from.
"""

from typing import Any, TypeAlias

import numpy as np
import scipy.sparse

from jax_filler.datasets.matrices import Matrix, as_dense
from jax_filler.ops import SparseIndex, SparseMatrix
from jax_filler.serving.arrays import Growing, Journal, Ragged

Rows: TypeAlias = Matrix  # `[nodes, features]` on the host: a NumPy array or a SciPy `csr_array`
_ALIGNMENT = 64


class DenseRows:
    """A dense feature matrix whose rows can be appended and overwritten."""

    def __init__(self, journal: Journal, rows: np.ndarray) -> None:
        self.width, self._rows = rows.shape[1], Growing(journal, rows)
        self._room = np.empty((0, self.width), np.float32)

    @property
    def size(self) -> int:
        """The number of entries that are stored."""
        return self._rows.values.size

    def like(self, rows: Rows) -> Rows:
        """Converts `rows` to the format that the other methods take and return."""
        return as_dense(rows)

    def take(self, nodes: np.ndarray) -> Rows:
        return self._rows.values[nodes]

    def append(self, rows: Rows) -> None:
        self._rows.append(rows)

    def write(self, nodes: np.ndarray, rows: Rows) -> None:
        self._rows.write(nodes, rows)

    def entries_of(self, nodes: np.ndarray) -> int:
        """Returns how many sparse entries `padded` needs for these nodes, which here is none."""
        return 0

    def padded(self, nodes: np.ndarray, count: int, entries: int) -> Any:
        """Returns `[count, width]`: the features of `nodes`, and then rows of any finite values.

        The result is a view of a buffer that the next call overwrites.
        """
        if len(self._room) < count:  # The buffer is aligned so that XLA's CPU needs no copy.
            flat = np.zeros(count * self.width + _ALIGNMENT // 4, np.float32)
            start = -flat.ctypes.data % _ALIGNMENT // 4
            self._room = flat[start:][: count * self.width].reshape(count, self.width)
        # With the default mode, NumPy would write to a temporary buffer first.
        self._rows.values.take(nodes, axis=0, out=self._room[: len(nodes)], mode="clip")
        return self._room[:count]


class SparseRows:
    """A CSR feature matrix whose rows can be appended and overwritten."""

    def __init__(self, journal: Journal, rows: scipy.sparse.csr_array) -> None:
        self.width = rows.shape[1]
        self._rows = Ragged(journal, np.diff(rows.indptr), rows.data, rows.indices.astype(np.int32))

    @property
    def size(self) -> int:
        return self._rows.size

    def like(self, rows: Rows) -> Rows:
        return scipy.sparse.csr_array(rows)

    def take(self, nodes: np.ndarray) -> Rows:
        return scipy.sparse.csr_array(self._entries(nodes), (len(nodes), self.width))

    def append(self, rows: Rows) -> None:
        self.write(self._rows.add_empty(rows.shape[0]), rows)

    def write(self, nodes: np.ndarray, rows: scipy.sparse.csr_array) -> None:
        self._rows.replace(nodes, np.diff(rows.indptr), rows.data, rows.indices)

    def entries_of(self, nodes: np.ndarray) -> int:
        return self._rows.count(nodes)

    def padded(self, nodes: np.ndarray, count: int, entries: int) -> SparseMatrix:
        """Returns the features of `nodes`, padded to `count` rows and `entries` stored entries."""
        values, columns, starts = self._entries(nodes)
        index = SparseIndex(*padded_pattern(starts, columns, count, entries), (count, self.width))
        return SparseMatrix(index, padded(values, entries))  # type: ignore[arg-type]

    def _entries(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns these nodes' rows as the CSR arrays `data`, `indices` and `indptr`."""
        (places, counts), (values, columns) = self._rows.of(nodes), self._rows.pools
        return values[places], columns[places], np.append(0, np.cumsum(counts))


def stored_rows(journal: Journal, rows: Rows) -> DenseRows | SparseRows:
    return SparseRows(journal, rows) if scipy.sparse.issparse(rows) else DenseRows(journal, rows)


def padded_pattern(
    starts: np.ndarray, cols: np.ndarray, num_rows: int, size: int
) -> tuple[Any, Any, Any]:
    """Pads a CSR pattern to `num_rows` rows and `size` entries, for a `SparseIndex`.

    Returns the index's `indptr`, `rows` and `cols`. The padding lies after `indptr[-1]`.
    """
    rows = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
    return (
        padded(starts.astype(np.int32), num_rows + 1, starts[-1]),
        padded(rows, size, num_rows - 1),
        padded(cols.astype(np.int32), size),
    )


def padded(values: np.ndarray, size: int, fill: int = 0) -> np.ndarray:
    """Returns a copy of `values` that is extended with `fill` to `size` rows."""
    result = np.full((size, *values.shape[1:]), fill, values.dtype)
    result[: len(values)] = values
    return result
