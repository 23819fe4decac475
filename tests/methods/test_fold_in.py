"""New users and items of matrix factorisations. All tests share one graph's shapes."""

import functools

import jraph
import numpy as np
import pytest
import scipy.sparse
from sklearn.metrics import ndcg_score

import jax_filler as jf
from jax_filler.graph.periods import with_times
from jax_filler.methods.fold_in.validation import Lists
from tests import toy

USERS, ITEMS, OLD_USERS, OLD_ITEMS = 300, 180, 240, 150
RNG = np.random.default_rng(0)
TASTE, GENRE, QUALITY = np.arange(USERS) % 5, np.arange(ITEMS) % 5, RNG.normal(size=ITEMS)
SUITS = TASTE[:, None] == GENRE
RATED = RNG.random(SUITS.shape) < 1 / (1 + np.exp(3.3 - 3 * SUITS - 0.6 * QUALITY))
STARS = np.round(2 + 2 * SUITS + RNG.normal(0, 0.5, (USERS, 1)) + RNG.normal(0, 0.3, SUITS.shape))
STARS = STARS.clip(0, 5)
IS_ITEM = np.arange(USERS + ITEMS) >= USERS
IS_OLD = np.r_[np.arange(USERS) < OLD_USERS, np.arange(ITEMS) < OLD_ITEMS]
PAST = RATED & IS_OLD[:USERS, None] & IS_OLD[USERS:]
SHOWN = RATED & ~IS_OLD[:USERS, None] & IS_OLD[USERS:] & (RNG.random(SUITS.shape) < 0.3)
NEW_USERS, NEW_ITEMS = slice(OLD_USERS, USERS), slice(USERS + OLD_ITEMS, None)
FEATURES = np.pad(np.c_[np.eye(5)[GENRE], QUALITY], [(USERS, 0), (0, 0)]).astype(np.float32)


def graph_of(features=np.ones_like(FEATURES), stars=None, is_item=IS_ITEM):  # noqa: B008
    users, items = np.nonzero(PAST | SHOWN)
    ends = np.r_[users, items + USERS], np.r_[items + USERS, users]
    sizes = np.array([[len(features)], [len(ends[0])]])
    weights = None if stars is None else np.tile(stars[users, items], 2)
    plain = jraph.GraphsTuple(features, None, *ends, None, *sizes)
    return jf.prepare(plain, is_item=is_item, weights=weights, sparse_features=False)


def extended(users, items, graph):
    """Cold nodes are given as rows of zeros."""
    model, params = jf.adapters.from_outputs(np.r_[users, items] * IS_OLD[:, None], task="link")
    params, report = jf.harden(model, params, graph)
    return np.asarray(model.apply(params, graph)), report, model, params


@functools.cache
def svd():
    left, sizes, right = np.linalg.svd(PAST * 1.0)
    return left[:, :6] * sizes[:6], right[:6].T


def new_users_ndcg(scores):
    scores = np.where(SHOWN[NEW_USERS], -1e9, scores)[:, :OLD_ITEMS]
    return ndcg_score((RATED & ~SHOWN)[NEW_USERS, :OLD_ITEMS], scores, k=20)


def test_new_users_rank_as_well_as_by_implicits_own_fold_in():
    als = pytest.importorskip("implicit.cpu.als")
    system = als.AlternatingLeastSquares(6, 0.1, 10.0, random_state=0, num_threads=1)
    system.fit(scipy.sparse.csr_matrix(PAST, dtype=np.float32), show_progress=False)
    items, clicks = system.item_factors, scipy.sparse.csr_matrix(SHOWN[NEW_USERS], dtype=np.float32)
    found, report, *_ = extended(system.user_factors, items, graph_of())
    own = new_users_ndcg(system.recalculate_user(np.arange(USERS - OLD_USERS), clicks) @ items.T)
    assert new_users_ndcg(found[NEW_USERS] @ items.T) > own - 0.01
    assert own > 1.5 * new_users_ndcg(PAST.sum(axis=0))
    assert not report.fold_in.sides["user"].are_hidden
    three = report.fold_in.sides["user"].rows[2]
    assert three.name == "with 3 edges"
    assert three.scores["NDCG@20"] > 1.5 * three.baseline["NDCG@20"]


def test_rescaling_one_kind_changes_no_ranking():
    users, items = svd()
    found = extended(users, items, graph_of(FEATURES))[0]
    rescaled = extended(users / 256, items * 16, graph_of(FEATURES))[0]
    toy.assert_close(rescaled * np.where(IS_ITEM, 1 / 16, 256)[:, None], found, 1e-3)
    lengths = np.linalg.norm(found[NEW_ITEMS], axis=1)
    assert np.corrcoef(lengths, QUALITY[OLD_ITEMS:])[0, 1] > 0.5  # a likely hit is longer


