"""A split by time: what is read. tests/test_time_split.py shows that no fit sees the future."""

import numpy as np
import pandas as pd
import pytest

from jax_filler.datasets import from_tables
from jax_filler.errors import InputError

ROWS = np.arange(30)
DAYS = pd.date_range("2024-01-01", periods=30)
NODES = pd.DataFrame({"id": ROWS, "label": ROWS % 2, "size": ROWS / 10, "day": DAYS})
EDGES = pd.DataFrame({"source": ROWS[:-1], "target": ROWS[1:]})
# Each edge came with its later node, but for the first, and for one of the test period.
EDGE_DAYS = np.r_[24, ROWS[2:27], 29, ROWS[28:]]
ON_TIME = [sender for sender in range(29) if sender not in (0, 26)]


def test_the_periods():
    data = from_tables(NODES, EDGES, time="day")
    assert [np.flatnonzero(mask)[0] for mask in data.split] == [0, 18, 24]
    assert (data.arrival.tolist(), data.feature_names) == ([0] * 24 + [1, 2, 3, 4, 5, 6], ("size",))
    edges = set(zip(data.graph.senders.tolist(), data.graph.receivers.tolist(), strict=True))
    assert edges == {(n, n + 1) for n in range(29)} | {(n + 1, n) for n in range(23)}
    data = from_tables(NODES, EDGES, time="day", time_cuts=["2024-01-11", "2024-01-16"])
    assert [mask.sum() for mask in data.split] == [10, 5, 15]


@pytest.mark.parametrize("name", ["day", "timestamp", "x"])
@pytest.mark.parametrize("form", [None, "%d %b %Y"])
def test_late_edges_are_dropped_whatever_their_dates_are_called(name, form):
    dates = DAYS[EDGE_DAYS].strftime(form) if form else DAYS[EDGE_DAYS]
    data = from_tables(NODES, EDGES.assign(**{name: dates}, fee=3), time="day", directed=True)
    assert data.graph.senders.tolist() == ON_TIME


@pytest.mark.parametrize(
    ("node_times", "columns"),
    [
        (ROWS, {"x": EDGE_DAYS}),
        (ROWS, {"x": DAYS[EDGE_DAYS]}),
        (DAYS, {"x": 1.7e9 + 86_400 * EDGE_DAYS}),
        (DAYS, {"x": 1.7e12 + EDGE_DAYS}),
        (DAYS, {"x": 20240101 + EDGE_DAYS}),
        (DAYS, {"x": 2024}),
        (DAYS, {"week": 3}),
        (DAYS, {"x": DAYS[EDGE_DAYS], "y": DAYS[0]}),
    ],
)
def test_a_column_that_may_date_the_edges_must_be_named_or_ignored(node_times, columns):
    tables = NODES.assign(day=node_times), EDGES.assign(**columns)
    with pytest.raises(InputError, match=f"may date its edges in '{next(iter(columns))}'"):
        from_tables(*tables, time="day")
    assert from_tables(*tables, time="day", ignore=list(columns), directed=True).graph.n_edge == 29


def test_the_named_column_dates_the_edges():
    nodes, edges = NODES.assign(day=ROWS), EDGES.assign(x=EDGE_DAYS, y=1e9, z=DAYS[0])
    data = from_tables(nodes, edges, time="day", edge_time="x", directed=True)
    assert data.graph.senders.tolist() == ON_TIME
    for other_unit in "yz":
        with pytest.raises(InputError, match="do not fit those of the nodes"):
            from_tables(nodes, edges, time="day", edge_time=other_unit)


@pytest.mark.parametrize(("known", "last_label", "tested"), [("bcd", 3, 6), ("bc", -1, 5)])
def test_a_class_of_the_test_period_alone_gets_no_output(known, last_label, tested):
    labels = [known[row % len(known)] for row in range(29)] + ["a"]
    data = from_tables(NODES.assign(label=labels), EDGES, time="day")
    assert (data.class_names, data.num_classes) == (tuple(known), len(known))
    assert (data.labels[-1], data.split.test.sum()) == (last_label, tested)


@pytest.mark.parametrize(("past", "last"), [(["yes", "no", "no"], "maybe"), (["1%", "5%"], "7")])
def test_a_late_cell_does_not_change_what_a_column_is(past, last):
    with pytest.raises(InputError, match=r"row 30, column 'f'"):
        from_tables(NODES.assign(f=[*(past * 15)[:29], last]), EDGES, time="day")


def test_ignoring_a_column_of_the_nodes_keeps_the_edges_dates_of_that_name():
    tables = NODES.assign(made=DAYS), EDGES.assign(made=DAYS[EDGE_DAYS])
    data = from_tables(*tables, time="day", ignore="made", directed=True)
    assert (data.feature_names, data.graph.senders.tolist()) == (("size",), ON_TIME)
