"""A split by time: the earliest nodes train, the next validate, and the latest test."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jax_filler.datasets.names import words_of
from jax_filler.datasets.request import Request
from jax_filler.datasets.splits import split_of
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.dates import days, read_dates
from jax_filler.datasets.tables.numbers import maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import counted, quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_SHARES_BEFORE = (0.6, 0.8)
_TIME_WORDS = {
    *("t", "ts", "time", "timestamp", "timestep", "step", "epoch", "date", "datetime", "dt"),
    *("day", "week", "month", "quarter", "year", "period", "when", "since", "at", "created"),
}
# Years, dates such as 20240131, and Unix times from seconds to nanoseconds.
_CALENDARS = ((1900, 2100), (19e6, 21e6), *((3e8 * 1e3**k, 4e9 * 1e3**k) for k in range(4)))


class Periods(NamedTuple):
    """The time of each row, and those at which validation and testing begin."""

    times: np.ndarray
    are_dates: bool
    validation_from: float
    test_from: float

    @property
    def split(self) -> Split:
        return split_of(np.digitize(self.times, (self.validation_from, self.test_from)))

    @property
    def arrival(self) -> np.ndarray:
        """As `Dataset.arrival`."""
        later = np.unique(self.times[self.times >= self.test_from])
        return np.searchsorted(later, self.times, "right").astype(np.int32)

    def shown(self, time: float) -> str:
        if not self.are_dates:
            return f"{time:.15g}"
        return str(pd.Timestamp(round(time * 86_400), unit="s")).removesuffix(" 00:00:00")


def _read_times(table: Table, column: int) -> tuple[np.ndarray, bool]:
    """The times, and whether they are dates."""
    dates = None if maybe_numbers(table, column) else read_dates(table, column)
    times = (dates or read_numbers(table, column, "A time is a date or a number.")).values
    problem = "the cell is empty. With --time-column every row needs a time."
    table.refuse(np.isnan(times), column, problem)
    return times, dates is not None


def read_periods(table: Table, column: int, cuts: tuple[str, ...], labelled: np.ndarray) -> Periods:
    times, are_dates = _read_times(table, column)
    name = quoted(table.header[column])
    if cuts:
        given = pd.Series(cuts)
        starts = days(given) if are_dates else np.asarray(pd.to_numeric(given, errors="coerce"))
        if len(starts) != 2 or not starts[0] < starts[1]:
            example = "2023-01-01,2024-01-01" if are_dates else "2023,2024"
            raise InputError(
                f"--time-cuts needs the start of validation and the later one of testing, as in "
                f"{example}; not {','.join(cuts)}."
            )
    else:
        starts = _default_starts(times[labelled], f"{table.where}: {name}")
    periods = Periods(times, are_dates, *map(float, starts))
    train, validation, test = (int(np.sum(mask & labelled)) for mask in periods.split)
    outcome = (
        f"{counted(train, 'labelled node')} before {periods.shown(starts[0])} to train on, "
        f"{validation:,} to validate on, and {test:,} from {periods.shown(starts[1])} on to test"
    )
    if not (train and validation and test):
        raise InputError(f"{table.where}: {name} gives {outcome}. Choose other --time-cuts.")
    table.notes.append(f"Split by {name}: {outcome}.")
    return periods


def _default_starts(times: np.ndarray, where: str) -> np.ndarray:
    """Nodes of one time stay together."""
    distinct, counts = np.unique(times, return_counts=True)
    if len(distinct) < 3:
        raise InputError(
            f"{where} has {counted(len(distinct), 'different time')} among the labelled nodes, "
            "but training, validation and testing need one each."
        )
    before = (np.cumsum(counts) - counts) / len(times)
    first, second = (int(np.abs(before - share).argmin()) for share in _SHARES_BEFORE)
    second = max(second, 2)
    return distinct[[min(max(first, 1), second - 1), second]]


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
    if periods.are_dates and len(doubtful) == 1 and dates:
        return dates[0]
    if doubtful:
        raise InputError(
            f"{table.where} may date its edges in {table.names(doubtful)}, and "
            "edges from the future would give answers away. Name the column in "
            "--edge-time-column, or in --ignore-columns if it is no time."
        )
    return None


def late_edges(table: Table, column: int, periods: Periods, earliest: np.ndarray) -> np.ndarray:
    """Those dated in the test period and after both their nodes."""
    (times, are_dates), name = _read_times(table, column), quoted(table.header[column])
    late = (times >= periods.test_from) & (times > earliest)
    if are_dates != periods.are_dates or (len(late) and late.all()):
        raise InputError(
            f"{table.where}: the times in {name} do not fit those of the nodes, whose test period "
            f"begins at {periods.shown(periods.test_from)}. Write both in the same way."
        )
    table.notes.append(
        f"Dropped {counted(late.sum(), 'edge')} that {name} dates in the test period and after "
        "both nodes."
    )
    return late


def _may_be_times(values: np.ndarray, periods: Periods, earliest: np.ndarray) -> bool:
    """Whether they follow their nodes' times, or lie where a calendar's numbers do."""
    latest = periods.times.max() + np.ptp(periods.times)
    follows = np.count_nonzero((values >= earliest) & (values <= latest)) > len(values) / 4
    inside = (np.count_nonzero((values >= low) & (values <= high)) for low, high in _CALENDARS)
    return bool(follows or max(inside) > 0.9 * len(values))
