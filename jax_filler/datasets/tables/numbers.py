"""Reads columns of numbers and flags as float64, with NaN for a missing value.

`infer_notation` finds how a column writes its numbers. `numbers_in` then reads each cell by that
notation alone, so that a cell's value never depends on the other rows.

The *mark* is the decimal mark, `.` or `,`, and the other of the two may then group thousands. A
cell is *two-way* if it is a different number under each mark, as `1.234` is. A *flag* is a word
such as `yes` or `n`, which stands for 1 or 0, and a *unit* is a currency or percent sign.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets.tables.table import Table, as_text, is_text, parsed_once, to_numpy
from jax_filler.datasets.wording import quoted

_FLAGS = pa.array(["false", "true", "f", "t", "no", "yes", "n", "y"])
_UNITS = "$€£¥%"
_OTHER_MARK = {".": ",", ",": "."}
_SPACERS = "'\u2019 \u00a0\u2009\u202f"
_GROUPING = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}
_GROUPED = {mark: rf"[1-9]\d{{0,2}}({between}\d{{3}})+" for mark, between in _GROUPING.items()}
_GROUPED["."] += r"|[1-9]\d?(,\d\d)+,\d{3}"  # as in India
_NUMBER = {
    mark: rf"^[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?"
    rf"|({grouped})([{mark}]\d*)?)$"
    for mark, grouped in _GROUPED.items()
}
TWO_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # such as 1.234, which may be 1234
_LARGEST = float(np.finfo(np.float32).max)
_NAME_THE_MARK = "Say which is the decimal mark: --decimal-mark . or --decimal-mark ,"


class Notation(NamedTuple):
    """How a column writes its numbers.

    `decimal_mark` is None if no cell shows it. `unit` is the sign that every cell has, `""` for
    none, or None if that is not known. `has_flags` says whether words such as `yes` and `n` stand
    for 1 and 0.
    """

    decimal_mark: str | None = None
    unit: str | None = ""
    has_flags: bool = False


class _Spellings(NamedTuple):
    """Every way to read each distinct cell of a column.

    Attributes:
        texts: the distinct cells, in lower case and without a unit.
        codes: each row's index among them.
        filled: whether each one is not missing.
        units: the currency or percent sign of each one, or `""`.
        flags: 1 or 0 for a word such as `yes` or `n`, and otherwise NaN.
        values: for each decimal mark, the values, with NaN where a text is no such number.
    """

    texts: pa.Array
    codes: np.ndarray
    filled: np.ndarray
    units: np.ndarray
    flags: np.ndarray
    values: dict[str, np.ndarray]

    @property
    def is_two_way(self) -> np.ndarray:
        """The mask of the texts that are different numbers under the two decimal marks."""
        point, comma = self.values.values()
        return (point < comma) | (point > comma)

    def needs(self, mark: str) -> np.ndarray:
        """Returns the mask of the texts that are numbers only under this decimal mark."""
        return ~np.isnan(self.values[mark]) & np.isnan(self.values[_OTHER_MARK[mark]])


def read_numbers(table: Table, column: int, advice: str) -> np.ndarray:
    """Infers a column's notation from all its rows, and returns its numbers `[rows]`.

    A cell that is no number is refused, with a message that ends with `advice`.
    """
    return numbers_in(table, column, infer_notation(table, column, advice) or Notation(), advice)


def maybe_numbers(table: Table, column: int) -> np.ndarray | None:
    """Returns a column's numbers `[rows]`, or None if any filled cell is not a number."""
    notation = infer_notation(table, column)
    return None if notation is None else numbers_in(table, column, notation, "")


def infer_notation(
    table: Table, column: int, advice: str | None = None, among: np.ndarray | None = None
) -> Notation | None:
    """Finds how the rows `among` write their numbers. Returns None if they hold something else.

    With `advice`, it is enough that most cells are numbers, and the first other cell is refused
    with that advice. Without it, all must be bare numbers.
    """
    given = table.schema.decimal_mark
    plain = _plain_numbers(table, column)
    if plain is not None and not (plain.is_written and (plain.is_in_doubt or given == ",")):
        return Notation(plain.decimal_mark)
    if not is_text(table.cells(column)):
        return None
    found = _spellings(table, column)
    counts = np.bincount(
        found.codes[slice(None) if among is None else among], None, len(found.texts)
    )
    telling = found.filled & (counts > 0)
    if not np.isnan(found.flags[telling]).any():
        return Notation(has_flags=True)
    units = set(found.units[telling].tolist())
    unit = units.pop() if advice and len(units) == 1 else ""
    misfits = {
        mark: telling & (np.isnan(values) | (found.units != unit))
        for mark, values in found.values.items()
        if given in (None, mark)
    }
    marks = [mark for mark, wrong in misfits.items() if not wrong.any()]
    if not marks:
        wrong = min(misfits.values(), key=np.sum)
        if advice is None or counts[wrong].sum() * 2 >= counts[telling].sum():
            return None
        if (found.needs(".") | found.needs(","))[wrong].all() and not units - {""}:
            advice = "Its decimal mark is not that of the other cells: use one throughout."
        table.refuse(wrong[found.codes], column, f"{{cell}} is not a number. {advice}")
    if len(marks) == 2 and not found.is_two_way[telling].any():
        return Notation(None, unit)
    mark = marks[0] if len(marks) == 1 else _mark_of_other_columns(table, column)
    grouped = to_numpy(pc.match_substring(found.texts, _OTHER_MARK[mark])) & telling
    if grouped.any():
        index = int(grouped[found.codes].argmax())
        table.notes.append(
            f"Read thousands separators in {quoted(table.header[column])}: "
            f"{quoted(table.cells(column)[index].as_py())} in row {table.rows[index]} is "
            f"{found.values[mark][found.codes[index]]:.10g}."
        )
    return Notation(mark, unit)


