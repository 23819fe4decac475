"""The screen: its verdict against float64 references, its effect, and `harden` with it."""

import dataclasses
import functools

import jax
import jraph
import numpy as np
import pytest
import scipy.sparse
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score

import jax_filler as jf
from jax_filler import core
from jax_filler.graph.row_blocks import RowBlocks
from jax_filler.methods import screen
from jax_filler.methods.harden import repeat
from jax_filler.models import SAGE
from tests import toy

KEY, COUNT = jax.random.key(0), 600
NODES = np.arange(COUNT)
LABELS, SPLIT = NODES % 6, jf.Split(NODES < 60, (NODES >= 60) & (NODES < 300), NODES >= 300)
MODEL = SAGE((8,), 6, dropout=0.0)


def graph_with(chance, features):
    high, low = np.nonzero(np.tril(np.random.default_rng(0).random((COUNT, COUNT)) < chance, -1))
    return toy.graph_of(np.r_[high, low], np.r_[low, high], features)


@functools.cache
def problem(alike=True):
    """A model that takes its neighbours' mean. Edges join a class, or else any two nodes."""
    features = np.float32(0.25 * np.random.default_rng(1).normal(size=(COUNT, 6)))
    chance = 0.03 * (LABELS[:, None] == LABELS) if alike else 0.005
    layers = {
        "layer_0": {"kernel": np.eye(6, 8), "self_kernel": np.zeros((6, 8)), "bias": np.zeros(8)},
        "layer_1": {"kernel": np.zeros((8, 6)), "self_kernel": 6 * np.eye(8, 6)},
    }
    layers["layer_1"]["bias"] = np.zeros(6)
    params = {"params": jax.tree.map(np.float32, layers), "task": {"multiclass": {}}}
    return params, jf.prepare(graph_with(chance, features + np.eye(6, dtype="float32")[LABELS]))


@functools.cache
def screened():
    return jf.fit_screen(MODEL, *problem(), backfill=0)[0]


@functools.cache
def noisy(level=1.0):
    return jf.add_edges(problem()[1], level, key=jax.random.key(7), room=1)


def arrays_of(params):
    return jax.device_get(jf.corrections_of(params, "screen")["graph"])


def accuracy(params, graph):
    return (np.argmax(core.predict(MODEL, params, graph), 1) == LABELS)[SPLIT.test].mean()


def reference_grades(arrays, plain):
    """In float64, from the equations."""
    given = jax.tree.map(np.float64, arrays)
    z = (np.float64(plain.nodes) - given["mean"]) @ given["kernel"] + given["bias"]
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    distance = np.sqrt(1 - ((z * given["signs"]) @ z.T)[plain.senders, plain.receivers])
    bins = np.floor((distance - given["nearest"]) * given["grades_per_unit"])
    return 1 + np.clip(bins, 0, screen.GRADES - 2).astype(int)


@pytest.mark.parametrize("level", [0.25, 1.0])
def test_the_share_and_the_probabilities_are_those_of_a_mixture(level):
    arrays, plain = arrays_of(screened()), noisy(level).to_graphs_tuple()
    ratios = np.float64(arrays["ratios"])[reference_grades(arrays, plain)]
    likeliest = minimize_scalar(lambda s: -np.log1p(s * (ratios - 1)).sum(), bounds=(0, 1)).x
    found = jf.suspect_edges(screened(), plain, above=0)
    assert 0 < likeliest - found.share < 0.04
    assert abs(found.share - level / (1 + level)) < 0.05
    wrong = found.share * ratios / (found.share * ratios + 1 - found.share)
    assert np.isclose(found.probabilities, wrong[found.positions], atol=1e-4).mean() > 0.998
    assert (np.diff(found.probabilities) <= 0).all()
    np.testing.assert_array_equal(found.is_dropped, found.probabilities > 0.5)
    np.testing.assert_array_equal(found.senders, plain.senders[found.positions])
    is_added = found.positions >= problem()[1].links.sum()
    assert roc_auc_score(is_added, found.probabilities) > 0.85


