"""No device's program has an array of the whole graph's size, and no host reads all its edges."""

import math
import re
from unittest import mock

import jax
import numpy as np
import pytest

import jax_filler as jf
from benchmarks.partition.programs import Program, all_gathers, axes, caught
from jax_filler.graph import Partitioned
from jax_filler.models import GAT, GCN, GIN
from tests import toy
from tests.partition.cases import KEY, LABELS, SPLIT, graphs, plain

NODES = 5003  # enough for the kernels of tall products, and more than backfill's probes
MODEL = GCN((8,), 3)


@pytest.fixture(scope="module")
def problem():
    graph, labels = plain(nodes=NODES)
    split = jf.Split(*(np.arange(NODES) % 3 == part for part in range(3)))
    return graph, labels, split


def whole_sizes(program, graph):
    """Those that one device's compiled program has, and its text."""
    text, parts = program.lower().compile().as_text(), graph.parts
    sizes = {parts.num_nodes, parts.index.nnz, *parts.whole_size}
    return axes(text) & sizes, text


PARAMS = {**toy.random_params(MODEL), "task": {"multiclass": {}}}
CALLS = {
    "train": lambda *problem: jf.train(GAT((8,), 3, heads=2), *problem, key=KEY),
    "buffer": lambda *problem: jf.fit_buffer(MODEL, PARAMS, *problem, key=KEY),
    "filler": lambda graph, *_: jf.fit_filler(MODEL, PARAMS, graph, local=True, expect="new-nodes"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_sparse"), [("train", False), ("buffer", True), ("filler", False), ("filler", True)]
)
def test_a_fit_holds_nothing_of_the_whole_size_and_runs_the_kernels(problem, name, is_sparse):
    graph = jf.partition(problem[0], jax.devices(), sparse_features=is_sparse)
    sizes, text = whole_sizes(caught(lambda: CALLS[name](graph, *problem[1:])), graph)
    assert (sizes, all_gathers(text)) == (set(), 0), re.findall(".* all-gather.*", text)
    assert ("spmm" in text and "custom-call(" in text) or not jf.ops.native_available()


@pytest.mark.slow
def test_a_tpus_back_end_lowers_for_it_and_divides_as_well(problem):
    graph = jf.partition(problem[0], jax.devices(), backend="bucketed")
    program = caught(lambda: jf.train(MODEL, graph, *problem[1:], key=KEY))
    assert "all_to_all" in program.lower("tpu").as_text()
    sizes, text = whole_sizes(program, graph)
    assert (sizes, all_gathers(text)) == (set(), 0)


@pytest.mark.slow
def test_nor_does_a_pass_with_all_corrections_on_dropped_edges(problem):
    whole, graph = jf.prepare(problem[0]), jf.partition(problem[0], jax.devices())
    params, _ = jf.fit_screen(MODEL, jf.with_zero_filler(MODEL, PARAMS, whole), whole)
    run = jax.jit(lambda p, parts: MODEL.apply(p, jf.drop_edges(parts, 0.5, key=KEY)))
    sizes, text = whole_sizes(Program(run, (params, graph.parts), {}), graph)
    assert (sizes, all_gathers(text)) == (set(), 0)


def test_the_check_sees_a_gather(problem):
    graph = jf.partition(problem[0], jax.devices())
    by_hand = jax.jit(lambda parts: parts.nodes[parts.index.cols])
    sizes, text = whole_sizes(Program(by_hand, (graph.parts,), {}), graph)
    assert sizes
    assert all_gathers(text)


@pytest.mark.parametrize(
    "model", [GCN((48,), 3), GAT((48,), 3), GIN((48,), 3)], ids=["gcn", "gat", "gin"]
)
def test_only_the_narrower_side_of_a_layer_travels(model):
    traced = jax.jit(model.apply).trace(toy.random_params(model), graphs()[1].parts)
    sent = re.findall(r"\w+\[([\d,]+)\] = all_to_all", str(traced.jaxpr))
    widths = {math.prod(map(int, shape.split(",")[2:])) for shape in sent}
    assert 6 <= max(widths) <= 8, widths  # the features, or a score for each head


@pytest.mark.slow
def test_the_usual_calls_put_together_neither_edges_nor_features():
    problem = jf.partition(graphs()[0], jax.devices()), LABELS, SPLIT
    refusals = dict.fromkeys(
        ("collect_slots", "_collect_features"), mock.Mock(side_effect=KeyError)
    )
    with mock.patch.multiple(Partitioned, **refusals):
        params, _ = jf.train(MODEL, *problem, key=KEY, max_epochs=20)
        params, report = jf.harden(MODEL, params, *problem)
        jf.evaluate(lambda graph: MODEL.apply(params, graph), *problem, key=KEY)
        assert not report.notes
        with pytest.raises(KeyError):
            problem[0].to_graphs_tuple()