def numbers_in(table: Table, column: int, notation: Notation, advice: str) -> np.ndarray:
    """Reads each cell by `notation`, and refuses the first that does not fit it.

    A number that can be read in only one way is read so, whichever decimal mark it has.
    """
    mark = table.schema.decimal_mark or notation.decimal_mark
    plain = _plain_numbers(table, column)
    if plain is not None and not (plain.is_written and mark == ","):
        values, units = plain.values, np.array("")
    else:
        found = _spellings(table, column)
        if mark is None:
            has_comma = to_numpy(pc.match_substring(found.texts, ","))
            _refuse_two_way(table, column, has_comma, "nothing says which")
        own, other = (found.values[each] for each in (mark or ".", _OTHER_MARK[mark or "."]))
        values = np.where(np.isnan(own), found.flags if notation.has_flags else np.nan, own)
        values = np.where(np.isnan(values), other, values)
        is_wrong = found.filled & np.isnan(values)
        table.refuse(is_wrong[found.codes], column, f"{{cell}} is not a number. {advice}")
        values, units = values[found.codes], found.units[found.codes]
    if placeholders := _numeric_placeholders(table):
        values = np.where(np.isin(values, placeholders), np.nan, values)
    _check_unit(table, column, values, units, notation.unit)
    table.refuse(np.abs(values) > _LARGEST, column, "{cell} is not a finite number in float32.")
    return values


def are_plain(table: Table, values: np.ndarray) -> bool:
    """Returns whether all typed numbers stand for themselves: none is missing or too large."""
    are_finite = max(-float(values.min()), float(values.max())) <= _LARGEST  # false for a NaN
    return are_finite and not np.isin(values, _numeric_placeholders(table)).any()


def check_marks_agree(columns: Sequence[tuple[Table, int, str | None]]) -> None:
    """Refuses a cell such as `1.500` if another cell shows that the decimal mark has changed.

    Each entry of `columns` is a table, one of its columns, and that column's mark in training.
    """

    def contradicts(table: Table, column: int, mark: str | None) -> bool:
        if table.schema.decimal_mark or (mark != "," and _plain_numbers(table, column)):
            return False
        is_written = is_text(table.cells(column))
        return is_written and bool(_spellings(table, column).needs(_OTHER_MARK[mark or "."]).any())

    if any(contradicts(*each) for each in columns):
        for table, column, _ in columns:
            if is_text(table.cells(column)):
                _refuse_two_way(table, column, True, "other cells are not written as in training")


def is_number(texts: pa.Array) -> np.ndarray:
    """Returns the mask of the texts that are numbers under either decimal mark."""
    return to_numpy(pc.match_substring_regex(_lowered(texts), "|".join(_NUMBER.values())))


def is_empty(table: Table, column: int) -> bool:
    """Returns whether every cell of a column is missing."""
    cells = table.cells(column)
    if not is_text(cells):
        return bool(cells.is_null(nan_is_null=True).false_count == 0)
    return all(table.has_no_value(_lowered(part)).all() for part in (cells[:16], cells))


class _Plain(NamedTuple):
    """A column of numbers that Arrow can convert by itself.

    `is_written` says that the cells were text. `is_in_doubt` says that the first cells with a point
    all look like `1.234`, so that the point may group thousands.
    """

    values: np.ndarray
    is_written: bool = False
    decimal_mark: str | None = None
    is_in_doubt: bool = False


@parsed_once
def _plain_numbers(table: Table, column: int) -> _Plain | None:
    """Converts typed numbers, or text in the usual notation of programs. This is the quick way."""

    def cast(texts: pa.Array) -> np.ndarray:
        return to_numpy(pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64()))

    cells = table.cells(column)
    if not is_text(cells):
        is_typed = pa.types.is_primitive(cells.type) and not pa.types.is_temporal(cells.type)
        if is_typed or pa.types.is_decimal(cells.type):
            return _Plain(to_numpy(cells.cast(pa.float64(), safe=False)))
        return None
    with suppress(pa.ArrowInvalid):
        cast(cells[:16])  # Arrow is slow to fail on a long column.
        values, dotted = cast(cells), cells.filter(pc.match_substring(cells, "."))[:16].to_pylist()
        is_in_doubt = bool(dotted) and all(map(TWO_WAY.fullmatch, dotted))
        return _Plain(values, True, "." if dotted else None, is_in_doubt)
    return None


