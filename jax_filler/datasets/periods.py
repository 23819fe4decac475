"""Splits nodes by time: the earliest train, the next validate, and the latest test.

Each of these three spans of time is a *period*, and the *cuts* are the two times at which the
validation and the test period begin. A node's time is when it arrived in the graph.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jax_filler.datasets.splits import split_of
from jax_filler.datasets.wording import counted
from jax_filler.errors import InputError
from jax_filler.graph.periods import are_too_late
from jax_filler.graph.split import Split

if TYPE_CHECKING:
    import pandas as pd

# The arrays of an `.npz` that are taken for times without being named.
NODE_TIME, EDGE_TIME = "node_time", "edge_time"
# The shares of the labelled nodes that come before each of the two cuts, by default.
_SHARES_BEFORE = (0.6, 0.8)


class Times(NamedTuple):
    """The times at which some nodes or edges came.

    `values` are float64, and count days since 1970 if `are_dates` is true. For messages, `where`
    names the file, and `name` is the column or the array in quotes.
    """

    values: np.ndarray
    are_dates: bool
    where: str
    name: str

    def shown(self, time: float) -> str:
        """Formats one time for a message."""
        if not self.are_dates:
            return f"{time:.15g}"
        date = str(np.datetime64(round(time * 86_400), "s"))
        return date.replace("T", " ").removesuffix(" 00:00:00")


class Periods(NamedTuple):
    """A split by time: the nodes' times, the start of the test period, and the masks."""

    times: Times
    test_from: float
    split: Split

    @property
    def arrival(self) -> np.ndarray:
        """`[nodes]`, 0 for a node from before the test period, and otherwise its rank of arrival.

        The ranks count the test period's distinct times from 1, so nodes of one time share a rank.
        """
        values = self.times.values
        later = np.unique(values[values >= self.test_from])
        return np.searchsorted(later, values, "right").astype(np.int32)

    def in_order(self, rows: np.ndarray) -> "Periods":
        """Returns the periods with their nodes reordered, so that node `i` is the old `rows[i]`."""
        times = self.times._replace(values=self.times.values[rows])
        return Periods(times, self.test_from, Split(*(mask[rows] for mask in self.split)))

    def earliest(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns the earliest time at which each edge can have come, that of its later node."""
        return np.maximum(self.times.values[sources], self.times.values[targets])

    def late_edges(self, came: Times, earliest: np.ndarray, notes: list[str]) -> np.ndarray:
        """Returns the mask of the edges dated in the test period and after both their nodes.

        A test node is scored on the graph as it was when the node arrived, so such edges are
        dropped. `came` has each edge's own time, and `earliest` the time of its later node.
        """
        late = are_too_late(came.values, earliest, self.test_from)
        if came.are_dates != self.times.are_dates or (len(late) and late.all()):
            raise InputError(
                f"the times in {came.name} of {came.where} do not fit those of the nodes, whose "
                f"test period begins at {self.times.shown(self.test_from)}. Write both in the same "
                "way."
            )
        notes.append(
            f"Dropped {counted(late.sum(), 'edge')} that {came.name} dates in the test period and "
            "after both nodes."
        )
        return late


def days(texts: "pd.Series[str]", form: str = "ISO8601") -> np.ndarray:
    """Parses texts of one `strptime` format as days since 1970, with NaN where that fails."""
    import pandas as pd  # slow to import

    dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True).dt.as_unit("us")
    return np.asarray(
        (dates - pd.Timestamp(0, unit="s", tz="UTC")) / pd.Timedelta(days=1), np.float64
    )


def cut_periods(
    times: Times, cuts: Sequence[object], labelled: np.ndarray, notes: list[str]
) -> Periods:
    """Returns the periods in which validation and testing begin at the two `cuts`.

    Without cuts, each of the two gets about a fifth of the nodes in the mask `labelled`.
    """
    starts = _given_starts(times, cuts) if len(cuts) else _default_starts(times, labelled)
    periods = Periods(times, float(starts[1]), split_of(np.digitize(times.values, starts)))
    train, validation, test = (int(np.sum(mask & labelled)) for mask in periods.split)
    outcome = (
        f"{counted(train, 'labelled node')} before {times.shown(starts[0])} to train on, "
        f"{validation:,} to validate on, and {test:,} from {times.shown(starts[1])} on to test"
    )
    if not (train and validation and test):
        raise InputError(f"{times.where}: {times.name} gives {outcome}. Choose other --time-cuts.")
    notes.append(f"Split by {times.name}: {outcome}.")
    return periods


def periods_of_masks(times: Times, masks: Split, notes: list[str]) -> Periods | None:
    """Returns the periods that these masks show, or None unless the test nodes are the latest.

    Masks that were cut in the midst of one time lose the training and validation nodes of that
    time, which belongs to the test period.
    """
    values, (train, validation, test) = times.values, map(np.asarray, masks)
    if not (train.any() and test.any()):
        return None
    test_from = float(values[test].min())
    is_past = values < test_from
    if values[train | validation].max() > test_from or not (train & is_past).any():
        return None
    if tied := np.sum((train | validation) & ~is_past):
        notes.append(
            f"Took {counted(tied, 'node')} of the time {times.shown(test_from)} out of training "
            "and validation, since the test period begins then."
        )
    train, validation = train & is_past, validation & is_past
    if not validation.any():  # They would otherwise be drawn at random, whatever their times.
        latest = np.flatnonzero(train)[np.argsort(-values[train], kind="stable")]
        validation = np.isin(np.arange(len(values)), latest[: len(latest) // 4])
        train = train & ~validation
        notes.append("Took the latest quarter of the training nodes to validate on.")
    notes.append(
        f"Split by {times.name}, as the masks have it: {counted(train.sum(), 'node')} to train on, "
        f"{validation.sum():,} to validate on, and {test.sum():,} from {times.shown(test_from)} on "
        "to test."
    )
    return Periods(times, test_from, Split(train, validation, test))


def _given_starts(times: Times, cuts: Sequence[object]) -> np.ndarray:
    """Parses the two cuts as dates or as numbers, whichever the times are."""
    import pandas as pd  # slow to import

    given = pd.Series([str(cut) for cut in cuts])
    starts = days(given) if times.are_dates else np.asarray(pd.to_numeric(given, errors="coerce"))
    if len(starts) != 2 or not starts[0] < starts[1]:
        example = "2023-01-01,2024-01-01" if times.are_dates else "2023,2024"
        raise InputError(
            f"--time-cuts needs the start of validation and the later one of testing, as in "
            f"{example}; not {','.join(given)}."
        )
    return starts


def _default_starts(times: Times, labelled: np.ndarray) -> np.ndarray:
    """Returns the cuts nearest to 60% and 80% of the labelled nodes. One time is never divided."""
    distinct, counts = np.unique(times.values[labelled], return_counts=True)
    if len(distinct) < 3:
        raise InputError(
            f"{times.where}: {times.name} has {counted(len(distinct), 'different time')} among the "
            "labelled nodes, but training, validation and testing need one each."
        )
    before = (np.cumsum(counts) - counts) / counts.sum()
    first, second = (int(np.abs(before - share).argmin()) for share in _SHARES_BEFORE)
    second = max(second, 2)
    return distinct[[min(max(first, 1), second - 1), second]]
