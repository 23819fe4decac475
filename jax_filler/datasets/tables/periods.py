"""The columns that tell when a table's nodes or edges came."""

import numpy as np

from jax_filler.datasets.names import words_of
from jax_filler.datasets.periods import Periods, Times
from jax_filler.datasets.request import Request
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.dates import read_dates
from jax_filler.datasets.tables.numbers import maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import quoted
from jax_filler.errors import InputError

_TIME_WORDS = {
    *("t", "ts", "time", "timestamp", "timestep", "step", "epoch", "date", "datetime", "dt"),
    *("day", "week", "month", "quarter", "year", "period", "when", "since", "at", "created"),
}
# Years, dates such as 20240131, and Unix times from seconds to nanoseconds.
_CALENDARS = ((1900, 2100), (19e6, 21e6), *((3e8 * 1e3**k, 4e9 * 1e3**k) for k in range(4)))


def read_times(table: Table, column: int) -> Times:
    dates = None if maybe_numbers(table, column) else read_dates(table, column)
    times = (dates or read_numbers(table, column, "A time is a date or a number.")).values
    problem = "the cell is empty. With --time-column every row needs a time."
    table.refuse(np.isnan(times), column, problem)
    return Times(times, dates is not None, str(table.where), quoted(table.header[column]))


def edge_time_column(
    table: Table, others: list[int], periods: Periods, earliest: np.ndarray, request: Request
) -> int | None:
    """The one among the `others` that dates the edges. `earliest` is when each could have come."""
    if request.edge_time is not None:
        return roles.named(table, request.edge_time, "--edge-time-column")
    if same := [c for c in roles.called(table.header, str(request.time)) if c in others]:
        return same[0]
    numbers = {column: maybe_numbers(table, column) for column in others}
    dates = [c for c in others if numbers[c] is None and read_dates(table, c)]
    doubtful = [
        column
        for column, found in numbers.items()
        if column in dates
        or _TIME_WORDS & set(words_of(table.header[column]))
        or (found and _may_be_times(found.values, periods, earliest))
    ]
    if periods.times.are_dates and len(doubtful) == 1 and dates:
        return dates[0]
    if doubtful:
        raise InputError(
            f"{table.where} may date its edges in {table.names(doubtful)}, and "
            "edges from the future would give answers away. Name the column in "
            "--edge-time-column, or in --ignore-columns if it is no time."
        )
    return None


def _may_be_times(values: np.ndarray, periods: Periods, earliest: np.ndarray) -> bool:
    """Whether they follow their nodes' times, or lie where a calendar's numbers do."""
    latest = periods.times.values.max() + np.ptp(periods.times.values)
    follows = np.count_nonzero((values >= earliest) & (values <= latest)) > len(values) / 4
    inside = (np.count_nonzero((values >= low) & (values <= high)) for low, high in _CALENDARS)
    return bool(follows or max(inside) > 0.9 * len(values))
