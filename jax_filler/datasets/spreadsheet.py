"""Writes text so that it stays text in a spreadsheet, and reads such text back."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax_filler.errors import InputError
from jax_filler.support.files import writing

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?"
)
# Leading apostrophes count as part of the text, so that adding one can always be undone.
_NEEDS_APOSTROPHE = re.compile(
    rf"""
    (?! (0|[1-9][0-9]{{0,10}}) \Z )     # A plain integer is shown and saved as it is.
    '* (
        [-+=@\s\#\uff0b\uff0d\uff1d\uff20]  # Formulas, and errors such as #N/A.
      | [$€£¥(.,]* \ ? \d                   # Numbers, dates and times.
      | (true|false) \Z
      | ({_MONTH}) [-/.\ ]* \d
    )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# These begin with a digit, but have too many letters for any number, date or time. A UUID is one.
_STAYS_TEXT = re.compile(
    r"(?=\d[0-9a-z_-]*\Z) ( ([^a-z]+[a-z]+){3} | (?=.{20}) (.*[a-df-z] | (.*-){4}) )",
    re.VERBOSE | re.IGNORECASE,
)
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')
_INVISIBLE = "\ufeff\u200b"


def write_text_csv(
    path: str | os.PathLike[str], columns: Mapping[str, Sequence[object] | np.ndarray]
) -> None:
    """Writes a CSV file atomically, such that a spreadsheet neither runs nor rewrites its text.

    A string that would be taken for a formula, number or date (`=A1`, `007`, `MARCH1`) gets a
    leading apostrophe, which `load` removes again. Numbers are written as numbers, and None as an
    empty cell. The file is UTF-8, marked by a BOM for Excel's sake unless it is all ASCII.

    Example:
        >>> jf.datasets.write_text_csv("scores.csv", {"id": ["007"], "score": [0.5]})
        >>> np.loadtxt("scores.csv", str).tolist()
        ['id,score', "'007,0.5"]
    """
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"The columns for {path} differ in length: {lengths}.")
    cells = [[_cell(name), *map(_cell, values)] for name, values in columns.items()]
    with writing(Path(path)) as scratch:
        write_rows(scratch, zip(*cells, strict=True), ",")


def write_rows(path: Path, rows: Iterable[Iterable[str]], delimiter: str) -> None:
    """Writes cells that `csv_cell` has prepared, in UTF-8 with a BOM unless all are ASCII."""
    text = "".join(delimiter.join(row) + "\n" for row in rows)
    path.write_text(text, "utf-8" if text.isascii() else "utf-8-sig", newline="")


def csv_cell(text: str, delimiter: str) -> str:
    """Quotes a cell if it has the delimiter, or any mark at which a spreadsheet may split it."""
    needs_quotes = delimiter in text or _NEEDS_QUOTES.search(text)
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def as_spreadsheet_text(text: str) -> str:
    """Returns the text with an apostrophe before it, if a spreadsheet would run or rewrite it."""
    return "'" + text if _NEEDS_APOSTROPHE.match(text) and not _STAYS_TEXT.match(text) else text


def plain_text(cell: str) -> str:
    """Returns a cell without surrounding space, and without the marks that kept it text."""
    text = cell.rstrip("\0").strip()  # Fixed-width exports pad with NULs.
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.strip(_INVISIBLE).strip())
    if text.startswith("'") and _NEEDS_APOSTROPHE.match(text):
        return text[1:]
    if text.startswith('="') and text.endswith('"') and text.count('"') == 2:
        return text[2:-1]
    return text


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return "" if value is None else str(value)
    return csv_cell(as_spreadsheet_text(value), ",")
