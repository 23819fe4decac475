"""NumPy's files, read without pickle and without trusting their headers."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from jax_filler.datasets import limits
from jax_filler.errors import InputError
from jax_filler.files import reading

_BEST_DEFLATE_RATIO = 1032


class Archive:
    """An open `.npz`, whose headers have all been checked. It remembers which keys were read."""

    def __init__(self, path: Path, members: zipfile.ZipFile) -> None:
        self.path = path
        self._members = members
        self._headers = {
            member.filename.removesuffix(".npy"): self._checked_header(member)
            for member in members.infolist()
            if member.filename.endswith(".npy")
        }
        self.unread = list(self._headers)

    def __contains__(self, key: str) -> bool:
        return key in self._headers

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __getitem__(self, key: str) -> np.ndarray:
        if self.is_pickled(key):
            raise InputError(
                f"{self.where(key)} holds pickled Python objects, which are never loaded. "
                "Save it as a plain array of numbers or strings."
            )
        if key in self.unread:
            self.unread.remove(key)
        with self._members.open(f"{key}.npy") as file:
            return npy.read_array(file, allow_pickle=False)

    def first_of(self, *keys: str) -> str | None:
        return next((key for key in keys if key in self), None)

    def shape(self, key: str) -> tuple[int, ...]:
        return self._header(key)[0]

    def is_pickled(self, key: str) -> bool:
        return self._header(key)[1].hasobject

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

    def _header(self, key: str) -> tuple[tuple[int, ...], np.dtype]:
        if key not in self:
            raise InputError(f"{self.path} has no array {key!r}. It has: {', '.join(self)}.")
        return self._headers[key]

    def _checked_header(self, member: zipfile.ZipInfo) -> tuple[tuple[int, ...], np.dtype]:
        size = member.file_size
        packed = min(member.compress_size, self.path.stat().st_size)
        if member.compress_type == zipfile.ZIP_STORED:
            size = min(size, packed)
        elif member.compress_type == zipfile.ZIP_DEFLATED:
            size = min(size, packed * _BEST_DEFLATE_RATIO)
        with self._members.open(member) as file:
            return _read_header(file, size, self.where(member.filename.removesuffix(".npy")))


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    with reading(path), zipfile.ZipFile(path) as members:
        yield Archive(path, members)


def read_npy(path: Path) -> np.ndarray:
    with reading(path), path.open("rb") as file:
        _read_header(file, path.stat().st_size, path)
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)


def csr_coordinates(archive: Archive, prefix: str = "") -> tuple[np.ndarray, np.ndarray]:
    """The row and the column of each entry of a CSR matrix that is saved as separate arrays."""
    num_rows, num_columns = csr_shape(archive, prefix)
    limits.check_edge_count(archive.where(f"{prefix}indices"), prod(archive.shape(f"{prefix}data")))
    starts = archive.integers(f"{prefix}indptr").astype(np.int64)
    columns = archive.integers(f"{prefix}indices")
    if not (
        starts.shape == (num_rows + 1,)
        and starts[0] == 0
        and np.all(np.diff(starts) >= 0)
        and columns.shape == archive.shape(f"{prefix}data") == (starts[-1],)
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


def _read_header(
    file: IO[bytes], file_size: int, where: object
) -> tuple[tuple[int, ...], np.dtype]:
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read(file)
    claimed = prod(shape) * max(dtype.itemsize, 1)
    if not dtype.hasobject:
        if min(shape, default=0) < 0 or claimed > file_size - file.tell():
            raise InputError(
                f"{where} claims shape {shape} of {dtype}, which its {file_size:,} bytes cannot "
                "hold. The file is damaged or cut short: replace it with a fresh copy."
            )
        limits.check_limit(where, "bytes", claimed, limits.MAX_ARRAY_BYTES)
    return shape, dtype
