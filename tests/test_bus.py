"""What would cross the bus to an accelerator, and that its path gives the CPU's results."""

import functools

import jax
import numpy as np
import pytest

import jax_filler as jf
from benchmarks.like_device import counting_the_bus
from benchmarks.speed.inputs import Size, generate
from tests import toy

pytestmark = pytest.mark.slow
KEY, NODES, CLASSES = jax.random.key(0), 8000, 32
ONE_OUTPUT = 4 * NODES * CLASSES  # bytes; the features have four times as many


@pytest.fixture(scope="module")
def trained():
    data = generate(Size(NODES, 50_000, 4 * CLASSES, CLASSES, 1.0))
    graph, model = jf.prepare(data.graph), jf.models.GCN((16,), CLASSES)
    params, _ = jf.train(model, graph, data.labels, data.split, key=KEY, max_epochs=30)
    return model, params, graph, data


def test_the_count_sees_each_way_across():
    double, rows = jax.jit(lambda rows: 2 * rows), np.ones((100, 10), np.float32)
    double(rows)  # Calls after the first would take JAX's fast path.
    with counting_the_bus() as traffic:
        np.asarray(double(rows))
        double(rows)
        jax.device_put(rows[:50])
        double(jax.numpy.asarray(rows)).tolist()
    assert sorted(traffic.up) == [2000, 4000, 4000, 4000]
    assert traffic.down == [4000, 4000]


def test_shifts_and_scores_stay_on_the_device(trained):
    model, params, graph, data = trained
    predict = functools.partial(jax.jit(model.apply), params)

    def work():
        table = jf.evaluate(predict, graph, data.labels, data.split, key=KEY, prepared=True)
        return table, graph.without_nodes(np.arange(NODES) % 10 == 0).degree

    expected = work()
    with counting_the_bus() as traffic:
        found = work()
    assert traffic.total < ONE_OUTPUT / 2
    np.testing.assert_array_equal(found[1], expected[1])
    numbers = (table.select_dtypes("number").to_numpy() for table, _ in (found, expected))
    np.testing.assert_allclose(*numbers, atol=1e-5)


def test_harden_moves_no_outputs_and_fits_what_a_cpu_does(trained):
    model, params, graph, data = trained
    harden = functools.partial(jf.harden, model, params, graph, data.labels, data.split)
    expected, _ = harden()
    with counting_the_bus() as traffic:
        found, _ = harden()
    assert max(traffic.up + traffic.down) < 0.6 * ONE_OUTPUT  # The landmarks are the largest.
    assert traffic.total < 4 * ONE_OUTPUT
    alone = graph.without_edges()
    toy.assert_close(*(jax.nn.softmax(model.apply(p, alone)) for p in (found, expected)), 0.02)
