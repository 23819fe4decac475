"""Opens NumPy's `.npz` archives, without ever loading a pickled array."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from jax_filler.datasets import limits
from jax_filler.errors import InputError
from jax_filler.support.files import reading


class Archive:
    """An open `.npz` file. `unread` lists the arrays that nobody has asked for yet."""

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
        """Returns an array, or None if it holds pickled Python objects."""
        try:
            values = self._arrays[key]
        except ValueError as error:
            if "allow_pickle" in str(error):
                return None
            raise
        self.mark_read(key)
        return values

    def mark_read(self, *keys: str | None) -> None:
        self.unread = [key for key in self.unread if key not in keys]

    def first_of(self, *keys: str) -> str | None:
        """Returns the first of these names that the file has, or None."""
        return next((key for key in keys if key in self), None)

    def where(self, key: str) -> str:
        """Returns the words that name an array in a message."""
        return f"{self.path}, array {key!r}"

    def integers(self, key: str) -> np.ndarray:
        """Returns an array of whole numbers as integers, even if it was saved as floats."""
        values = self[key]
        if values.dtype.kind in "iu":
            return values
        if values.dtype.kind == "f" and np.all((values == np.rint(values)) & (abs(values) < 2**53)):
            return values.astype(np.int64)
        raise InputError(f"{self.where(key)} must hold whole numbers, but holds {values.dtype}.")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    """Opens an `.npz` file, after checking that none of its arrays is past the size limit."""
    with reading(path):
        with zipfile.ZipFile(path) as members:
            largest = max((member.file_size for member in members.infolist()), default=0)
        limits.check_limit(path, "bytes in one array", largest, limits.MAX_ARRAY_BYTES)
        with np.load(path, allow_pickle=False) as arrays:
            yield Archive(path, arrays)


def sparse_matrix(archive: Archive, prefix: str) -> csr_array:
    """Reads a CSR matrix from the arrays `data`, `indices`, `indptr` and `shape` under `prefix`."""
    shape = tuple(archive.integers(f"{prefix}shape").ravel().tolist())
    indices, starts = (archive.integers(f"{prefix}{part}") for part in ("indices", "indptr"))
    with np.errstate(over="ignore"):
        values = archive[f"{prefix}data"].astype(np.float32)
    try:
        matrix = csr_array((values, indices, starts), shape)
        matrix.check_format(full_check=True)
    except ValueError as error:
        raise InputError(
            f"{archive.path}: {prefix}indptr, {prefix}indices and {prefix}data do not make a CSR "
            f"matrix of the claimed shape {shape} ({error}). Save it again."
        ) from None
    return matrix


def mask_of(nodes: Sequence[int] | np.ndarray, num_nodes: int) -> np.ndarray:
    """Turns a list of nodes into a mask over all nodes."""
    nodes = np.asarray(nodes, np.int64)
    if np.any((nodes < 0) | (nodes >= num_nodes)):
        raise ValueError(f"the split names a node outside 0 to {num_nodes - 1}")
    mask = np.zeros(num_nodes, bool)
    mask[nodes] = True
    return mask
