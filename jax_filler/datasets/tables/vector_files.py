"""Reads and writes the formats that hold only ids and vectors: word2vec's text, and `.npy`.

Each is opened as a table without a header, with the ids in its first column and the vectors in its
second.
"""

import io
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.tables.delimited import read_utf8
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError
from jax_filler.support.files import reading

WORD2VEC = (".emb", ".vec", ".w2v")
_SIZES = re.compile(r"(\d+) (\d+)\s*")
_END_OF_SENTENCE = "</s>"  # The word2vec program writes this token first in every file.


def from_word2vec(path: Path, text: bytes, notes: list[str]) -> Table | None:
    """Opens word2vec's text format, or returns None if `text` is not in it.

    The first line has the number of rows and their width. Each further line has a name and that
    many numbers. The width is what tells them apart, so a name may hold any character.
    """
    lines = io.TextIOWrapper(io.BytesIO(text), "utf-8")
    if not (sizes := _SIZES.fullmatch(lines.readline())):
        return None
    count, width = map(int, sizes.groups())
    first = lines.readline()
    if len(first.split()) <= max(width, 2):  # It is a table of two columns.
        return None
    limits.check_feature_shape(path, count, width)
    names, rows, vectors = [], [], []
    for row, line in enumerate([first, *lines], 2):
        if not line.strip():
            continue
        name, *numbers = line.rsplit(None, width)
        try:
            vectors.append(np.array(numbers, np.float64).reshape(width))
        except ValueError:
            raise InputError(
                f"{path}, row {row}: each row must have a name and {width} numbers."
            ) from None
        names.append(name)
        rows.append(row)
    if len(names) != count:
        raise InputError(
            f"The first line of {path} promises {counted(count, 'row')}, but {len(names):,} follow."
        )
    start = int(names[0] == _END_OF_SENTENCE)
    notes += [f"Left out word2vec's own token {_END_OF_SENTENCE} of {path.name}."] * start
    return _as_table(path, names[start:], np.array(vectors)[start:], rows[start:], notes)


def word2vec_text(names: Sequence[str], vectors: np.ndarray) -> str:
    """Returns the content of a file in word2vec's text format."""
    if broken := [name for name in names if re.search(r"[\r\n]", name)]:
        raise InputError(f"word2vec's format cannot hold the id {broken[0]!r}. Write a .csv file.")
    rows = zip(names, vectors.astype(str).tolist(), strict=True)
    lines = [" ".join(map(str, vectors.shape)), *(" ".join([name, *row]) for name, row in rows)]
    return "".join(f"{line}\n" for line in lines)


def from_npy(path: Path, ids: Path | None, flag: str, has_ids: bool, notes: list[str]) -> Table:
    """Opens a NumPy array `[rows, width]` with the file `ids` that names its rows.

    `ids` is another `.npy` file, or text with one id in each line. Without it, row `i` belongs to
    node `i`, which is refused if the graph's nodes have ids, as `has_ids` says. `flag` is the
    option that gives `ids`, for messages.
    """
    if ids is None and has_ids:
        raise InputError(
            f"{path} does not say which node each row belongs to. Give a file with their ids, one "
            f"in each line: {flag} FILE."
        )
    vectors = _mapped(path)
    if vectors.ndim not in (1, 2) or vectors.dtype.kind not in "biuf" or not vectors.size:
        raise InputError(
            f"{path} must hold numbers of shape [nodes, outputs], but holds {vectors.dtype} of "
            f"shape {vectors.shape}."
        )
    vectors = vectors.reshape(len(vectors), -1)
    limits.check_feature_shape(path, *vectors.shape)
    if ids is None:
        names = list(map(str, range(len(vectors))))
    elif ids.suffix.lower() == ".npy":
        names = _mapped(ids).ravel().astype(str).tolist()
    else:
        names = re.split(r"\r\n|[\r\n]", read_utf8(ids, notes).decode().rstrip())
    if len(names) != len(vectors):
        raise InputError(
            f"{path} has {counted(len(vectors), 'row')}, but {ids} names {len(names):,}. "
            "List one id for each row, without a header."
        )
    return _as_table(path, names, vectors, range(1, len(names) + 1), notes)


def _mapped(path: Path) -> np.ndarray:
    """Opens an array without reading its values, and without running any pickled code."""
    with reading(path):
        return np.load(path, mmap_mode="r", allow_pickle=False)


def _as_table(
    path: Path, names: list[str], vectors: np.ndarray, rows: Sequence[int], notes: list[str]
) -> Table:
    flat = np.ascontiguousarray(vectors, np.result_type(vectors.dtype.type, np.float32)).ravel()
    lists = pa.FixedSizeListArray.from_arrays(flat, vectors.shape[1])
    columns = [pa.array(names, pa.large_string()), lists]
    return Table(path, ["id", "vector"], columns.__getitem__, rows, notes, has_header=False)
