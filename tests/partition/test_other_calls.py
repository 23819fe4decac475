"""Calls that know little or nothing of partitions."""

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.models import GAT, GCN
from tests import toy
from tests.partition.cases import KEY, LABELS, NODES, PLAIN, SPLIT, graphs, on_both

pytestmark = pytest.mark.slow
MODEL = GCN((8,), toy.CLASSES)
PARAMS = {**toy.random_params(MODEL), "task": {"multiclass": {}}}


def test_the_pure_steps_under_the_callers_jit():
    @jax.jit
    def steps(graph, train):
        buffered = toy.randomised(jf.with_zero_buffer(MODEL, PARAMS, graph))
        loss = jf.buffer_loss(MODEL, buffered, graph, train, key=KEY)
        thinned = jf.drop_edges(graph.without_nodes(~train), 0.5, key=KEY)
        return loss, jf.filler_step(MODEL, PARAMS, graph, local=True), thinned.degree

    on_both(lambda graph: steps(graph, SPLIT.train), 1e-3)


def test_a_table_of_stored_outputs():
    table = np.float32(3 * np.eye(3)[LABELS] - 1)
    table[SPLIT.test] = np.nan
    model, params = jf.adapters.from_outputs(table, task="multiclass")

    def harden(graph):
        hardened, report = jf.harden(model, params, graph, LABELS, SPLIT)
        return model.apply(hardened, graph), report.candidates

    on_both(harden, 1e-3)


def test_a_predictor():
    on_both(lambda graph: jf.Predictor(MODEL, PARAMS, graph).predict(np.arange(9)))


@pytest.mark.parametrize("has_edges", [False, True])
def test_a_part_without_nodes(has_edges):
    plain = PLAIN if has_edges else toy.graph_of([], [], PLAIN.nodes)
    model = GAT((4,), 3, heads=2, dtype="bfloat16")
    params, parts = toy.random_params(model), jf.partition(plain, jax.devices(), owners=LABELS)
    toy.assert_close(model.apply(params, parts), model.apply(params, plain), 2e-2)
    assert jf.partition(plain, jax.devices()).num_nodes == NODES


def test_an_attached_model_that_reads_the_edges_is_refused():
    def sums(graph, h):
        return jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))

    def forward(params, graph):
        return jf.adapters.site("sums", sums)(graph, graph.nodes) @ params["kernel"]

    whole, parts = graphs()
    params = {"kernel": np.ones((6, 3), np.float32)}
    model, params = jf.adapters.from_apply(forward, params, whole)
    with pytest.raises(jf.InputError, match="built-in model"):
        jf.fit_backfill(model, params, parts, task="multiclass")
