"""What training does differently on an accelerator, tried on a CPU that poses as one."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.ops.backends import PLATFORMS
from jax_filler.training import driver, memory
from jax_filler.training.placement import group_size
from tests import toy

MODEL, KEYS = toy.FIVE["gcn"], jax.random.split(jax.random.key(0), 4)
OPTIONS = {"learning_rate": 0.05, "max_epochs": 30, "patience": 3}
GRAPH, LABELS, SPLIT = toy.problem()


@pytest.fixture
def pose(monkeypatch):
    return lambda **traits: monkeypatch.setitem(
        PLATFORMS, "cpu", PLATFORMS["cpu"]._replace(**traits)
    )


def test_seeds_are_cut_into_equal_groups_that_fit(pose):
    assert (group_size(10, 2, None), group_size(10, 2, 3), group_size(3, 2, 9)) == (2, 6, 4)
    pose(is_accelerator=True)
    sizes = [group_size(10, 1, None, lambda n, f=free: 100 * n / f) for free in (1, 250, 900, 5000)]
    assert sizes == [1, 2, 5, 10]


def test_groups_go_by_the_compiled_programs_memory(pose, monkeypatch):
    def groups(free):
        monkeypatch.setattr(memory, "free_bytes", lambda: free)
        sizes.clear()
        jf.train(MODEL, GRAPH, LABELS, SPLIT, key=KEYS, **OPTIONS)
        return sizes.copy()

    pose(is_accelerator=True)
    sizes, planned, run, measure = [], [], driver.run_group, memory.compiled_bytes
    monkeypatch.setattr(
        driver, "run_group", lambda *given: sizes.append(given[3].size) or run(*given)
    )
    monkeypatch.setattr(
        memory, "compiled_bytes", lambda p: planned.append(measure(p)) or planned[-1]
    )
    assert groups(10**12) == [4]
    assert groups(planned[0]) == [2, 2]


def test_a_program_that_the_compiler_refuses_does_not_fit():
    def refuse():
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in hbm")

    assert memory.share_of(SimpleNamespace(compile=refuse), 10**12) > 1


@pytest.mark.parametrize("key", [KEYS[0], KEYS], ids=["one seed", "vmapped"])
def test_looking_less_often_whether_to_stop_changes_nothing(pose, key):
    expected = jf.train(MODEL, GRAPH, LABELS, SPLIT, key=key, parallel_seeds=4, **OPTIONS)
    pose(loop_stride=8)
    found = jf.train(MODEL, GRAPH, LABELS, SPLIT, key=key, parallel_seeds=4, **OPTIONS)
    assert (found[1].epochs % 8 != 7).any()
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), found, expected)


@pytest.mark.parametrize("scenario", ["new-nodes", "restoration"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.slow
def test_seeds_with_graphs_of_their_own_train_together_as_they_do_apart(scenario, sparse):
    whole, keys = jf.prepare(GRAPH.to_graphs_tuple(), sparse_features=sparse), KEYS[:2]
    graphs = [jf.stage(scenario, whole, SPLIT.test, key=key).training_graph for key in keys]
    apart = [
        jf.train(MODEL, graph, LABELS, SPLIT, key=key, **OPTIONS)[0]
        for graph, key in zip(graphs, keys, strict=True)
    ]
    for at_once in (1, 2):
        together, _ = jf.train(
            MODEL, graphs, LABELS, SPLIT, key=keys, parallel_seeds=at_once, **OPTIONS
        )
        toy.assert_close(together, toy.stacked(apart))


def test_graphs_that_are_not_masks_of_one_are_refused():
    plain = GRAPH.to_graphs_tuple()
    other = plain._replace(senders=np.roll(plain.senders, 1))
    with pytest.raises(jf.InputError, match="must come from one prepared graph"):
        jf.train(MODEL, [GRAPH, other], LABELS, SPLIT, key=KEYS[:2])
    with pytest.raises(jf.InputError, match="needs a batch of as many keys"):
        jf.train(MODEL, [GRAPH, GRAPH], LABELS, SPLIT, key=KEYS)