@parsed_once
def _spellings(table: Table, column: int) -> _Spellings:
    distinct, codes = table.distinct(column)
    texts, units = _lowered(distinct), np.full(len(distinct), "")
    filled, flags = ~table.has_no_value(texts), to_numpy(pc.index_in(texts, _FLAGS)) % 2
    for sign in _UNITS:
        if (is_signed := to_numpy(pc.match_substring(texts, sign)) & (units == "")).any():
            bare = pc.utf8_trim_whitespace(pc.replace_substring(texts, sign, ""))
            texts, units = pc.if_else(is_signed, bare, texts), np.where(is_signed, sign, units)
    values = {mark: _parsed(texts, mark) for mark in _OTHER_MARK}
    return _Spellings(texts, codes, filled, units, flags.astype(np.float64), values)


def _mark_of_other_columns(table: Table, column: int) -> str:
    """Settles a column like `1,234` by the columns that leave no doubt, or else refuses it.

    Without such columns, a point is the decimal mark, as CSV's convention has it. That does not
    hold between semicolons, which are used where the comma is the decimal mark.
    """
    # The result is about the whole table, so it is cached under -1, which is no column.
    if len(shown := _marks_shown(table, -1)) == 1:
        return next(iter(shown))
    has_comma = to_numpy(pc.match_substring(_spellings(table, column).texts, ","))
    _refuse_two_way(table, column, has_comma | (table.delimiter == ";"), "no other cell settles it")
    return "."


@parsed_once
def _marks_shown(table: Table, _: int) -> set[str]:
    """Returns the decimal marks of those columns that are all numbers under just one mark."""
    shown: set[str] = set()
    for cells in filter(is_text, map(table.cells, range(len(table.header)))):
        texts = _lowered(cells.unique())
        texts = texts.filter(~table.has_no_value(texts))
        fitting = {mark for mark in _OTHER_MARK if not np.isnan(_parsed(texts, mark)).any()}
        shown |= fitting if len(fitting) == 1 else set()
    return shown


def _refuse_two_way(table: Table, column: int, among: np.ndarray | bool, why: str) -> None:
    """Raises for the first cell that either decimal mark fits, `among` the distinct texts."""
    found = _spellings(table, column)
    if (is_wrong := (found.is_two_way & among)[found.codes]).any():
        small, large = sorted(v[found.codes[is_wrong.argmax()]] for v in found.values.values())
        problem = f"{{cell}} may be {small:g} or {large:g}, and {why}. {_NAME_THE_MARK}"
        table.refuse(is_wrong, column, problem)


def _check_unit(
    table: Table, column: int, values: np.ndarray, units: np.ndarray, unit: str | None
) -> None:
    """Refuses a number in another unit than the column's.

    A currency sign may come and go, but `12%` may stand for 12 or for 0.12.
    """
    if unit is None:
        return
    differs = (units != unit) & ((units == "%") | (unit == "%") | ((units != "") & (unit != "")))
    if differs.any():
        sign = f"the sign {unit}" if unit else "no percent sign"
        problem = f"the cell has {{cell}}, but in training this column had {sign}."
        table.refuse(differs & ~np.isnan(values), column, f"{problem} Write it as it was then.")


def _numeric_placeholders(table: Table) -> list[float]:
    """Returns the numbers, such as -999, that the caller has named as meaning a missing value."""
    words = table.schema.missing or ()
    return [float(word) for word in words if re.fullmatch(r"-?\d+(\.\d+)?", word)]


def _lowered(cells: pa.Array) -> pa.Array:
    """Returns tidy text in lower case, with ASCII in place of other digits and minus signs."""
    texts = pc.utf8_lower(pc.utf8_normalize(as_text(cells), "NFKC"))
    if (foreign := pc.match_substring_regex(texts, r"[^\P{Nd}0-9]")).true_count:
        cells = texts.filter(foreign).to_pylist()
        mended = [re.sub(r"\d", lambda digit: str(int(digit[0])), cell) for cell in cells]
        texts = pc.replace_with_mask(texts, foreign, pa.array(mended, texts.type))
    return pc.replace_substring(texts, "\u2212", "-")


def _parsed(lowered: pa.Array, mark: str) -> np.ndarray:
    """Returns the texts' values under this decimal mark, with NaN for what is no such number."""
    fits = pc.match_substring_regex(lowered, _NUMBER[mark])
    bare = pc.replace_substring_regex(lowered.filter(fits), _GROUPING[mark], "")
    values = np.full(len(lowered), np.nan)
    values[to_numpy(fits)] = to_numpy(pc.replace_substring(bare, mark, ".").cast(pa.float64()))
    for value, word in enumerate(("false", "true")):
        values[to_numpy(pc.equal(lowered, word))] = value
    return values