def test_a_pass_runs_without_the_suspect_edges_and_an_intact_graph_keeps_all():
    (params, graph), found = problem(), jf.suspect_edges(screened(), noisy())
    kept = noisy().without_links(np.c_[found.senders, found.receivers])
    outputs = jax.jit(MODEL.apply)(screened(), noisy())
    toy.assert_close(outputs, core.predict(MODEL, params, kept))
    assert accuracy(screened(), noisy()) > accuracy(params, noisy()) + 0.1
    for whole in (noisy(0.0), jf.drop_edges(noisy(0.0), 0.75, key=KEY)):
        assert len(jf.suspect_edges(screened(), whole).positions) == 0
    assert jf.suspect_edges(screened(), noisy().without_edges()).share == 0
    assert graph.links.sum() == noisy(0.0).links.sum()


def test_a_node_that_is_left_with_few_edges_gets_backfill():
    both, _ = jf.fit_screen(MODEL, *problem())
    rest, graph = core.with_graph_corrected(both, noisy())
    assert jf.describe_corrections(rest) == "output: backfill with strength 1"
    toy.assert_close(core.predict(MODEL, both, noisy()), core.predict(MODEL, rest, graph))
    emptied = np.asarray((graph.degree == 0) & (noisy().degree > 0))
    assert emptied.sum() >= 5
    with_it, alone = (np.argmax(core.predict(MODEL, p, noisy()), 1) for p in (both, screened()))
    assert (with_it == LABELS)[emptied].mean() > (alone == LABELS)[emptied].mean() + 0.3


def test_the_fit_goes_by_the_data_and_not_by_its_storage_order_or_hidden_nodes():
    rng = np.random.default_rng(0)
    words = rng.random((COUNT, 180)) < np.where(np.arange(180) % 6 == LABELS[:, None], 0.3, 0.02)
    plain = graph_with(0.03 * (LABELS[:, None] == LABELS), np.float32(words))
    order, hidden = rng.permutation(len(plain.senders)), NODES >= 500
    others = np.where(hidden[:, None], 9, plain.nodes).astype(np.float32)
    other = toy.graph_of(plain.senders[order], plain.receivers[order], others)
    graphs = jf.prepare(plain, sparse_features=True), jf.prepare(other, sparse_features=False)
    fits = [jf.fit_screen(MODEL, {}, g.without_nodes(hidden), backfill=0)[0] for g in graphs]
    sparse, dense = (jf.add_edges(graph, 1, key=KEY) for graph in graphs)
    first = jf.suspect_edges(fits[0], sparse, above=0)
    second = jf.suspect_edges(fits[1], jf.prepare(sparse.to_graphs_tuple(), sparse_features=False))
    assert abs(first.share - 0.5) < 0.05
    assert first.share == pytest.approx(second.share, abs=0.003)
    assert len(np.setxor1d(first.positions[first.is_dropped], second.positions)) <= 10
    assert dense.links.sum() == sparse.links.sum()
    arrays = arrays_of(fits[0])
    on_host = screen.profiles(arrays, scipy.sparse.csr_array(plain.nodes))
    toy.assert_close(on_host, screen.profiles(arrays, plain.nodes))


def test_it_learns_edges_between_users_and_items_with_columns_of_their_own():
    is_item, own = NODES >= 240, np.asarray(problem()[1].nodes)
    features = np.c_[own * ~is_item[:, None], own * is_item[:, None]]
    chance = 0.08 * (LABELS[:, None] == LABELS) * (is_item[:, None] != is_item)
    graph = jf.prepare(graph_with(chance, features), is_item=is_item)
    params, report = jf.fit_screen(MODEL, {}, graph, backfill=0)
    assert 0.8 < report.separation < 0.95  # a sixth of the random pairs of the two kinds is alike
    assert jf.suspect_edges(params, graph).share == 0
    assert abs(jf.suspect_edges(params, jf.add_edges(graph, 1, key=KEY)).share - 0.5) < 0.05


