"""A predictor beside a graph in Python's containers, under the same random requests."""

import concurrent.futures
import functools
import itertools
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler import serving
from tests import toy
from tests.serving.reference import Reference, corrected, users_model

SLOW = pytest.mark.slow


def hardened(name, reference):
    graph, task = reference.graph(), "link" if reference.two_kinds else "multiclass"
    if name == "stored":
        outputs = toy.features(graph.num_nodes, 1, width=3)
        outputs[5] = np.nan
        model, params = jf.adapters.from_outputs(outputs, task=task)
        return model, jf.fit_backfill(model, params, graph, ridge=1.0, strength=2.0)[0]
    if name == "own":
        model, params = users_model(graph)
    else:
        model, params = toy.FIVE[name], toy.random_params(toy.FIVE[name])
    return model, corrected(model, params, graph, task)


def ask(predictor, reference, keys):
    ids, kinds = reference.naming(keys)
    return predictor.predict(ids, is_item=kinds)


@pytest.mark.parametrize(
    ("name", "screened", "sparse", "shape"),
    [
        pytest.param("gcn", True, True, {"values": "weights", "named": True}, marks=SLOW),
        ("stored", True, False, {"two_kinds": True, "named": True}),
        pytest.param(
            "own",
            True,
            False,
            {"values": "edge_data", "directed": True, "repeats": True},
            marks=SLOW,
        ),
        pytest.param("sage", False, False, {"values": "weights", "directed": True}, marks=SLOW),
        pytest.param("sgc", False, False, {"repeats": True}, marks=SLOW),
        pytest.param("gat", True, True, {"directed": True}, marks=SLOW),
        pytest.param("gin", False, True, {"two_kinds": True}, marks=SLOW),
        pytest.param("stored", False, True, {}, marks=SLOW),
        pytest.param("own", False, True, {"values": "edge_data", "two_kinds": True}, marks=SLOW),
    ],
)
def test_random_requests_give_the_whole_graphs_result(name, screened, sparse, shape, tmp_path):
    reference = Reference(**shape)
    model, params = hardened(name, reference)
    if screened:
        params, report = jf.fit_screen(model, params, reference.graph())
        assert report.is_active
    predictor = reference.predictor(model, params, sparse_features=sparse)
    assert predictor.directed == reference.directed
    stores, verdicts = [], set()
    for step in range(60):
        method, arguments = reference.request()
        for _ in range(1 + step % 2):
            getattr(predictor, method)(**arguments)
        if step == 45:
            predictor.save(tmp_path / "live")
            predictor = jf.Predictor.load(tmp_path / "live", model=model if name == "own" else None)
        whole, keys = reference.outputs(model, params), list(reference.nodes)
        assert len(predictor) == len(keys)
        toy.assert_close(ask(predictor, reference, keys), whole)
        toy.assert_close(ask(predictor, reference, keys[-1:]), whole[-1:])
        stores.append(store := predictor._live.store)
        verdicts.add(store.screening and store.screening.is_kept.tobytes())
    assert len(set(stores[:45])) > 1, "it was never compacted"
    assert len(verdicts) > 2 * screened


def state_of(predictor):
    """All that is stored, and what the model makes of it."""
    contents, ids, naming, _ = predictor._present().snapshot()
    outputs = predictor.predict(ids)
    return naming, ids.tolist(), [a.tobytes() for a in jax.tree.leaves((contents[1:], outputs))]


def interrupted(call, line):
    """As Ctrl-C or an alarm would, before this line of those that it runs. False if it ended."""
    lines, folder = itertools.count(), str(Path(serving.__file__).parent)

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        # Python handles no signal between a `with` block and a lock's release, but it does trace.
        if not name.startswith(folder) or name.endswith("predictor.py"):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(earlier)
    return False


@SLOW
def test_an_interrupted_request_leaves_no_trace():
    reference = Reference(values="weights", named=True)
    model, params = hardened("gcn", reference)
    params, _ = jf.fit_screen(model, params, reference.graph())
    predictor, calm = (reference.predictor(model, params, sparse_features=True) for _ in range(2))
    pairs, gone = ([(node, f"n{k}") for k in range(80)] for node in ("new", "n0"))
    given = {"ids": ["n1", "n2", "new"], "weights": np.ones(80), "remove_edges": gone}
    for request in (
        lambda own: own.update(toy.features(3), pairs, **given),
        lambda own: own.remove([f"n{k}" for k in range(10, 35)]),  # which compacts
    ):
        before = state_of(calm)
        request(calm)
        for line in itertools.count(0, 3):
            stopped = interrupted(functools.partial(request, predictor), line)
            interrupted(predictor.__len__, line % 40)  # while it is taken back
            if not stopped or state_of(predictor) != before:
                break
        assert line > 200
        assert state_of(predictor) == state_of(calm) != before


