"""Columns of numbers, whose decimal mark may be a point or a comma."""

import re
from typing import NamedTuple

import numpy as np

from jax_filler.datasets.readers.table import Batch, Table
from jax_filler.datasets.wording import quoted
from jax_filler.errors import InputError

_MARK_NAMES = {".": "point", ",": "comma"}
_OTHER_MARK = {".": ",", ",": "."}
_TRUTH_VALUES = {"true": 1.0, "false": 0.0}
GAPS = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\\n"})
_NEEDS = {
    "feature": "Every node needs a number for every feature.",
    "weight": "Every edge needs a number as its weight.",
    "label": "For this task a label is a number, or empty.",
}
_TO_ASCII = str.maketrans("\u2212\uff0b\uff0c\uff0d\uff0e", "-+,-.")  # Minus, and full-width signs.
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}'\u2019\s]\d{{3}})+([{mark}]\d*)?")
    for mark, other in _OTHER_MARK.items()
}


class _Cell(NamedTuple):
    text: str
    row: int
    column: int


class NumberColumns:
    """Collects some columns of a table as float32.

    A file has one decimal mark, which the first cell that can be read in only one way settles.
    Cells such as `1,234` wait for that. `role` is `"feature"`, `"weight"`, or `"label"`, which may
    have gaps.
    """

    def __init__(
        self, table: Table, columns: list[int], notes: list[str], role: str = "feature"
    ) -> None:
        self._role = role
        self._table, self.columns, self._notes = table, columns, notes
        self._column_set = set(columns)
        self._blocks: list[np.ndarray] = []
        self._waiting: list[tuple[_Cell, np.ndarray, int]] = []
        self._mark: str | None = None
        self._settled_by: _Cell | None = None
        self._has_noted_groups = False

    def add(self, batch: Batch) -> None:
        texts = batch.columns(self._column_set)
        values = self._all_at_once(texts)
        if values is None:
            values = np.empty(len(texts), np.float32)
            for index, text in enumerate(texts):
                row, column = divmod(index, len(self.columns))
                cell = _Cell(text.strip(), batch.rows[row], self.columns[column])
                if self._mark is None and _EITHER_WAY.fullmatch(_ascii_signs(cell.text)):
                    self._waiting.append((cell, values, index))
                else:
                    values[index] = self._parse(cell)
        self._blocks.append(values)

    def finish(self, order: np.ndarray) -> np.ndarray:
        """`[rows, columns]`, where row `i` is the `order[i]`th that was added."""
        if self._waiting and self._mark is None:
            self._settle_by_delimiter()
        for cell, values, index in self._waiting:
            values[index] = self._parse(cell)
        matrix = np.empty((len(order), len(self.columns)), np.float32)
        places, start = np.argsort(order), 0
        for block in self._blocks:
            block = block.reshape(-1, len(self.columns))
            matrix[places[start : start + len(block)]] = block
            start += len(block)
        return matrix

    def _all_at_once(self, texts: list[str]) -> np.ndarray | None:
        """The quick way, for a batch of plain finite numbers."""
        joined = "".join(texts)
        if "_" in joined or (self._mark != "." and "." in joined):
            return None
        if self._mark == ",":
            texts = [text.replace(",", ".") for text in texts]
        try:
            with np.errstate(over="ignore"):
                values = np.fromiter(map(float, texts), np.float32, len(texts))
        except ValueError:
            return None
        return values if np.isfinite(values).all() else None

    def _parse(self, cell: _Cell) -> float:
        if self._role == "label" and cell.text.lower() in GAPS:
            return np.nan
        if cell.text.lower() in _TRUTH_VALUES:
            return _TRUTH_VALUES[cell.text.lower()]
        text = _ascii_signs(cell.text)
        if self._mark is None:
            marks = [mark for mark in ".," if _number(text, mark) is not None]
            if len(marks) == 1:
                self._mark, self._settled_by = marks[0], cell
        mark = self._mark or "."
        value = _number(text, mark)
        if value is None or not abs(value) <= float(np.finfo(np.float32).max):
            raise self._unreadable(cell, value, _number(text, _OTHER_MARK[mark]) is not None)
        if _OTHER_MARK[mark] in text and not self._has_noted_groups:
            self._has_noted_groups = True
            self._notes.append(
                f"Read thousands separators in {self._table.path.name}: {quoted(cell.text)} in row "
                f"{cell.row} is {value:.10g}."
            )
        return value

    def _settle_by_delimiter(self) -> None:
        """Semicolons separate cells where the comma is the decimal mark."""
        first = self._waiting[0][0]
        with_comma = [cell for cell, _, _ in self._waiting if "," in cell.text]
        if with_comma and (self._table.delimiter != ";" or len(with_comma) < len(self._waiting)):
            cell = with_comma[0]
            raise self._table.error(
                cell.row,
                cell.column,
                f"{quoted(cell.text)} may be {cell.text.replace(',', '.')} or "
                f"{cell.text.replace(',', '')}, and no other cell settles it. Save the numbers "
                "with a decimal point and without thousands separators.",
            )
        self._mark = "," if with_comma else "."
        if self._table.delimiter == ";":
            self._notes.append(
                f"Took the {_MARK_NAMES[self._mark]} of {quoted(first.text)} in row {first.row} of "
                f"{self._table.path.name} for a decimal mark, not a thousands separator."
            )

    def _unreadable(self, cell: _Cell, value: float | None, fits_other_mark: bool) -> InputError:
        if not cell.text:
            problem = f"the cell is empty. {_NEEDS[self._role]}"
        elif value is not None:
            problem = f"{quoted(cell.text)} is not a finite number within float32's range."
        elif fits_other_mark and self._settled_by and self._mark:
            problem = (
                f"{quoted(cell.text)} does not go with the decimal {_MARK_NAMES[self._mark]} of "
                f"{quoted(self._settled_by.text)} in row {self._settled_by.row}. Use one "
                "decimal mark throughout."
            )
        elif self._role != "feature":
            problem = f"{quoted(cell.text)} is not a number. {_NEEDS[self._role]}"
        else:
            problem = (
                f"{quoted(cell.text)} is not a number. Every column but id, label and split is a "
                "feature: write numbers in it, or remove it."
            )
        return self._table.error(cell.row, cell.column, problem)


def any_number(text: str) -> float | None:
    """With either decimal mark. It tells what kind of thing a column holds, not its values."""
    values = (_number(_ascii_signs(text), mark) for mark in ".,")
    return next((value for value in values if value is not None), None)


def _ascii_signs(text: str) -> str:
    return text if text.isascii() else text.translate(_TO_ASCII)


def _number(text: str, mark: str) -> float | None:
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^-\d{mark}]", "", text)
    if _OTHER_MARK[mark] in text or "_" in text:
        return None
    try:
        return float(text.replace(mark, "."))
    except ValueError:
        return None
