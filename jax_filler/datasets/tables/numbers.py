"""Columns of numbers and flags, as float64 with NaN for gaps."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets.tables.table import Table, as_text, is_text, to_numpy
from jax_filler.datasets.wording import quoted

_GAPS = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "\\n"])
_FLAGS = pa.array(["false", "true", "f", "t", "no", "yes", "n", "y"])
_UNITS = "$€£¥%"  # Dropped where every cell of a column has the same one.
_MARK_NAMES = {".": "point", ",": "comma"}
_SPACERS = "'\u2019 \u00a0\u2009\u202f"
_GROUPING = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}
_GROUPED = {mark: rf"[1-9]\d{{0,2}}({between}\d{{3}})+" for mark, between in _GROUPING.items()}
_GROUPED["."] += r"|[1-9]\d?(,\d\d)+,\d{3}"  # as in India
_NUMBER = {
    mark: rf"^[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?"
    rf"|({grouped})([{mark}]\d*)?)$"
    for mark, grouped in _GROUPED.items()
}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_LARGEST = float(np.finfo(np.float32).max)


class Numbers(NamedTuple):
    """A column's values, and how its cells were written. See `Column`."""

    values: np.ndarray
    decimal_mark: str | None = None
    unit: str = ""


def read_numbers(
    table: Table, column: int, advice: str, trained_mark: str | None = None
) -> Numbers:
    """Refuses a cell that is no number, and ends the message with `advice`."""
    if (found := maybe_numbers(table, column, advice, trained_mark=trained_mark)) is None:
        index = int(_parsed(_lowered(table.cells(column)), ".")[1].argmax())
        cell = quoted(str(table.cells(column)[index]))
        raise table.error(index, column, f"{cell} is not a number. {advice}")
    return found


def maybe_numbers(
    table: Table,
    column: int,
    advice: str | None = None,
    among: np.ndarray | None = None,
    trained_mark: str | None = None,
) -> Numbers | None:
    """None unless most filled cells `among` these rows are numbers; without `advice`, all."""
    cells = table.cells(column)
    if is_text(cells):
        found = _plain_numbers(cells) or _written_numbers(
            table, column, advice, among, trained_mark
        )
    elif pa.types.is_decimal(cells.type) or (
        pa.types.is_primitive(cells.type) and not pa.types.is_temporal(cells.type)
    ):
        found = Numbers(to_numpy(cells.cast(pa.float64(), safe=False)))
    else:
        return None
    if found:
        problem = "{cell} is not a finite number in float32's range."
        table.refuse(np.abs(found.values) > _LARGEST, column, problem)
    return found


def is_number(texts: pa.Array) -> np.ndarray:
    """With either decimal mark."""
    return to_numpy(pc.match_substring_regex(_lowered(texts), "|".join(_NUMBER.values())))


def is_gap(texts: pa.Array) -> np.ndarray:
    return to_numpy(pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(texts)), _GAPS))


def is_empty(table: Table, column: int) -> bool:
    cells = table.cells(column)
    if not is_text(cells):
        return bool(cells.is_null(nan_is_null=True).false_count == 0)
    return all(is_gap(_lowered(part)).all() for part in (cells[:16], cells))


def _plain_numbers(cells: pa.Array) -> Numbers | None:
    """The quick way, for a column that a decimal comma cannot explain too."""

    def cast(texts: pa.Array) -> np.ndarray:
        return to_numpy(pc.if_else(pc.equal(texts, ""), None, texts).cast(pa.float64()))

    with suppress(pa.ArrowInvalid):
        cast(cells[:16])  # Arrow is slow to fail on a long column.
        values, dotted = cast(cells), cells.filter(pc.match_substring(cells, "."))[:16].to_pylist()
        if not dotted or not all(map(_EITHER_WAY.fullmatch, dotted)):
            return Numbers(values, "." if dotted else None)
    return None


