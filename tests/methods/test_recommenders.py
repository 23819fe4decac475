import jax
import jraph
import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import jax_filler as jf
from jax_filler.heads import head_named, links, ranking
from jax_filler.methods.harden.call import repeat
from tests import toy

USERS, ITEMS, TOPICS = 150, 250, 5
IS_ITEM = np.arange(USERS + ITEMS) >= USERS
TOPIC = np.arange(USERS + ITEMS) % TOPICS
IS_COLD = np.arange(USERS + ITEMS) >= USERS + 200


def world():
    """Users like items of their own topic, which the features hint at. The last items are cold."""
    rng = np.random.default_rng(0)
    likes = (TOPIC[:, None] == TOPIC) & ~IS_ITEM[:, None] & IS_ITEM
    pairs = np.argwhere(likes & (rng.random(likes.shape) < 0.25))
    part = np.digitize(rng.random(len(pairs)), [0.7, 0.85])
    part = np.where(IS_COLD[pairs[:, 1]], 2, part)
    ends = np.r_[pairs[part == 0], pairs[part == 0, ::-1]].T
    nodes = np.float32(np.eye(TOPICS)[TOPIC] + 0.35 * rng.normal(size=(len(TOPIC), TOPICS)))
    sizes = np.array([[len(TOPIC)], [ends.shape[1]]])
    graph = jf.prepare(jraph.GraphsTuple(nodes, None, *ends, None, *sizes), is_item=IS_ITEM)
    return graph, pairs, jf.Split(*(part == k for k in range(3)))


def dense_scores(embeddings, graph):
    scores = np.float64(embeddings) @ np.float64(embeddings).T
    a = toy.adjacency(graph.to_graphs_tuple())
    scores[(a + a.T + np.eye(len(a))) > 0] = -np.inf
    if graph.is_item is not None:
        scores[IS_ITEM[:, None] == IS_ITEM] = -np.inf
    return scores


@pytest.mark.parametrize("k", [7, 300])
def test_blocked_top_k_equals_a_dense_sort(k, monkeypatch):
    monkeypatch.setattr(ranking, "_QUERIES_AT_ONCE", 64)
    monkeypatch.setattr(ranking, "_CANDIDATES_AT_ONCE", 32)
    for graph in (world()[0], jf.prepare(toy.random_graph(nodes=90, edges=400))):
        embeddings = np.random.default_rng(1).integers(-2, 3, (graph.num_nodes, 4))  # with ties
        scores = np.pad(dense_scores(embeddings, graph), [(0, 0), (0, k)], constant_values=-np.inf)
        order = np.argsort(-scores, axis=1, kind="stable")[:, :k]
        best, found = np.take_along_axis(scores, order, 1), jf.recommend(embeddings, graph, k=k)
        np.testing.assert_array_equal(found.scores, best)
        np.testing.assert_array_equal(found.targets, np.where(best > -np.inf, order, -1))


def test_a_mask_gets_its_nodes_lists_without_what_they_rated_zero():
    plain = world()[0].to_graphs_tuple()
    graph = jf.prepare(plain, weights=np.float32((plain.senders + plain.receivers) % 2))
    embeddings = np.eye(TOPICS)[TOPIC]
    expected = np.argsort(-dense_scores(embeddings, world()[0]), axis=1, kind="stable")[:USERS, :10]
    np.testing.assert_array_equal(jf.recommend(embeddings, graph, ~IS_ITEM).targets, expected)


@pytest.mark.parametrize("k", [1, 10, 1000])
def test_a_few_nodes_get_the_lists_that_they_get_among_all(k):
    graph, embeddings = world()[0], np.eye(TOPICS)[TOPIC]
    nodes = [USERS + 2, 5, 3, 5]
    few, among_all = (
        jf.recommend(embeddings, graph, nodes, k=k),
        jf.recommend(embeddings, graph, k=k),
    )
    toy.assert_same(tuple(few), tuple(table[nodes] for table in among_all))


def test_ndcg_equals_scikit_learn_and_recall_a_count():
    graph, pairs, split = world()
    embeddings = np.random.default_rng(1).normal(size=(len(TOPIC), TOPICS)) + np.eye(TOPICS)[TOPIC]
    table = jf.evaluate_ranking(embeddings, graph, pairs[split.test, ::-1], k=10, cold=IS_COLD)
    scores, truth = dense_scores(embeddings, graph).clip(-1e9), np.zeros((len(TOPIC),) * 2)
    truth[tuple(pairs[split.test].T)] = 1
    for name, items in {"cold": IS_COLD, "warm": IS_ITEM & ~IS_COLD, "both": IS_ITEM}.items():
        among = np.ix_(truth[:, items].any(1), items)
        wanted, given = truth[among], scores[among]
        hits = np.take_along_axis(wanted, np.argsort(-given)[:, :10], 1).sum(1)
        expected = len(wanted), (hits / wanted.sum(1)).mean(), ndcg_score(wanted, given, k=10)
        np.testing.assert_allclose(table.loc[name], expected)


