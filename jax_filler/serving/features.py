"""The nodes' features, dense or sparse as the first graph had them."""

from typing import Any

import numpy as np
import scipy.sparse

from jax_filler.datasets.matrices import as_dense
from jax_filler.ops import SparseIndex, SparseMatrix
from jax_filler.serving.arrays import Growing, Journal, Ragged

Rows = Any  # features on the host: NumPy's array, or SciPy's `csr_array`
_ALIGNMENT = 64


class DenseRows:
    def __init__(self, journal: Journal, rows: np.ndarray) -> None:
        self.width, self._rows = rows.shape[1], Growing(journal, rows)
        self._room = np.empty((0, self.width), np.float32)

    @property
    def size(self) -> int:
        """The number of entries that are stored."""
        return self._rows.values.size

    def like(self, rows: Rows) -> Rows:
        """In the form that the other methods take and give."""
        return as_dense(rows)

    def take(self, nodes: np.ndarray) -> Rows:
        return self._rows.values[nodes]

    def append(self, rows: Rows) -> None:
        self._rows.append(rows)

    def write(self, nodes: np.ndarray, rows: Rows) -> None:
        self._rows.write(nodes, rows)

    def entries_of(self, nodes: np.ndarray) -> int:
        """How many entries `padded` needs for them."""
        return 0

    def padded(self, nodes: np.ndarray, count: int, entries: int) -> Any:
        """`count` rows, valid until the next call. Those after the `nodes` hold anything finite."""
        if len(self._room) < count:  # Reused, and aligned so that a CPU needs no copy.
            flat = np.zeros(count * self.width + _ALIGNMENT // 4, np.float32)
            start = -flat.ctypes.data % _ALIGNMENT // 4
            self._room = flat[start:][: count * self.width].reshape(count, self.width)
        self._rows.values.take(nodes, axis=0, out=self._room[: len(nodes)], mode="clip")
        return self._room[:count]


class SparseRows:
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

    def write(self, nodes: np.ndarray, rows: Rows) -> None:
        self._rows.replace(nodes, np.diff(rows.indptr), rows.data, rows.indices)

    def entries_of(self, nodes: np.ndarray) -> int:
        return self._rows.count(nodes)

    def padded(self, nodes: np.ndarray, count: int, entries: int) -> Any:
        values, columns, starts = self._entries(nodes)
        index = SparseIndex(*padded_pattern(starts, columns, count, entries), (count, self.width))
        return SparseMatrix(index, padded(values, entries))  # type: ignore[arg-type]

    def _entries(self, nodes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        (places, counts), (values, columns) = self._rows.of(nodes), self._rows.pools
        return values[places], columns[places], np.append(0, np.cumsum(counts))


def stored_rows(journal: Journal, rows: Rows) -> DenseRows | SparseRows:
    return SparseRows(journal, rows) if scipy.sparse.issparse(rows) else DenseRows(journal, rows)


def padded_pattern(
    starts: np.ndarray, cols: np.ndarray, num_rows: int, size: int
) -> tuple[Any, Any, Any]:
    """An index's `indptr`, `rows` and `cols`."""
    rows = np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
    return (
        padded(starts.astype(np.int32), num_rows + 1, starts[-1]),
        padded(rows, size, num_rows - 1),
        padded(cols.astype(np.int32), size),
    )


def padded(values: np.ndarray, size: int, fill: Any = 0) -> np.ndarray:
    result = np.full((size, *values.shape[1:]), fill, values.dtype)
    result[: len(values)] = values
    return result