def _written_numbers(
    table: Table,
    column: int,
    advice: str | None,
    among: np.ndarray | None,
    trained_mark: str | None,
) -> Numbers | None:
    coded = (cells := table.cells(column)).dictionary_encode()
    texts, codes = _lowered(coded.dictionary), coded.indices.to_numpy()
    filled, flags = ~is_gap(texts), to_numpy(pc.index_in(texts, _FLAGS)) % 2
    seen = codes if among is None else codes[among]
    telling = filled & (np.bincount(seen, minlength=len(texts)) > 0)
    if not np.isnan(flags[telling]).any():
        if telling.any():
            problem = "the cell is not true or false, as those of the training period are."
            table.refuse((filled & np.isnan(flags))[codes], column, problem)
        return Numbers(flags[codes].astype(np.float64))
    unit = ""
    for sign in _UNITS if advice else ():
        if (signed := to_numpy(pc.match_substring(texts, sign)))[telling].all():
            problem = f"the cell lacks the sign {sign}, which those of the training period have."
            table.refuse((filled & ~signed)[codes], column, problem)
            texts, unit = pc.utf8_trim_whitespace(pc.replace_substring(texts, sign, "")), sign
    readings = {mark: _parsed(texts, mark) for mark in _MARK_NAMES}
    whole = {mark: values for mark, (values, wrong) in readings.items() if not wrong.any()}
    if not whole:
        wrong = min((wrong for _, wrong in readings.values()), key=np.sum)
        if advice is None or wrong[seen].sum() * 2 >= max(filled[seen].sum(), 1):
            return None
        if not (readings["."][1] & readings[","][1]).any():
            advice = "Its decimal mark is not that of the other cells: use one throughout."
        table.refuse(wrong[codes], column, f"{{cell}} is not a number. {advice}")
    mark = next(iter(whole))
    if len(whole) == 2:
        if not (differs := filled & (whole["."] != whole[","])).any():
            return Numbers(whole[mark][codes], None, unit)
        mark = (
            _table_mark(table) or trained_mark or _usual_mark(table, column, texts, codes, differs)
        )
    grouped = to_numpy(pc.match_substring(texts, "," if mark == "." else "."))
    if grouped.any():
        index = int(grouped[codes].argmax())
        table.notes.append(
            f"Read thousands separators in {quoted(table.header[column])}: "
            f"{quoted(cells[index].as_py())} in row {table.rows[index]} is "
            f"{whole[mark][codes[index]]:.10g}."
        )
    return Numbers(whole[mark][codes], mark, unit)


def _table_mark(table: Table) -> str | None:
    """The decimal mark of the columns that leave no doubt, if they agree."""
    if table.decimal_marks is None:
        table.decimal_marks = set()
        for cells in filter(is_text, map(table.cells, range(len(table.header)))):
            texts = _lowered(cells.unique())
            fitting = {mark for mark in _MARK_NAMES if not _parsed(texts, mark)[1].any()}
            table.decimal_marks |= fitting if len(fitting) == 1 else set()
    return next(iter(table.decimal_marks)) if len(table.decimal_marks) == 1 else None


def _usual_mark(
    table: Table, column: int, texts: pa.Array, codes: np.ndarray, differs: np.ndarray
) -> str:
    """For a column like `1,234`, which nothing but the delimiter speaks for."""
    commas = differs & to_numpy(pc.match_substring(texts, ","))
    index = int((commas if commas.any() else differs)[codes].argmax())
    text, mark = texts[codes[index]].as_py(), "," if commas.any() else "."
    if table.delimiter != ";":
        is_unclear = mark == ","
    elif mark == ",":
        is_unclear = commas.sum() < differs.sum()
    else:  # Beside 950, 1.234 is as likely to be 1234.
        is_unclear = pc.match_substring_regex(texts, r"^[+-]?\d{3}$").true_count > 0
    if is_unclear:
        raise table.error(
            index,
            column,
            f"{quoted(text)} may be {text.replace(mark, '.')} or {text.replace(mark, '')}, and no "
            "other cell settles it. Save the numbers without thousands separators, and with a "
            "decimal point in a file that has commas between its cells.",
        )
    if table.delimiter == ";":
        table.notes.append(
            f"Took the {_MARK_NAMES[mark]} of {quoted(text)} in row {table.rows[index]} of "
            f"{table.name} for a decimal mark, not a thousands separator."
        )
    return mark


def _lowered(cells: pa.Array) -> pa.Array:
    """Also with ASCII in place of other digits and signs."""
    texts = pc.utf8_lower(pc.utf8_normalize(as_text(cells), "NFKC"))
    if (foreign := pc.match_substring_regex(texts, r"[^\P{Nd}0-9]")).true_count:
        cells = texts.filter(foreign).to_pylist()
        mended = [re.sub(r"\d", lambda digit: str(int(digit[0])), cell) for cell in cells]
        texts = pc.replace_with_mask(texts, foreign, pa.array(mended, texts.type))
    return pc.replace_substring(texts, "\u2212", "-")


def _parsed(lowered: pa.Array, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """The values with this decimal mark, and which cells are neither numbers nor gaps."""
    fits = pc.match_substring_regex(lowered, _NUMBER[mark])
    bare = pc.replace_substring_regex(lowered.filter(fits), _GROUPING[mark], "")
    values = np.full(len(lowered), np.nan)
    values[to_numpy(fits)] = to_numpy(pc.replace_substring(bare, mark, ".").cast(pa.float64()))
    for value, word in enumerate(("false", "true")):
        values[to_numpy(pc.equal(lowered, word))] = value
    return values, np.isnan(values) & ~is_gap(lowered)
