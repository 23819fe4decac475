"""NumPy's files, read without pickle."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from jax_filler.datasets import limits
from jax_filler.errors import InputError
from jax_filler.files import reading


class Archive:
    """An open `.npz`. It remembers which keys were not read."""

    def __init__(self, path: Path, arrays: Mapping[str, np.ndarray]) -> None:
        self.path, self._arrays, self.unread = path, arrays, list(arrays)

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __getitem__(self, key: str) -> np.ndarray:
        if key not in self:
            raise InputError(f"{self.path} has no array {key!r}. It has: {', '.join(self)}.")
        if (values := self.unless_pickled(key)) is None:
            raise InputError(
                f"{self.where(key)} holds pickled Python objects, which are never loaded. "
                "Save it as a plain array of numbers or strings."
            )
        return values

    def unless_pickled(self, key: str) -> np.ndarray | None:
        try:
            values = self._arrays[key]
        except ValueError as error:
            if "allow_pickle" in str(error):
                return None
            raise
        self.unread = [name for name in self.unread if name != key]
        return values

    def first_of(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self), None)

    def where(self, key: str) -> str:
        return f"{self.path}, array {key!r}"

    def integers(self, key: str) -> np.ndarray:
        """An array of whole numbers, even if it was saved as floats."""
        values = self[key]
        if values.dtype.kind in "iu":
            return values
        if values.dtype.kind == "f" and np.all((values == np.rint(values)) & (abs(values) < 2**53)):
            return values.astype(np.int64)
        raise InputError(f"{self.where(key)} must hold whole numbers, but holds {values.dtype}.")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with reading(path):
        with zipfile.ZipFile(path) as members:
            largest = max((member.file_size for member in members.infolist()), default=0)
        limits.check_limit(path, "bytes in one array", largest, limits.MAX_ARRAY_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            yield Archive(path, arrays)


def csr_coordinates(archive: Archive, prefix: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each entry of a CSR matrix that is saved as separate arrays."""
    num_rows, num_columns = csr_shape(archive, prefix)
    starts = archive.integers(f"{prefix}indptr").astype(np.int64)
    columns = archive.integers(f"{prefix}indices")
    if not (
        starts.shape == (num_rows + 1,)
        and starts[0] == 0
        and np.all(np.diff(starts) >= 0)
        and columns.shape == archive[f"{prefix}data"].shape == (starts[-1],)
        and np.all((columns >= 0) & (columns < num_columns))
    ):
        raise InputError(
            f"{archive.path}: {prefix}indptr, {prefix}indices and {prefix}data do not make a CSR "
            f"matrix of the claimed shape {num_rows:,} x {num_columns:,}. Save it again."
        )
    return np.repeat(np.arange(num_rows, dtype=np.int32), np.diff(starts)), columns


def csr_shape(archive: Archive, prefix: str = "") -> tuple[int, int]:
    shape, where = archive.integers(f"{prefix}shape"), archive.where(f"{prefix}shape")
    if shape.shape != (2,) or shape.min() < 0:
        raise InputError(f"{where} must hold two sizes, but holds {shape}.")
    limits.check_limit(where, "rows", int(shape[0]), limits.MAX_NODES)
    return int(shape[0]), int(shape[1])


def mask_of(nodes: Sequence[int] | np.ndarray, num_nodes: int) -> np.ndarray:
    nodes = np.asarray(nodes, np.int64)
    if np.any((nodes < 0) | (nodes >= num_nodes)):
        raise ValueError(f"the split names a node outside 0 to {num_nodes - 1}")
    mask = np.zeros(num_nodes, bool)
    mask[nodes] = True
    return mask
