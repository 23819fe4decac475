"""Columns of dates, as days since 1970 in float64, with NaN for gaps."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.tseries.api import guess_datetime_format

from jax_filler.datasets.tables.numbers import is_gap
from jax_filler.datasets.tables.table import Table, is_text, to_numpy
from jax_filler.datasets.wording import quoted

_DATE = (
    r"^(\d{4}[-/.]\d\d?([-/.]\d|$)|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
    r"|(\d\d?[ -])?(jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec)[a-z]*[ -](\d\d?,? )?\d{4})"
)
_DAY = pd.Timedelta(days=1)


class Dates(NamedTuple):
    """A column's values, and whether its cells showed that the day comes before the month."""

    values: np.ndarray
    day_first: bool | None = None


def read_dates(
    table: Table, column: int, among: np.ndarray | None = None, trained_order: bool | None = None
) -> Dates | None:
    """None unless most filled cells `among` these rows look like dates."""
    cells = table.cells(column)
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        microseconds = cells.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return Dates(to_numpy(microseconds) / 86_400e6)
    if not is_text(cells):
        return None
    texts, codes = table.distinct(column)
    filled = ~is_gap(texts)
    alike = to_numpy(pc.match_substring_regex(texts, _DATE, ignore_case=True))
    seen = codes if among is None else codes[among]
    if alike[seen].sum() * 2 <= filled[seen].sum():
        return None
    written = pd.Series(to_numpy(texts)).where(filled)
    forms = _forms(str(written[alike.argmax()]))
    readings = {day_first: days(written, form) for day_first, form in forms.items()}
    whole = {order: found for order, found in readings.items() if not np.isnan(found[filled]).any()}
    if len(whole) == 1 or trained_order in whole:
        day_first = trained_order if trained_order in whole else next(iter(whole))
        return Dates(whole[day_first][codes], day_first)
    if whole:
        wrong, doubt = filled & (whole[True] != whole[False]), "may have the day or the month first"
        if not wrong.any():
            return Dates(whole[True][codes])
    else:
        wrong = min((filled & np.isnan(found) for found in readings.values()), key=np.sum)
        doubt = "cannot be read as a date"
    advice = "Write dates as 2024-01-31, or leave the column out with --ignore-columns."
    index = int(wrong[codes].argmax())
    raise table.error(index, column, f"{quoted(str(written[codes[index]]))} {doubt}. {advice}")


def days(texts: "pd.Series[str]", form: str = "ISO8601") -> np.ndarray:
    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.as_unit("us")
    return np.asarray((dates - pd.Timestamp(0, unit="s", tz="UTC")) / _DAY, np.float64)


def _forms(sample: str) -> dict[bool | None, str]:
    """The formats that fit, by whether the day comes first; None where that is no question."""
    orders = () if sample[:4].isdigit() else (False, True)
    with warnings.catch_warnings(action="ignore"):  # that `dayfirst` does not fit the cell
        guessed = [guess_datetime_format(sample, dayfirst=first) for first in orders]
    forms = {
        form.find("%d") < form.find("%m") if "%m" in form else None: form
        for form in guessed
        if form
    }
    return forms or {None: "ISO8601"}