@pytest.mark.parametrize("form", ["one column", "beside words", "far from zero", "huge", "tiny"])
def test_it_finds_the_column_that_edges_follow(form):
    rng, place = np.random.default_rng(0), np.linspace(-1, 1, COUNT)[:, None]
    features = {
        "one column": place,
        "beside words": np.c_[rng.random((COUNT, 200)) < 0.02, place],
        "far from zero": np.c_[1e4 + place, np.ones(COUNT), rng.normal(size=COUNT)],
        "huge": 1e25 * place,
        "tiny": 1e-25 * place,
    }[form]
    graph = graph_with(0.2 * (abs(place - place.T) < 0.05), np.float32(features))
    _, report = jf.fit_screen(MODEL, {}, graph, backfill=0)
    assert report.separation > (0.7 if form == "beside words" else 0.8)


@pytest.mark.parametrize(
    "features", [np.zeros((COUNT, 0)), np.zeros((COUNT, 3)), np.ones((COUNT, 3))]
)
def test_features_that_are_absent_or_constant_leave_it_idle(features):
    fitted, report = jf.fit_screen(MODEL, {}, graph_with(0.01, np.float32(features)), backfill=0)
    assert report == jf.ScreenReport(0.5, False)
    assert all(np.isfinite(array).all() for array in arrays_of(fitted).values())


def test_a_node_with_gaps_for_features_keeps_its_edges_among_wrong_ones():
    graph, has_gaps = noisy().to_graphs_tuple(), NODES % 20 == 0
    filled = np.where(has_gaps[:, None], graph.nodes.mean(axis=0), graph.nodes)
    suspects = jf.suspect_edges(screened(), graph._replace(nodes=filled))
    assert suspects.is_dropped.sum() > 1000
    assert not (has_gaps[suspects.senders] | has_gaps[suspects.receivers]).any()


def test_where_features_tell_nothing_of_edges_it_drops_none_and_harden_leaves_it_out():
    params, graph = problem(alike=False)
    fitted, report = jf.fit_screen(MODEL, params, graph, backfill=0, strength=10)
    assert (report.is_active, round(report.separation, 1)) == (False, 0.5)
    assert len(jf.suspect_edges(fitted, jf.add_edges(graph, 1, key=KEY)).positions) == 0
    _, found = jf.harden(MODEL, params, graph, LABELS, SPLIT, expect="noise", methods=["screen"])
    assert list(found.candidates) == ["no repair"]
    assert "screen was left out" in str(found)


def test_harden_serves_several_shifts_with_one_repair_and_its_estimates_hold():
    params, graph = problem()
    options = {"expect": ["noise", "new-nodes"], "methods": ["screen", "backfill"]}
    hardened, report = jf.harden(MODEL, params, graph, LABELS, SPLIT, **options)
    assert "screen at strength 2" in report.candidates
    assert report.by_shift["noise"][0.0] == report.by_shift["new-nodes"][0.0]
    edgeless = jf.drop_edges(noisy(0.0), 1, key=KEY, touching=SPLIT.test)
    for shift, shifted in (("noise", noisy()), ("new-nodes", edgeless)):
        estimate = report.by_shift[shift][1.0]
        assert estimate.after > estimate.before + 0.1
        assert abs(accuracy(hardened, shifted) - estimate.after) <= max(estimate.margin, 0.04)
    assert str(report).count("wrong edges added") == str(report).count("edges missing") == 2
    again = repeat(
        report, jf.Job(MODEL, params, graph, "multiclass", KEY, labels=LABELS, split=SPLIT)
    )
    toy.assert_close(*(core.predict(MODEL, p, noisy()) for p in (again, hardened)), 1e-3)


def test_it_saves_and_loads(tmp_path):
    jf.save(tmp_path / "model.safetensors", screened(), model=MODEL)
    toy.assert_same(jf.load(tmp_path / "model.safetensors").params, screened())


