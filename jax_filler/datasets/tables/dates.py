"""Reads columns of dates as days since 1970, in float64 and with NaN for a missing value.

As with numbers, a column's order of day and month is inferred once. Each cell is then read by that
order alone.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jax_filler.datasets.periods import Times, days
from jax_filler.datasets.tables.numbers import maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table, is_text, parsed_once, to_numpy
from jax_filler.datasets.wording import quoted

_DATE = (
    r"^(\d{4}[-/.]\d\d?([-/.]\d|$)|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|(\d\d?[ -])?(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[ -](\d\d?,? )?\d{4})"
)
_ADVICE = "Write dates as 2024-01-31, or leave the column out with --ignore-columns."


class _Readings(NamedTuple):
    """The two ways to read each distinct cell of a column.

    Attributes:
        codes: each row's index among the distinct cells.
        filled: whether each one is not missing.
        days: the values if the day comes first (True) or the month, with NaN where that fails.
    """

    codes: np.ndarray
    filled: np.ndarray
    days: dict[bool, np.ndarray]

    def needs(self, day_first: bool) -> np.ndarray:
        """Returns the mask of the cells that are dates only in this order."""
        return ~np.isnan(self.days[day_first]) & np.isnan(self.days[not day_first])


def has_dates(table: Table, column: int, among: np.ndarray | None = None) -> bool:
    """Returns whether most of the filled cells in the rows `among` look like dates."""
    cells = table.cells(column)
    if not is_text(cells):
        return _is_typed(cells)
    texts, codes = table.distinct(column)
    seen = codes if among is None else codes[among]
    return bool(_look_like_dates(texts)[seen].sum() * 2 > (~table.has_no_value(texts))[seen].sum())


def infer_day_first(table: Table, column: int, among: np.ndarray | None = None) -> bool | None:
    """Returns whether the day comes before the month, or None unless the rows `among` show it."""
    if table.schema.day_first is not None or _is_typed(table.cells(column)):
        return table.schema.day_first
    found = _readings(table, column)
    seen = found.codes if among is None else found.codes[among]
    counts = {order: found.needs(order)[seen].sum() for order in (True, False)}
    if not any(counts.values()):
        return None
    order = bool(counts[True] >= counts[False])
    problem = f"{{cell}} has the day and the month in another order than other cells. {_ADVICE}"
    table.refuse(found.needs(not order)[found.codes], column, problem)
    return order


@parsed_once
def _typed_days(table: Table, column: int) -> np.ndarray | None:
    if not _is_typed(cells := table.cells(column)):
        return None
    return to_numpy(cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())) / 86_400e6


def dates_in(table: Table, column: int, day_first: bool | None) -> np.ndarray:
    """Reads each cell as a date, and refuses the first that is no date or is ambiguous.

    A date that can be read in only one way is read so. One such as `01/02/2024` follows
    `day_first`, unless another cell shows the opposite order.
    """
    if (typed := _typed_days(table, column)) is not None:
        return typed
    found, given = _readings(table, column), table.schema.day_first
    order = day_first if given is None else given
    own, other = found.days[bool(order)], found.days[not order]
    values = np.where(np.isnan(own), other, own)
    is_wrong = found.filled & np.isnan(values)
    table.refuse(is_wrong[found.codes], column, f"{{cell}} cannot be read as a date. {_ADVICE}")
    if order is None or (given is None and found.needs(not order).any()):
        problem = "{cell} may have the day or the month first. Pass --day-first or --no-day-first."
        table.refuse(((own < other) | (own > other))[found.codes], column, problem)
    return values[found.codes]


def read_times(table: Table, column: int) -> Times:
    """Reads a column of dates or of numbers that tells when each node or edge came."""
    are_dates = maybe_numbers(table, column) is None and has_dates(table, column)
    if are_dates:
        times = dates_in(table, column, infer_day_first(table, column))
    else:
        times = read_numbers(table, column, "A time is a date or a number.")
    table.refuse(np.isnan(times), column, "the cell is empty. Every row needs a time.")
    return Times(times, are_dates, str(table.where), quoted(table.header[column]))


def _is_typed(cells: pa.Array) -> bool:
    return pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type)


def _look_like_dates(texts: pa.Array) -> np.ndarray:
    return to_numpy(pc.match_substring_regex(texts, _DATE, ignore_case=True))


@parsed_once
def _readings(table: Table, column: int) -> _Readings:
    """Parses the cells one format at a time, and stops at the first cell that has none."""
    texts, codes = table.distinct(column)
    written, left = pd.Series(to_numpy(texts)), np.flatnonzero(_look_like_dates(texts))
    found = {order: np.full(len(texts), np.nan) for order in (True, False)}
    while len(left):
        forms = _forms(str(written[left[0]]))
        parsed = {form: days(written[left], form) for form in set(forms.values())}
        for order, form in forms.items():
            found[order][left] = parsed[form]
        if (is_left := np.isnan(found[True][left]) & np.isnan(found[False][left]))[0]:
            break
        left = left[is_left]
    return _Readings(codes, ~table.has_no_value(texts), found)


def _forms(sample: str) -> dict[bool, str]:
    """Returns the format of a cell if the day comes first (True), and if the month does."""
    with warnings.catch_warnings(action="ignore"):  # pandas warns if the day comes first.
        form = (None if sample[:4].isdigit() else guess_datetime_format(sample)) or "ISO8601"
    if "%d" not in form or "%m" not in form:
        return {True: form, False: form}
    is_day_first = form.find("%d") < form.find("%m")
    swapped = "%d".join(part.replace("%d", "%m") for part in form.split("%m"))
    return {is_day_first: form, not is_day_first: swapped}