def test_threads_see_whole_updates_and_lose_none(tmp_path):
    model, ring = toy.FIVE["gcn"], toy.ring(70)
    predictor, watched = jf.Predictor(model, toy.random_params(model), ring), [0, 5, 10]
    rows, links, states = toy.features(2, 1), [[(0, 5), (0, 10)], [(5, 10)]], []

    def switch(side):
        predictor.update(rows[side : side + 1], links[side], ids=[0], remove_edges=links[1 - side])

    for side in (0, 1):
        switch(side)
        states.append(predictor.predict(watched))
    start = threading.Barrier(4)

    def work(thread):
        start.wait()
        new = {}
        for step in range(25):
            switch((thread + step) % 2)
            row = np.full((1, 6), thread + step / 100, np.float32)
            new[predictor.add(row)[0]] = row[0]
            found = predictor.predict(watched)
            assert min(abs(found - state).max() for state in states) < 1e-5
        predictor.save(tmp_path / "live")
        return new

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            new = {k: v for part in pool.map(work, range(4)) for k, v in part.items()}
    finally:
        sys.setswitchinterval(interval)
    assert sorted(new) == list(range(70, 170))
    graph, _ = jf.Predictor.load(tmp_path / "live").graph()
    toy.assert_same(np.asarray(graph.nodes)[list(new)], np.stack(list(new.values())))


def test_what_is_stored_follows_the_present_size():
    model, ring = toy.FIVE["gcn"], toy.ring(70)
    predictor = jf.Predictor(
        model, toy.random_params(model), jf.prepare(ring, sparse_features=True)
    )

    def stored(held, seen):
        """The entries of all arrays and dicts that can be reached from it."""
        if id(held) in seen or isinstance(held, type | jax.Array):
            return 0
        seen.add(id(held))
        if isinstance(held, np.ndarray | dict):
            return held.size if isinstance(held, np.ndarray) else len(held)
        parts = held if isinstance(held, list | tuple) else getattr(held, "__dict__", {}).values()
        return sum(stored(part, seen) for part in parts)

    first = stored(predictor._live, set())
    for _ in range(30):
        ids = predictor.num_nodes + np.arange(50)
        predictor.add(toy.features(50), np.c_[ids, ids % 70])
        assert stored(predictor._live, set()) > 1.4 * first
        predictor.remove(ids)
    assert stored(predictor._live, set()) < 1.1 * first
    predictor.remove(range(70))
    assert stored(predictor._live, set()) < 0.05 * first
    assert predictor.add(ring.nodes[:1]).tolist() == [1570]


@pytest.mark.parametrize("two_kinds", [True, pytest.param(False, marks=SLOW)])
def test_proposals_are_the_best_among_all_that_are_not_linked(two_kinds):
    reference = Reference(two_kinds=two_kinds, named=True)
    model, params = jf.adapters.from_outputs(toy.features(84, 1, 3) + 0.01, task="link")
    predictor = reference.predictor(model, params)
    for _ in range(12):
        method, arguments = reference.request()
        getattr(predictor, method)(**arguments)
        outputs = dict(
            zip(reference.nodes, np.float64(reference.outputs(model, params)), strict=True)
        )
        for keys in (reference.some_nodes(3), reference.some_nodes(3)):
            ids, kinds = reference.naming(keys)
            for key, *found in zip(keys, *predictor.propose(ids, 100, is_item=kinds), strict=True):
                scores = {
                    other[1]: outputs[key] @ row
                    for other, row in outputs.items()
                    if other != key and (key, other) not in reference.edges
                    if not two_kinds or other[0] != key[0]
                }
                (targets, rest), (best, _) = (np.split(part, [len(scores)]) for part in found)
                assert (set(targets), set(rest)) == (set(scores), {None})
                toy.assert_close(best, np.sort(list(scores.values()))[::-1])
                toy.assert_close(best, np.array([scores[target] for target in targets]))
