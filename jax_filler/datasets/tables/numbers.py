"""Columns of numbers, flags and dates, as float64 with NaN for gaps."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jax_filler.datasets.tables.table import Table, as_text, is_text, to_numpy
from jax_filler.datasets.wording import quoted

_GAPS = pa.array(["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", "?", "-", "\\n"])
_FLAGS = pa.array(["false", "true", "f", "t", "no", "yes", "n", "y"])
_UNITS = "$€£¥%"  # Dropped where every cell of a column has the same one.
_MARK_NAMES = {".": "point", ",": "comma"}
_SPACERS = "'\u2019 \u00a0\u2009\u202f"
_GROUPING = {".": f"[,{_SPACERS}]", ",": f"[.{_SPACERS}]"}
_NUMBER = {
    mark: rf"^[+-]?((\d+[{mark}]?\d*|[{mark}]\d+)(e[+-]?\d+)?|inf(inity)?"
    rf"|[1-9]\d{{0,2}}({grouping}\d{{3}})+([{mark}]\d*)?)$"
    for mark, grouping in _GROUPING.items()
}
_EITHER_WAY = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DATE = (
    r"^(\d{4}[-/.]\d\d?([-/.]\d|$)|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|(\d\d?[ -])?(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[ -](\d\d?,? )?\d{4})"
)
_LARGEST = float(np.finfo(np.float32).max)
_DAY = pd.Timedelta(days=1)


def numbers(table: Table, column: int, advice: str) -> np.ndarray:
    """Refuses a cell that is no number, and ends the message with `advice`."""
    values = maybe_numbers(table, column, advice)
    if values is None:
        texts = _lowered(table.cells(column))
        raise _unreadable(table, column, _parsed(texts, ".")[1], advice)
    return values


def maybe_numbers(
    table: Table, column: int, advice: str | None, among: np.ndarray | None = None
) -> np.ndarray | None:
    """None unless most filled cells `among` these rows are numbers; without `advice`, all."""
    cells = table.cells(column)
    if is_text(cells):
        values = _plain_numbers(cells)
        if values is None:
            values = _written_numbers(table, column, cells, advice, among)
    elif pa.types.is_temporal(cells.type) or not pa.types.is_primitive(cells.type):
        is_decimal = pa.types.is_decimal(cells.type)
        values = to_numpy(cells.cast(pa.float64())) if is_decimal else None
    else:
        values = to_numpy(cells.cast(pa.float64(), safe=False))
    if values is not None and (huge := np.abs(values) > _LARGEST).any():
        problem = f"{quoted(str(cells[huge.argmax()]))} is not a finite number in float32's range."
        raise table.error(int(huge.argmax()), column, problem)
    return values


def maybe_dates(table: Table, column: int, among: np.ndarray | None = None) -> np.ndarray | None:
    """Days since 1970. None unless most filled cells `among` these rows look like dates."""
    cells = table.cells(column)
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        microseconds = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return to_numpy(microseconds) / 86_400e6
    if not is_text(cells):
        return None
    texts, codes = table.distinct(column)
    filled = ~_is_gap(pc.utf8_lower(texts))
    alike = to_numpy(pc.match_substring_regex(texts, _DATE, ignore_case=True))
    seen = codes if among is None else codes[among]
    if alike[seen].sum() * 2 <= filled[seen].sum():
        return None
    written = pd.Series(to_numpy(texts)).where(filled)
    with warnings.catch_warnings(action="ignore"):  # that `dayfirst` does not fit the cell
        sample = str(written[alike.argmax()])
        orders = () if sample[:4].isdigit() else (False, True)
        guessed = [guess_datetime_format(sample, dayfirst=first) for first in orders]
    forms = [form for form in guessed if form] or ["ISO8601"]
    readings = [days(written, form) for form in forms]
    whole = [own for own in readings if not np.isnan(own[filled]).any()]
    if whole and np.array_equal(whole[0], whole[-1], equal_nan=True):
        return whole[0][codes]
    best = min(readings, key=lambda own: np.isnan(own).sum())
    wrong = filled & (whole[0] != whole[-1] if whole else np.isnan(best))
    index = int(wrong[codes].argmax())
    doubt = "may have the day or the month first" if whole else "cannot be read as a date"
    raise table.error(
        index,
        column,
        f"{quoted(str(written[codes[index]]))} {doubt}. Write dates as 2024-01-31, or leave the "
        "column out with --ignore-columns.",
    )


def days(texts: "pd.Series[str]", form: str = "ISO8601") -> np.ndarray:
    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.as_unit("us")
    return np.asarray((dates - pd.Timestamp(0, unit="s", tz="UTC")) / _DAY, np.float64)


def is_empty(table: Table, column: int) -> bool:
    cells = table.cells(column)
    if not is_text(cells):
        return bool(cells.is_null(nan_is_null=True).false_count == 0)
    return all(_is_gap(_lowered(part)).all() for part in (cells[:16], cells))


def _plain_numbers(cells: pa.Array) -> np.ndarray | None:
    """The quick way, for a full column that a decimal comma cannot explain too."""
    with suppress(pa.ArrowInvalid):
        cells[:16].cast(pa.float64())  # Arrow is slow to fail on a long column.
        values = to_numpy(cells.cast(pa.float64()))
        dotted = cells.filter(pc.match_substring(cells, "."))[:16].to_pylist()
        if not dotted or not all(map(_EITHER_WAY.fullmatch, dotted)):
            return values
    return None


def _written_numbers(
    table: Table, column: int, cells: pa.Array, advice: str | None, among: np.ndarray | None
) -> np.ndarray | None:
    coded = cells.dictionary_encode()
    texts, codes = _lowered(coded.dictionary), coded.indices.to_numpy()
    filled, flags = ~_is_gap(texts), to_numpy(pc.index_in(texts, _FLAGS)) % 2
    if not np.isnan(flags[filled]).any():
        return flags[codes].astype(np.float64)
    for sign in _UNITS if advice else ():
        if to_numpy(pc.match_substring(texts, sign))[filled].all():
            texts = pc.utf8_trim_whitespace(pc.replace_substring(texts, sign, ""))
    readings = {mark: _parsed(texts, mark) for mark in _MARK_NAMES}
    whole = {mark: values for mark, (values, wrong) in readings.items() if not wrong.any()}
    if not whole:
        seen = codes if among is None else codes[among]
        wrong = min((own for _, own in readings.values()), key=np.sum)
        if advice is None or wrong[seen].sum() * 2 >= max(filled[seen].sum(), 1):
            return None
        if not (readings["."][1] & readings[","][1]).any():
            advice = "Its decimal mark is not that of the other cells: use one throughout."
        raise _unreadable(table, column, wrong[codes], advice)
    mark = next(iter(whole))
    if len(whole) == 2 and (differs := filled & (whole["."] != whole[","])).any():
        commas = differs & to_numpy(pc.match_substring(texts, ","))
        index = int((commas if commas.any() else differs)[codes].argmax())
        text, is_mixed = texts[codes[index]].as_py(), 0 < commas.sum() < differs.sum()
        mark = _settle_mark(table, column, index, text, is_mixed)
    grouped = to_numpy(pc.match_substring(texts, "," if mark == "." else "."))
    if grouped.any():
        index = int(grouped[codes].argmax())
        table.notes.append(
            f"Read thousands separators in {quoted(table.header[column])}: "
            f"{quoted(cells[index].as_py())} in row {table.rows[index]} is "
            f"{whole[mark][codes[index]]:.10g}."
        )
    return whole[mark][codes]


def _settle_mark(table: Table, column: int, index: int, text: str, is_mixed: bool) -> str:
    """For a column like `1,234`: by the other columns, or else by the delimiter."""
    if table.decimal_marks is None:
        table.decimal_marks = set()
        for cells in filter(is_text, map(table.cells, range(len(table.header)))):
            texts = _lowered(cells.unique())
            fitting = {mark for mark in _MARK_NAMES if not _parsed(texts, mark)[1].any()}
            table.decimal_marks |= fitting if len(fitting) == 1 else set()
    if len(table.decimal_marks) == 1:
        return next(iter(table.decimal_marks))
    mark = "," if "," in text else "."
    if mark == "," and (is_mixed or table.delimiter != ";"):
        raise table.error(
            index,
            column,
            f"{quoted(text)} may be {text.replace(',', '.')} or {text.replace(',', '')}, and no "
            "other cell settles it. Save the numbers with a decimal point and without thousands "
            "separators.",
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


def _is_gap(lowered: pa.Array) -> np.ndarray:
    return to_numpy(pc.is_in(lowered, _GAPS))


def _parsed(lowered: pa.Array, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """The values with this decimal mark, and which cells are neither numbers nor gaps."""
    fits = pc.match_substring_regex(lowered, _NUMBER[mark])
    bare = pc.replace_substring_regex(lowered.filter(fits), _GROUPING[mark], "")
    values = np.full(len(lowered), np.nan)
    values[to_numpy(fits)] = to_numpy(pc.replace_substring(bare, mark, ".").cast(pa.float64()))
    for value, word in enumerate(("false", "true")):
        values[to_numpy(pc.equal(lowered, word))] = value
    return values, np.isnan(values) & ~_is_gap(lowered)


def _unreadable(table: Table, column: int, wrong: np.ndarray, advice: str) -> Exception:
    index = int(wrong.argmax())
    cell = quoted(str(table.cells(column)[index]))
    return table.error(index, column, f"{cell} is not a number. {advice}")
