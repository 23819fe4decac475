"""A graph's times travel with it, and let any nodes arrive as they did."""

from dataclasses import replace
from pathlib import Path

import jax
import jraph
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.evaluation.scenarios import as_arrived
from jax_filler.graph import past_only
from jax_filler.graph.periods import times_of, with_times
from tests import toy

KEY, YEARS = jax.random.key(0), Path(__file__).parent / "samples" / "years"
ARRAYS = dict(np.load(YEARS / "papers.npz"))
MASKS = ("train_mask", "val_mask", "test_mask")
FORMS = {
    "plain": lambda graph: graph,
    "prepared": jf.prepare,
    "parts": lambda graph: jf.partition(graph, jax.devices()[:2]),
}


def saved(folder, without=(), **changes):
    arrays = {name: array for name, array in (ARRAYS | changes).items() if name not in without}
    np.savez(folder / "papers.npz", **arrays)
    return folder / "papers.npz"


def assert_same_graph(found, expected):
    toy.assert_same(toy.adjacency(found), toy.adjacency(expected))
    assert replace(found.globals, schema=None) == replace(expected.globals, schema=None)


def random_times(seed):
    """A graph, its nodes' times and its edges'. A third of the edges come after both ends."""
    graph, rng = toy.random_graph(seed, nodes=30, edges=160), np.random.default_rng(seed)
    node_time = 10 * rng.integers(8, size=30)
    delays = np.triu(rng.choice([0, 0, 0, 0, 3, 25], (30, 30)))
    ends = graph.senders, graph.receivers
    return graph, node_time, np.maximum(*node_time[np.stack(ends)]) + (delays + delays.T)[ends]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("is_timed_first", [False, True])
def test_new_nodes_hear_what_was_there_when_they_came(form, is_timed_first):
    graph, node_time, edge_time = random_times(0)
    if is_timed_first:
        timed = FORMS[form](with_times(graph, node_time, edge_time))
    else:
        timed = with_times(FORMS[form](graph), node_time, edge_time)
    new, expected = node_time >= 50, np.zeros((30, 30))
    for sender, receiver, came in zip(graph.senders, graph.receivers, edge_time, strict=True):
        if new[receiver]:
            expected[receiver, sender] = came == node_time[receiver]
        else:
            expected[receiver, sender] = came < 50
    stage = as_arrived(timed, new, key=KEY)
    toy.assert_same(toy.adjacency(stage.graph_at(0.0)), expected)
    toy.assert_same(toy.adjacency(stage.graph_at(1.0)), expected * ~new[:, None])
    toy.assert_same(stage.training_graph.node_mask, ~new)
    toy.assert_same(times_of(stage.training_graph), np.unique(node_time, return_inverse=True)[1])


@pytest.mark.parametrize("seed", range(4))
def test_nothing_that_came_later_reaches_a_new_node(seed):
    graph, node_time, edge_time = random_times(seed)
    new, model = (node_time >= 30) & (np.arange(30) % 2 == 0), jf.models.GCN((4,), 3)

    def outputs(until):
        kept = edge_time <= until
        nodes = graph.nodes * (node_time <= until)[:, None]
        earlier = toy.graph_of(graph.senders[kept], graph.receivers[kept], nodes)
        timed = jf.prepare(with_times(earlier, node_time, edge_time[kept]), sparse_features=False)
        arrived = as_arrived(timed, new, key=KEY).graph_at(0.0)
        return np.asarray(predict(model, toy.random_params(model), arrived))

    assert (new & (node_time <= 50)).any()
    toy.assert_close(*(outputs(until)[new & (node_time <= 50)] for until in (50, 1000)))


def test_graphs_with_other_times_share_their_programs():
    graph, node_time, _ = random_times(0)
    first, second = (jf.prepare(with_times(graph, times)) for times in (node_time, -node_time))
    assert jax.tree.structure(first) == jax.tree.structure(second)
    assert (times_of(graph), as_arrived(graph, node_time > 0, key=KEY)) == (None, None)


def test_times_survive_padding_and_wrong_edges():
    graph, node_time, edge_time = random_times(0)
    timed = with_times(graph, node_time, edge_time)
    padded = jf.prepare(jraph.pad_with_graphs(timed, 40, 200), padded=True)
    toy.assert_same(times_of(padded)[:30], times_of(timed))
    toy.assert_same(times_of(jf.add_edges(timed, 0.5, key=KEY).to_graphs_tuple()), times_of(timed))


