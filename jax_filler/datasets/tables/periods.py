"""A split by time: the earliest nodes train, the next validate, and the latest test."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jax_filler.datasets.splits import split_of
from jax_filler.datasets.tables.dates import days, read_dates
from jax_filler.datasets.tables.numbers import maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.wording import counted, quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_SHARES_BEFORE = (0.6, 0.8)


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


def read_times(table: Table, column: int) -> tuple[np.ndarray, bool]:
    """The times, and whether they are dates."""
    dates = None if maybe_numbers(table, column) else read_dates(table, column)
    times = (dates or read_numbers(table, column, "A time is a date or a number.")).values
    problem = "the cell is empty. With --time-column every row needs a time."
    table.refuse(np.isnan(times), column, problem)
    return times, dates is not None


def read_periods(table: Table, column: int, cuts: tuple[str, ...], labelled: np.ndarray) -> Periods:
    times, are_dates = read_times(table, column)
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