def test_non_links_keep_to_the_kind_of_the_true_end():
    graph, pairs, _ = world()
    pairs[::2] = pairs[::2, ::-1].copy()
    targets = head_named("link", "mrr").targets(pairs, np.ones(len(pairs), bool), graph)
    assert (IS_ITEM[targets[:, 1:]] != IS_ITEM[targets[:, :1]]).all()
    is_item, nodes = np.random.default_rng(0).random(50) < 0.3, jax.numpy.arange(50)
    for seed in range(3):
        others = np.asarray(links._shifter(jax.random.key(seed), 50, is_item)(nodes))
        assert sorted(others) == list(range(50))
        assert ((is_item[others] == is_item) & (others != nodes)).all()


def test_refusals():
    graph, pairs, _ = world()
    embeddings, plain = np.ones((len(TOPIC), 2)), graph.to_graphs_tuple()
    for message, call in {
        "is an edge of the graph": lambda: jf.evaluate_ranking(embeddings, graph, pairs),
        "two nodes of one kind": lambda: jf.evaluate_ranking(embeddings, graph, [[0, 1]]),
        "a row for each": lambda: jf.recommend(embeddings[1:], graph),
        "not finite": lambda: jf.recommend(embeddings * np.nan, graph),
        "k must be": lambda: jf.recommend(embeddings, graph, k=0),
        "nodes must list": lambda: jf.recommend(embeddings, graph, [-1]),
        "place in `data.node_ids`": lambda: jf.recommend(embeddings, graph, ["1"]),
        "A mask must": lambda: jf.recommend(embeddings, graph, IS_ITEM[1:]),
        "must join a user and an item": lambda: jf.prepare(plain, is_item=TOPIC == 0),
        "boolean mask": lambda: jf.prepare(plain, is_item=TOPIC),
        "evaluate_ranking": lambda: head_named("link", "ndcg@20"),
    }.items():
        with pytest.raises(jf.InputError, match=message):
            call()


def both_and_cold(model, params, graph, pairs):
    table = jf.evaluate_ranking(model.apply(params, graph), graph, pairs, cold=IS_COLD)
    return table["ndcg@20"][["both", "cold"]].to_numpy()


@pytest.mark.slow
def test_pygs_lightgcn_gets_cold_items_and_cold_users(tmp_path):
    torch, nn = pytest.importorskip("torch"), pytest.importorskip("torch_geometric.nn")
    graph, pairs, split = world()
    torch.manual_seed(0)
    module, plain = nn.LightGCN(USERS + 200, 8, 2), graph.to_graphs_tuple()
    edges = torch.tensor(np.stack([plain.senders, plain.receivers])).long()
    true, adam = torch.tensor(pairs[split.train].T), torch.optim.Adam(module.parameters(), 0.05)
    for _ in range(60):
        false = torch.stack([true[0], torch.randint(USERS, USERS + 200, true[0].shape)])
        adam.zero_grad()
        module.recommendation_loss(module(edges, true), module(edges, false)).backward()
        adam.step()
    model, base = jf.adapters.from_lightgcn(module, graph)
    params, report = jf.harden(model, base, graph, pairs, split)
    embeddings, is_warm = np.asarray(model.apply(params, graph)), np.asarray(graph.degree) > 0
    own = module.get_embedding(edges).detach().numpy()
    toy.assert_close(embeddings[is_warm], own[is_warm[: len(own)]])
    before, after = (both_and_cold(model, p, graph, pairs[split.test]) for p in (base, params))
    assert (after > 1.3 * before).all()
    assert "NDCG@20" in str(report)

    newcomers = np.arange(len(TOPIC)) < 20
    arrived = graph.without_links(pairs[newcomers[pairs[:, 0]]]).as_new(newcomers)
    proposed = jf.recommend(model.apply(params, arrived), arrived, np.arange(20), k=5).targets
    assert (TOPIC[proposed] == TOPIC[:20, None]).mean() > 0.6
    jf.save(tmp_path / "model.safetensors", params, model=model)
    toy.assert_same(model.apply(jf.load(tmp_path / "model.safetensors").params, plain), embeddings)
    with pytest.raises(jf.InputError, match="Pass `is_item`"):
        model.apply(params, plain._replace(globals=None))


@pytest.mark.slow
def test_a_built_in_model_is_trained_hardened_and_hardened_again():
    graph, pairs, split = world()
    model, key = jf.models.SAGE((16,), 8), jax.random.key(0)
    base, _ = jf.train(model, graph, pairs, split, task="link", key=key, max_epochs=100)
    params, report = jf.harden(model, base, graph, pairs, split)
    before, after = (both_and_cold(model, p, graph, pairs[split.test]) for p in (base, params))
    assert after[0] > before[0]
    assert "fold-in for new users and items" in jf.describe_corrections(params)
    again = repeat(report, jf.Job(model, base, graph, "link", key))
    assert jf.describe_corrections(again) == jf.describe_corrections(params)