@pytest.mark.parametrize("form", FORMS)
def test_the_past_keeps_its_times(form, tmp_path):
    order = np.random.default_rng(0).permutation(200)
    shuffled = {name: ARRAYS[name][order] for name in ("x", "y", "node_time", *MASKS)}
    ends, years = np.argsort(order)[ARRAYS["edge_index"]], shuffled["node_time"]
    data = jf.datasets.load(saved(tmp_path, **shuffled, edge_index=ends))
    past, _, split = past_only(FORMS[form](data.graph), data.labels, data.split)
    toy.assert_same(times_of(past), years[years < 2008] - 2000)
    expected = np.zeros((200, 200))
    for senders, receivers in (ends, ends[::-1]):
        is_there = ARRAYS["edge_time"] <= np.maximum(years[receivers], 2005)
        expected[receivers[is_there], senders[is_there]] = 1
    found = toy.adjacency(as_arrived(past, split.validation, key=KEY).graph_at(0.0))
    toy.assert_same(found, expected[years < 2008][:, years < 2008])


@pytest.mark.parametrize("without", [(), MASKS], ids=["masks", "no masks"])
@pytest.mark.parametrize("as_dates", [False, True])
def test_an_npz_is_split_as_its_tables_are(tmp_path, without, as_dates):
    dates = {name: (ARRAYS[name] - 1970).astype("M8[Y]") for name in ("node_time", "edge_time")}
    found = jf.datasets.load(saved(tmp_path, without, **dates if as_dates else {}))
    expected = jf.datasets.load(YEARS, time="year")
    assert_same_graph(found.graph, expected.graph)
    toy.assert_same((found.split, found.arrival), (expected.split, expected.arrival))


def test_another_array_is_a_time_only_if_it_is_named(tmp_path):
    path = saved(tmp_path, ("node_time", "edge_time"), year=ARRAYS["node_time"])
    assert jf.datasets.load(path).arrival is None
    assert jf.datasets.load(path, time="year").arrival.max() == 2
    assert jf.datasets.load(path, time="year", time_cuts=(2003, 2005)).split.test.sum() == 100
    assert jf.datasets.load(saved(tmp_path), ignore="node_time").arrival is None
    assert jf.datasets.load(saved(tmp_path), task="link").arrival is None


def test_masks_against_the_times_decide_unless_the_time_is_named(tmp_path):
    path = saved(tmp_path, train_mask=ARRAYS["test_mask"], test_mask=ARRAYS["train_mask"])
    by_masks, by_time = jf.datasets.load(path), jf.datasets.load(path, time="node_time")
    assert times_of(by_masks.graph) is None
    assert "The masks decide" in by_masks.notes[0]
    toy.assert_same(by_time.split.test, ARRAYS["test_mask"])


def test_masks_cut_within_a_year_or_without_validation_keep_the_test_period_out(tmp_path):
    nodes = np.arange(200)
    path = saved(tmp_path, ("val_mask",), train_mask=nodes < 170, test_mask=nodes >= 170)
    expected = jf.Split(nodes < 120, (nodes >= 120) & (nodes < 160), nodes >= 170)
    toy.assert_same(jf.datasets.load(path).split, expected)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"node_time": np.arange(3)}, {}, "for each of 200 nodes"),
        ({"node_time": np.full(200, np.nan)}, {}, "no time for node 0"),
        ({"edge_time": np.full(400, "May")}, {}, "for each of 400 edges"),
        ({"edge_time": np.zeros(400, "M8[D]")}, {}, "do not fit those of the nodes"),
        ({"year": np.arange(200)}, {"time": "year"}, "--ignore-columns node_time"),
        ({}, {"ignore": "nodetime"}, "no array 'nodetime'"),
    ],
)
def test_wrong_times_are_named(tmp_path, changes, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.datasets.load(saved(tmp_path, **changes), **options)


def test_a_pyg_data_is_split_as_its_arrays_are():
    torch, pyg = pytest.importorskip("torch"), pytest.importorskip("torch_geometric")
    tensors = {name: torch.tensor(array) for name, array in ARRAYS.items()}
    data = pyg.data.Data(time=tensors.pop("node_time"), **tensors)
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    data.edge_time = data.edge_time.repeat(2)
    found, expected = jf.adapters.graph_from_pyg(data), jf.datasets.load(YEARS / "papers.npz").graph
    toy.assert_same(toy.adjacency(found) > 0, toy.adjacency(expected) > 0)
    assert found.globals.later == expected.globals.later
    assert jf.adapters.graph_from_pyg(data, time=None).n_edge[0] == 800

    data.train_mask, data.test_mask = data.test_mask, data.train_mask
    with pytest.warns(UserWarning, match="times are left out"):
        assert times_of(jf.adapters.graph_from_pyg(data)) is None
    del data.test_mask
    untested = jf.adapters.graph_from_pyg(data)
    assert (untested.n_edge[0], times_of(untested).max()) == (800, 9)
