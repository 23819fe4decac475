"""A CSV file as people and spreadsheets save it. Every cell stays text."""

import codecs
import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.io.common import get_handle

from jax_filler.datasets import limits
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.tables.table import Table, to_numpy
from jax_filler.datasets.wording import counted, quoted
from jax_filler.errors import InputError
from jax_filler.files import impostor, reading

RowTest = Callable[[list[str]], bool]
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_LINES = 50
_COMMENTS = ("#", "%")
# Ctrl-Z ends a DOS file, and ``` a pasted one.
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\x1a`"
_WESTERN = "jax_filler.windows-1252"


def _as_western(error: UnicodeError) -> tuple[str, int]:
    """Byte by byte, so that one line pasted into a UTF-8 file does not garble the others."""
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_WESTERN, _as_western)


def from_text(path: Path, is_header: RowTest, is_data: RowTest, notes: list[str]) -> Table:
    """If no row `is_header`, the first full one is taken for it, unless that `is_data`."""
    with reading(path):
        limits.check_limit(path, "bytes", path.stat().st_size, limits.MAX_CSV_BYTES)
        data = _utf8(path, notes)
        file = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
        lines = list(islice(file, _HEADER_WITHIN_LINES))
        start, delimiter = _first_row(path, lines, is_header)
        first = [plain_text(cell) for cell in next(_records(lines[start:], delimiter))]
        has_header = is_header(first) or not is_data(first)
        if any(line.strip(f" \r\n{_DELIMITERS}") for line in lines[:start]):
            below = "header" if has_header else "data"
            notes.append(f"Skipped {counted(start, 'row')} above the {below} of {path.name}.")
        data = data[len("".join(lines[:start]).encode()) :]
        del file
        columns, widths = _parse(path, data, delimiter, start)

    kept = ~_blank_rows(columns)
    if has_header:
        kept[0] = False
    else:
        notes.append(f"{path.name} has no header: took its row {start + 1} for data.")
        first = [str(column + 1) for column in range(len(first))]
        kept &= ~to_numpy(pc.starts_with(columns[0], "#"))
    width = max(column for column, name in enumerate(first) if name) + 1
    header = first + [""] * (len(columns) - len(first))
    columns = [cells.filter(kept) for cells in columns]
    rows = np.flatnonzero(kept) + start + 1
    table = Table(path, header, columns.__getitem__, rows, notes, delimiter)
    for column in range(width, len(columns)):
        if len(filled := np.flatnonzero(~_blank_rows([columns[column]]))):
            problem = (
                f"{quoted(columns[column][filled[0]].as_py())} lies beyond the header's {width} "
                f"columns. Name the column, or put quotes around cells that contain {delimiter!r}."
            )
            raise table.error(filled[0], column, problem)
    if len(short := rows[widths[kept] < width]):
        notes.append(
            f"Took the missing last cells of {counted(len(short), 'row')} of {path.name} as "
            f"empty, first in row {short[0]}."
        )
    table.header = header[:width]
    return table


def _utf8(path: Path, notes: list[str]) -> bytes:
    with get_handle(path, "rb", compression="infer", is_text=False) as opened:
        data = opened.handle.read()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive, not text. Save it as CSV.")
    encoding = json.detect_encoding(data)
    recoded = data.decode(encoding, _WESTERN).encode()
    if encoding == "utf-8" and recoded != data:
        notes.append(f"{path.name} is not UTF-8: read it as Windows-1252 (Latin-1).")
    return recoded


def _records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _first_row(path: Path, lines: list[str], is_header: RowTest) -> tuple[int, str]:
    """The number of lines above the table, and its delimiter."""
    if max(map(len, lines), default=0) > limits.MAX_LINE:
        raise InputError(f"{path} has a line of over {limits.MAX_LINE:,} characters.")
    body = [n for n, line in enumerate(lines) if line.strip() and not line.startswith(_COMMENTS)]
    for start, line in enumerate(lines):
        for delimiter in sorted(filter(line.count, _DELIMITERS), key=line.count, reverse=True):
            cells = next(_records(lines[start:], delimiter))
            limits.check_limit(path, "columns", len(cells), limits.MAX_FEATURES)
            # A comment may name the columns with other marks between them than the rows have.
            fits = start in body or not body or any(delimiter in lines[n] for n in body)
            if fits and is_header([plain_text(cell) for cell in cells]):
                return start, delimiter
    if (found := impostor(path)) or not body:
        raise InputError(f"{path} needs a header and rows, but is {found or 'without any'}.")
    delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in lines[n] for n in body))
    delimiter = delimiter if any(delimiter in lines[n] for n in body) else " "
    widths = {n: len(next(_records([lines[n]], delimiter))) for n in body}
    body = [n for n in body if lines[n].strip(f" \r\n{delimiter}")] or body
    usual = mode(widths[n] for n in body)
    return next(n for n in body if widths[n] >= usual), delimiter


def _parse(
    path: Path, data: bytes, delimiter: str, above: int
) -> tuple[list[pa.Array], np.ndarray]:
    """The columns, and each row's number of cells, which pandas needs and does not tell."""
    widths: list[int] = []
    try:
        # Strict, since an unclosed quote would otherwise swallow the rows after it.
        file = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
        widths.extend(map(len, _records(file, delimiter, strict=True)))
    except csv.Error as error:
        raise InputError(
            f"{path}, row {above + len(widths) + 1}: a quote is not closed where its cell ends, "
            f"or the cell is too long ({error})."
        ) from None
    limits.check_limit(path, "cells", len(widths) * max(widths), limits.MAX_FEATURE_VALUES)
    frame = pd.read_csv(
        io.BytesIO(data),
        sep=delimiter,
        names=range(max(widths)),
        dtype="string[pyarrow]",
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    )
    return [pa.array(cells) for _, cells in frame.items()], np.array(widths)


def _blank_rows(columns: list[pa.Array]) -> np.ndarray:
    blank = np.ones(len(columns[0]), bool)
    for cells in columns:
        if blank.any():
            blank &= to_numpy(pc.equal(pc.utf8_trim(cells, _BLANKS).fill_null(""), ""))
    return blank
