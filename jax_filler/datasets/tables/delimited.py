"""Reads a CSV or TSV file as people and spreadsheets save it. Every cell stays text."""

import csv
import io
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from bs4 import UnicodeDammit
from pandas.io.common import get_handle

from jax_filler.datasets import limits
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.tables.table import Table, to_numpy
from jax_filler.datasets.wording import counted, quoted
from jax_filler.errors import InputError
from jax_filler.support.files import foreign_format, reading

RowTest = Callable[[list[str]], bool]
_DELIMITERS = ",;\t|"
HEADER_WITHIN_LINES = 50
# A mark that runs into a word, as in the id `#topic`, begins no comment.
_COMMENT = re.compile(r"[#%]([#%\s]|$)")
# Ctrl-Z ends a DOS file, and ``` a pasted one.
_BLANKS = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\x1a`"
# This matches a Latin letter or a dash in UTF-8, or two letters of another script.
_UTF8_LETTER = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2\x80|([\xce-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)
_BYTES_AT_ONCE = 2**26
_ROWS_AT_ONCE = 256  # More would keep the garbage collector busy.


def read_utf8(path: Path, notes: list[str]) -> bytes:
    """Returns the file's text in UTF-8, unpacked if it was compressed."""
    with reading(path):
        limits.check_limit(path, "bytes", path.stat().st_size, limits.MAX_CSV_BYTES)
        with get_handle(path, "rb", compression="infer", is_text=False) as opened:
            blocks = []  # A compressed file shows its size only as it is unpacked.
            while block := opened.handle.read(_BYTES_AT_ONCE):
                blocks.append(block)
                limits.check_limit(path, "bytes", sum(map(len, blocks)), limits.MAX_CSV_BYTES)
            data = b"".join(blocks)
            del blocks
            kind = None if opened.compression["method"] else foreign_format(path)
        if kind:
            raise InputError(
                f"{path} is {kind}. A table with a header and rows is needed: CSV, TSV, Parquet or "
                ".xlsx."
            )
        # It takes the first encoding that fits. Detectors are made for prose, and garble tables.
        found = UnicodeDammit(data, user_encodings=[json.detect_encoding(data), "cp1252"])
    encoding = str(found.original_encoding)
    if encoding == "cp1252" and not _UTF8_LETTER.search(data):
        notes.append(f"{path.name} is not UTF-8: read it as Windows-1252 (Latin-1).")
    elif data and (found.contains_replacement_characters or not encoding.startswith("utf")):
        raise InputError(
            f"{path} is not wholly in one of UTF-8, UTF-16, UTF-32 and Windows-1252. Check its "
            "accented letters, and save it as UTF-8."
        )
    return str(found.unicode_markup).encode()


def from_text(
    path: Path, data: bytes, is_header: RowTest, is_data: RowTest, most_rows: int, notes: list[str]
) -> Table:
    """Parses the text of the file `path`, which may have at most `most_rows` rows.

    The table starts at the first row that `is_header`. If there is none, the first full row is
    taken for the header, unless that row `is_data`.
    """
    with reading(path):
        file = io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")
        lines = list(islice(file, HEADER_WITHIN_LINES))
        start, delimiter = _first_row(path, lines, is_header)
        first = [plain_text(cell) for cell in next(_records(lines[start:], delimiter))]
        has_header = is_header(first) or not is_data(first)
        if any(line.strip(f" \r\n{_DELIMITERS}") for line in lines[:start]):
            below = "header" if has_header else "data"
            notes.append(f"Skipped {counted(start, 'row')} above the {below} of {path.name}.")
        columns, widths = _parse(path, chain(lines[start:], file), delimiter, start, most_rows)

    kept = ~_blank_rows(columns)
    if has_header:
        kept[0] = False
    else:
        notes.append(f"{path.name} has no header: took its row {start + 1} for data.")
        first = [str(column + 1) for column in range(len(first))]
        is_comment = to_numpy(pc.match_substring_regex(columns[0], f"^{_COMMENT.pattern}"))
        if (is_comment := is_comment & (widths != len(first))).any():
            notes.append(f"Skipped {counted(is_comment.sum(), 'comment')} in {path.name}.")
        kept &= ~is_comment
    width = max(column for column, name in enumerate(first) if name) + 1
    header = first + [""] * (len(columns) - len(first))
    columns = [cells.filter(kept) for cells in columns]
    rows = np.flatnonzero(kept) + start + 1
    table = Table(path, header, columns.__getitem__, rows, notes, delimiter, has_header)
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


def _records(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _first_row(path: Path, lines: list[str], is_header: RowTest) -> tuple[int, str]:
    """Returns the number of lines above the table, and its delimiter."""
    if max(map(len, lines), default=0) > limits.MAX_LINE:
        raise InputError(f"{path} has a line of over {limits.MAX_LINE:,} characters.")
    body = [n for n, line in enumerate(lines) if line.strip() and not _COMMENT.match(line)]
    for start, line in enumerate(lines):
        for delimiter in sorted(filter(line.count, _DELIMITERS), key=line.count, reverse=True):
            cells = next(_records(lines[start:], delimiter))
            limits.check_limit(path, "columns", len(cells), limits.MAX_FEATURES)
            # A comment may name the columns with other marks between them than the rows have.
            fits = start in body or not body or any(delimiter in lines[n] for n in body)
            if fits and is_header([plain_text(cell) for cell in cells]):
                return start, delimiter
    if not body:
        raise InputError(f"{path} needs a header and rows, but has none.")
    # A tab wins a tie, because the other marks also occur within cells.
    delimiter = max(_DELIMITERS, key=lambda m: (sum(m in lines[n] for n in body), m == "\t"))
    delimiter = delimiter if any(delimiter in lines[n] for n in body) else " "
    widths = {n: len(next(_records([lines[n]], delimiter))) for n in body}
    body = [n for n in body if lines[n].strip(f" \r\n{delimiter}")] or body
    usual = mode(widths[n] for n in body)
    return next(n for n in body if widths[n] >= usual), delimiter


def _parse(
    path: Path, lines: Iterable[str], delimiter: str, above: int, most_rows: int
) -> tuple[list[pa.Array], np.ndarray]:
    """Returns the columns, and each row's number of cells. `above` lines precede the first.

    It uses Python's `csv`, because `pyarrow.csv` takes neither rows of unequal length nor a space
    before a quote, and lets an unclosed quote swallow the rows after it.
    """
    records, widths, batches = _records(lines, delimiter, strict=True), array("i"), []
    widest, empty = 0, pa.array([""] * _ROWS_AT_ONCE, pa.large_string())
    while True:
        rows: list[list[str]] = []
        try:
            rows.extend(islice(records, _ROWS_AT_ONCE))
        except csv.Error as error:
            raise InputError(
                f"{path}, row {above + len(widths) + len(rows) + 1}: a quote is not closed where "
                f"its cell ends, or the cell is too long ({error})."
            ) from None
        if not rows:
            break
        widths.extend(map(len, rows))
        widest = max(widest, *widths[-len(rows) :])
        limits.check_limit(path, "rows", len(widths) - 1, most_rows)
        limits.check_limit(path, "cells", len(widths) * widest, limits.MAX_FEATURE_VALUES)
        columns = [pa.array(cells, pa.large_string()) for cells in zip_longest(*rows, fillvalue="")]
        batches.append((columns, empty[: len(rows)]))
    joined = [
        pa.concat_arrays([columns[c] if c < len(columns) else gap for columns, gap in batches])
        for c in range(widest)
    ]
    return joined, np.asarray(widths)


def _blank_rows(columns: list[pa.Array]) -> np.ndarray:
    blank = np.ones(len(columns[0]), bool)
    for cells in columns:
        if blank.any():
            blank &= to_numpy(pc.equal(pc.utf8_trim(cells, _BLANKS), ""))
    return blank