def test_bad_input_gets_a_clear_error():
    params, graph = problem()
    blocks = RowBlocks.cut(np.asarray(graph.index.indptr), 512)
    block = dataclasses.replace(jax.jit(blocks.block)(graph, blocks.spans()[0]), nodes=graph.nodes)
    narrow = toy.graph_of([0], [1], np.ones((2, 5), "float32"))
    for message, call in {
        "50 undirected edges": lambda: jf.fit_screen(MODEL, params, toy.ring(20)),
        "has no screen": lambda: jf.suspect_edges(params, graph),
        "for 5 features": lambda: jf.suspect_edges(screened(), narrow),
        "needs the whole graph": lambda: MODEL.apply(screened(), block),
    }.items():
        with pytest.raises(jf.InputError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_it_exports(platform):
    program = jax.export.export(jax.jit(MODEL.apply), platforms=[platform])
    graph = jf.prepare(noisy().to_graphs_tuple(), backend="segment")
    exported = program(screened(), graph)
    assert "custom_call" not in exported.mlir_module()
    if platform == "cpu":
        toy.assert_close(exported.call(screened(), graph), MODEL.apply(screened(), graph))


@pytest.mark.slow
def test_an_attached_model_and_one_in_blocks_give_what_the_plain_one_does():
    def mean(kernel, graph, h):
        return 6 * jax.nn.relu(
            jraph.segment_mean(h[graph.senders], graph.receivers, len(h)) @ kernel
        )

    params, graph = problem()
    model, weights = jf.adapters.from_layers({"mean": mean}, np.eye(6, dtype="float32"), graph)
    weights, _ = jf.fit_screen(model, weights, graph, backfill=0)
    expected = core.predict(MODEL, screened(), noisy())
    toy.assert_close(model.apply(weights, noisy()), expected)
    toy.assert_close(
        jf.in_blocks(MODEL, noisy(), max_slots=999).apply(screened(), noisy()), expected
    )
    options = {"expect": "noise", "methods": ["screen"]}
    plain, *others = (
        jf.harden(*given, graph, LABELS, SPLIT, task="multiclass", **options)[1]
        for given in (
            (MODEL, params),
            (model, weights),
            (jf.in_blocks(MODEL, graph, max_slots=999), params),
        )
    )
    assert "screen" in plain.chosen
    for report in others:
        assert (report.chosen, report.by_level) == (plain.chosen, plain.by_level)


@pytest.mark.slow
def test_stored_outputs_are_rehearsed_on_nodes_that_the_table_does_not_know():
    graph, is_new = problem()[1], NODES >= 480
    outputs = np.where(is_new[:, None], np.nan, 8 * np.eye(6)[LABELS] - 4)
    table, rows = jf.adapters.from_outputs(outputs, task="multiclass")
    seen = graph.without_nodes(is_new)
    options = {"expect": "noise", "methods": ["screen"]}
    hardened, report = jf.harden(table, rows, seen, LABELS, SPLIT, **options)
    before, after = (np.asarray(table.apply(params, noisy())) for params in (rows, hardened))
    np.testing.assert_array_equal(after[~is_new], outputs[~is_new])
    scores = [(found.argmax(1) == LABELS)[is_new].mean() for found in (before, after)]
    estimate = report.by_level[1.0]
    assert estimate.before < 0.9
    assert scores[1] > scores[0] + 0.05
    assert abs(scores[1] - estimate.after) < 0.1


@pytest.mark.slow
def test_seeds_and_training_go_on_through_it():
    params, graph = problem()
    both, reports = jf.fit_screen(
        MODEL, toy.stacked([params] * 2), graph, key=jax.random.split(KEY)
    )
    assert reports[0] == reports[1]
    toy.assert_same(arrays_of(toy.seed_of(core.as_arrays(both), 1)), arrays_of(screened()))
    slopes = jax.grad(lambda p: MODEL.apply(p, noisy()).sum())(screened())
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(slopes["corrections"]))
    assert np.isfinite(first := slopes["params"]["layer_0"]["kernel"]).all()
    assert np.any(first)