def test_constants_beside_biases_stay_and_new_items_reach_the_lists(tmp_path):
    users, items = (vectors[:, 1:5] for vectors in svd())
    users = np.c_[users, PAST.mean(axis=1), np.ones(USERS)]
    items = np.c_[items, np.ones(ITEMS), PAST.mean(axis=0)]
    graph = graph_of(FEATURES)
    found, _, model, params = extended(users, items, graph)
    assert (found[:USERS, 5] == 1).all()
    assert (found[USERS:, 4] == 1).all()
    toy.assert_same(found[IS_OLD], np.float32(np.r_[users, items][IS_OLD]))
    lists = jf.recommend(found, graph, IS_OLD & ~IS_ITEM, k=20).targets
    assert 0.08 < (lists >= USERS + OLD_ITEMS).mean() < 0.35  # they are a sixth of the items

    jf.save(tmp_path / "table.safetensors", params, model=model)
    saved = jf.load(tmp_path / "table.safetensors")
    predictor = jf.Predictor(saved.model, saved.params, graph)
    clicks = [(USERS + ITEMS, USERS + item) for item in np.flatnonzero(SHOWN[OLD_USERS])]
    (twin,) = predictor.add(FEATURES[:1], edges=clicks, is_item=False)
    toy.assert_close(predictor.predict([twin, 0, 479]), found[[OLD_USERS, 0, 479]])


def by_least_squares(others, rated, stars):
    def solved(near, wanted):
        return np.linalg.solve(
            near.T @ near + 0.05 * max(len(near), 1) * np.eye(6), near.T @ wanted
        )

    return np.array([solved(others[r], s[r]) for r, s in zip(rated, stars, strict=True)])


def test_stars_are_predicted_and_one_star_is_no_like():
    items = abs(np.random.default_rng(0).normal(0, 0.4, (ITEMS, 6)))
    for _ in range(8):
        users = by_least_squares(items, PAST, STARS)
        items = by_least_squares(users, PAST.T, STARS.T)
    found, report, model, params = extended(users, items, graph_of(stars=STARS))
    held = (RATED & ~SHOWN & IS_OLD[USERS:])[NEW_USERS]
    ours, mean_user, folded = (
        (((vectors @ items.T - STARS[NEW_USERS])[held]) ** 2).mean() ** 0.5
        for vectors in (
            found[NEW_USERS],
            users[:OLD_USERS].mean(axis=0),
            by_least_squares(items, SHOWN, STARS)[NEW_USERS],
        )
    )
    assert ours < min(0.55 * mean_user, 1.2 * folded)  # a linear map only nears least squares
    assert "RMSE" in str(report)
    unhappy = np.asarray(model.apply(params, graph_of(stars=np.ones_like(STARS))))
    assert ((found - unhappy)[NEW_USERS] @ items.T)[SHOWN[NEW_USERS]].mean() > 1
    with pytest.raises(jf.InputError, match="fitted with ratings"):
        model.apply(params, graph_of())


def test_the_latest_known_nodes_validate_if_none_is_new():
    graph = graph_of()
    plain = graph.to_graphs_tuple()
    times = np.minimum(plain.senders, plain.receivers)  # users come in the order of their numbers
    graph = with_times(graph, None, times).without_links(np.argwhere(SHOWN) + np.array([0, USERS]))
    assert (np.diff(np.asarray(graph.times)[:OLD_USERS]) == 1).all()
    users = extended(*svd(), graph)[1].fold_in.sides["user"]
    assert users.validated_on == "the latest known users, on their later edges"
    assert users.rows[0].size == OLD_USERS // 5


def test_unit_vectors_of_one_kind_stay_of_unit_length():
    users, items = svd()
    users, items = (v / np.linalg.norm(v, axis=1, keepdims=True).clip(1e-9) for v in (users, items))
    found = extended(users, items, graph_of(is_item=None))[0]
    toy.assert_close(np.linalg.norm(found, axis=1), np.ones(USERS + ITEMS))
    assert new_users_ndcg(found[NEW_USERS] @ items.T) > 1.3 * new_users_ndcg(PAST.sum(axis=0))


def test_the_lists_scores_equal_scikit_learn_and_a_count():
    rng = np.random.default_rng(0)
    queries, candidates = (rng.normal(size=(count, 4)).astype("f") for count in (30, 70))
    cells = rng.integers(5, size=(30, 70))
    closed, wanted = cells == 0, cells == 1
    first, second = (
        Lists.of(queries, candidates[part], *(np.argwhere(m[:, part]).T for m in (closed, wanted)))
        for part in (slice(10), slice(10, None))
    )
    scores = np.where(closed, -1e9, queries @ candidates.T)
    hits = np.take_along_axis(wanted, np.argsort(-scores)[:, :20], 1).sum(axis=1)
    expected = ndcg_score(wanted, scores, k=20), (hits / wanted.sum(axis=1)).mean()
    np.testing.assert_allclose(first.merged(second).credits().sum(axis=1) / 30, expected)


@pytest.mark.parametrize("seed", [1, 3, 11])
def test_a_gain_by_chance_does_not_lead_new_nodes_away_from_their_group(seed):
    rng = np.random.default_rng(seed)
    group = rng.integers(4, size=300)
    features = np.float32(np.eye(4)[group] + 0.5 * rng.normal(size=(300, 4)))
    ends = np.repeat(np.arange(300), 3)
    others = np.array([rng.choice(np.flatnonzero(group == group[node])) for node in ends])
    vectors = rng.normal(size=(4, 8))[group] + 0.2 * rng.normal(size=(300, 8))
    senders, receivers = np.r_[ends, others], np.r_[others, ends]
    sizes = np.array([300]), np.array([len(senders)])
    graph = jraph.GraphsTuple(features, None, receivers, senders, None, *sizes)

    model, params = jf.adapters.from_outputs(vectors[:260], task="link")
    hardened, _ = jf.harden(model, params, graph)

    errors = np.asarray(model.apply(hardened, graph))[260:] - vectors[260:]
    assert np.sqrt((errors**2).mean()) < 0.3  # 0.2 is the vectors' own noise
