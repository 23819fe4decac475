"""Both methods as pure functions, on streams of batches, and on models that predict for graphs."""

import functools

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pytest
import scipy.sparse

import jax_filler as jf
from jax_filler.graph import stream as streams
from jax_filler.heads import with_task
from jax_filler.linalg import NormalSums, iterative, solvers
from tests import toy
from tests.methods.test_filler import GRAPH, kernels, paper_filler

KEY, MODEL = jax.random.key(0), toy.FIVE["sage"]
PARAMS = with_task(toy.random_params(MODEL), "multiclass")
# Of different densities, so that each graph has its own scale.
GRAPHS = [toy.random_graph(seed, nodes=12 + seed, edges=12 + 8 * seed) for seed in range(6)]
UNION = jf.prepare(jraph.batch_np(GRAPHS))
BATCHES = [jraph.pad_with_graphs(jraph.batch_np(GRAPHS[i : i + 2]), 40, 104, 4) for i in (0, 2, 4)]


def labelled(batch, position):
    """The class is the largest of three features. The last batch validates."""
    labels, everyone = np.asarray(batch.nodes)[:, :3].argmax(axis=1), np.ones(40, bool)
    return batch, labels, jf.Split(everyone & (position < 2), everyone & (position == 2), ~everyone)


LABELLED = [labelled(batch, position) for position, batch in enumerate(BATCHES)]


def test_the_pure_functions_in_one_jitted_scan_equal_the_paper_for_each_step_size():
    @jax.jit
    @jax.vmap
    def fit(step_size):
        filler = jf.filler(MODEL, step_size=step_size)

        def iteration(params, _):
            state = filler.update(filler.init(params, GRAPH), params, GRAPH)
            return filler.solve(state, params), None

        return jax.lax.scan(iteration, filler.start(PARAMS, GRAPH), length=5)[0]

    fitted = fit(np.float32([0.2, 0.5]))
    for position, k in enumerate([0.2, 0.5]):
        expected, _ = paper_filler(MODEL, PARAMS, k=k)
        toy.assert_close(kernels(toy.seed_of(fitted, position)), expected, 5e-4)


@pytest.mark.parametrize(
    "options", [{"ridge": 0.3}, {"local": True, "expect": "new-nodes"}], ids=["paper", "local"]
)
def test_filler_on_a_stream_equals_filler_on_the_union(options):
    streamed, report = jf.fit_filler(MODEL, PARAMS, lambda: iter(BATCHES), **options)
    expected, whole = jf.fit_filler(MODEL, PARAMS, UNION, **options)
    toy.assert_close(streamed, expected, 5e-4)
    for ours, theirs in zip(report.layers.values(), whole.layers.values(), strict=True):
        assert (ours.solver, ours.rank, ours.ridge) == (theirs.solver, theirs.rank, theirs.ridge)
        for curve in ("gap", "stability", "robustness"):
            toy.assert_close(getattr(ours, curve), getattr(theirs, curve), 5e-4)


def test_a_users_loop_over_raw_padded_batches_fits_the_local_version_layer_by_layer():
    filler, params = jf.filler(MODEL, local=True), PARAMS
    update, solve = jax.jit(filler.update), jax.jit(filler.solve)
    with pytest.raises(jf.InputError, match="one layer in each pass"):
        filler.init(params, BATCHES[0])
    for layers in filler.passes(params, BATCHES[0]):
        state = filler.init(params, BATCHES[0], layers)
        for batch in BATCHES:
            state = update(state, params, batch)
        params = solve(state, params)
    expected, _ = jf.fit_filler(MODEL, PARAMS, UNION, local=True, expect="new-nodes", ridge=0.0)
    toy.assert_close(params["corrections"], expected["corrections"], 5e-4)


@pytest.mark.parametrize("solver", ["svd", "iterative"])
def test_the_sums_keep_their_precision_over_many_batches_and_in_any_units(solver):
    rng, units = np.random.default_rng(0), np.float32([1, 1, 1e8, 1])
    h, targets = np.float32(rng.normal(size=(9, 4))) * units, np.float32(rng.normal(size=(9, 2)))

    @jax.jit
    def solved(h):
        start = NormalSums.zeros(4, 2, rescales=True)
        sums = jax.lax.fori_loop(0, 100_000, lambda _, sums: sums.add(h, targets), start)
        return sums.gram, sums.solve(0.0, solver)[0]

    (gram, weights), exact = solved(h), np.float64(h / units)
    toy.assert_close(np.diag(gram) / units**2 / 100_000, (exact**2).sum(axis=0), 1e-6)
    toy.assert_close(weights * units[:, None], np.linalg.lstsq(exact, targets)[0], 1e-3)


def test_auto_turns_to_the_svd_once_if_the_first_input_is_not_the_graphs_features(monkeypatch):
    class Halving:
        def forward(self, params, graph, hook, key=None):
            h = graph.nodes.with_values(graph.nodes.values / 2)
            summed = lambda on, h: on.propagate(on.link_weights(loop=1), h @ params["params"])  # noqa: E731
            return hook(jf.Site("only", summed, graph, (h,)))

    monkeypatch.setattr(solvers, "_WIDE", 4)
    monkeypatch.setattr(iterative, "MAX_STEPS", 1)
    graph = jf.prepare(GRAPH.to_graphs_tuple(), sparse_features=True)
    params = {"params": toy.features(6, width=3)}
    _, report = jf.fit_filler(Halving(), params, graph, iterations=1, measure=False)
    assert (report.layers["only"].solver, report.layers["only"].converged) == ("svd", True)


def test_the_buffers_rates_can_be_vmapped_and_padding_changes_no_loss():
    weights = toy.randomised(jax.eval_shape(jf.buffer(MODEL).init, PARAMS, UNION), scale=0.2)

    def loss(batch, edge_rate, dropout, balance):
        buffer = jf.buffer(MODEL, edge_rate=edge_rate, dropout=dropout, balance=balance)
        return buffer.loss(weights, PARAMS, batch, np.ones(len(batch.nodes), bool), key=KEY)

    rates = np.float32([[0.3, 0.0, 0.5], [0.6, 0.4, 2.0]])
    mapped = jax.jit(jax.vmap(functools.partial(loss, BATCHES[0])))(*rates.T)
    plain = functools.partial(loss, jraph.batch_np(GRAPHS[:2]))
    toy.assert_close(mapped, jax.jit(lambda: jnp.stack([plain(*r) for r in rates.tolist()]))())
    assert abs(mapped[0] - mapped[1]) > 0.01


def test_training_on_a_stream_equals_a_loop_over_its_batches_and_compiles_once(monkeypatch):
    model, traced = MODEL.clone(dropout=0.0), []
    original = jf.training.Supervised.loss

    def counted(self, weights, data, key):
        traced.append(data.graph.num_nodes)
        return original(self, weights, data, key)

    monkeypatch.setattr(jf.training.Supervised, "loss", counted)
    options = {"optimizer": optax.sgd(0.1), "max_epochs": 3, "patience": None}
    trained, history = jf.train(model, LABELLED, key=KEY, params=PARAMS, **options)
    assert traced.count(40) == 1

    @jax.jit
    def step(weights, graph, labels):
        def loss(weights):
            logits = model.apply({"params": weights}, graph)
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
            return losses.mean(where=graph.node_mask)

        value, gradient = jax.value_and_grad(loss)(weights)
        return jax.tree.map(lambda w, g: w - 0.1 * g, weights, gradient), value

    weights = PARAMS["params"]
    for batch, labels, _ in LABELLED[:2] * 3:
        weights, _ = step(weights, jf.prepare(batch), labels)
    toy.assert_close(trained["params"], weights)
    _, validation_loss = step(weights, jf.prepare(BATCHES[2]), LABELLED[2][1])
    toy.assert_close(history["validation_loss"][-1], validation_loss)


def test_the_buffer_on_a_stream_resumes_from_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("jax_filler.training.chunks.next_chunk", lambda seconds: 1)
    fit = functools.partial(jf.fit_buffer, MODEL, PARAMS, LABELLED, key=KEY, max_epochs=4)
    expected, history = fit()
    assert np.abs(jf.corrections_of(expected, "buffer")["layer_1"]["bias"]).max() > 0

    def stop(progress):
        if progress.epoch == 2:
            raise KeyboardInterrupt

    checkpoint, epochs = jf.Checkpoints(tmp_path, every_seconds=0), []
    with pytest.raises(KeyboardInterrupt):
        fit(checkpoint=checkpoint, progress=stop)
    resumed, again = fit(checkpoint=checkpoint, progress=lambda now: epochs.append(now.epoch))
    toy.assert_same((resumed, again.metrics), (expected, history.metrics))
    assert epochs == [3, 4]


def test_a_binary_stream_may_have_a_batch_of_one_class_and_trains_each_seed():
    stream = [(batch, labels % 2, split) for batch, labels, split in LABELLED]
    stream[0] = BATCHES[0], np.where(np.arange(40) < 25, 1, -1), LABELLED[0][2]
    keys, model = jax.random.split(KEY), jf.models.SAGE((), 2)
    params, history = jf.train(model, stream, key=keys, max_epochs=2)
    assert (history.task, history["loss"].shape) == ("binary", (2, 2))
    assert np.ptp(params["params"]["layer_0"]["kernel"], axis=0).all()


def test_a_fit_that_needs_its_nodes_together_gets_the_union_of_a_small_stream():
    streamed, _ = jf.fit_screen(MODEL, PARAMS, iter(BATCHES), backfill=0)
    toy.assert_close(streamed, jf.fit_screen(MODEL, PARAMS, UNION, backfill=0)[0])


def test_a_small_streams_sample_is_its_union_in_any_storage():
    mixed = [
        (jf.prepare(batch, sparse_features=i == 1, weights=np.arange(104.0)), *rest)
        for i, (batch, *rest) in enumerate(LABELLED)
    ]
    graph, labels, split = streams.Stream(iter(mixed)).sample()
    plain, expected = graph.to_graphs_tuple(), jraph.batch_np(GRAPHS)
    toy.assert_same(plain._replace(nodes=scipy.sparse.csr_array(plain.nodes).toarray()), expected)
    toy.assert_same(labels, expected.nodes[:, :3].argmax(axis=1))
    assert split.validation.tolist() == [False] * 54 + [True] * 33
    weights = np.concatenate([np.arange(batch.n_edge[:2].sum()) for batch in BATCHES])
    toy.assert_same(np.asarray(graph.weights)[graph.whole.slots], weights)


def test_a_long_streams_sample_is_bounded_is_spread_and_keeps_a_rare_validation_batch(monkeypatch):
    monkeypatch.setattr(streams, "MOST_NODES", 510)
    first, last = ((jf.prepare(batch), *rest) for batch, *rest in LABELLED[::2])
    graph, _, split = streams.Stream([first] * 400 + [last]).sample()
    assert (split.train.sum(), split.validation.sum()) == (500, 33)
    places = np.asarray(graph.numbers)[split.train] / (400 * 25)
    assert abs(places.mean() - 0.5) < 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jf.fit_filler(MODEL, PARAMS, iter(BATCHES)), "can be read only once"),
        (lambda: jf.train(MODEL, iter(LABELLED), key=KEY), "can be read only once"),
        (lambda: jf.fit_filler(MODEL, PARAMS, []), "no batches"),
        (lambda: jf.fit_filler(MODEL, PARAMS, [np.eye(3)]), "item 0 is ndarray"),
        (lambda: jf.train(MODEL, BATCHES, key=KEY), r"must be \(graph, labels, split\)"),
        (lambda: jf.train(MODEL, UNION, key=KEY), "needs `labels` and a `split`"),
        (lambda: jf.train(MODEL, [(UNION, *LABELLED[0][1:])], key=KEY), "each of its 87 nodes"),
        (lambda: jf.fit_screen(MODEL, PARAMS, [BATCHES[0], LABELLED[1]]), "all have labels"),
    ],
)
def test_a_bad_stream_is_refused_with_its_cause(call, message):
    with pytest.raises(jf.InputError, match=message):
        call()


def summed(graph, h):
    return h + jraph.segment_sum(h[graph.senders], graph.receivers, len(h))


def classify(weights, graph):
    h = jax.nn.tanh(jf.adapters.site("conv", summed)(graph, graph.nodes) @ weights["hidden"])
    count = len(graph.n_node)
    owner = jnp.repeat(jnp.arange(count), graph.n_node, total_repeat_length=len(h))
    return jraph.segment_mean(h, owner, count) @ weights["out"]


def test_both_methods_repair_a_model_that_predicts_for_whole_graphs():
    weights = {"hidden": toy.features(6, 1, 8), "out": toy.features(8, 2, 3)}
    model, params = jf.adapters.from_apply(classify, weights, BATCHES[0])
    intact = model.apply(params, UNION)

    def error(params):
        return np.abs(model.apply(params, UNION.without_edges()) - intact).mean()

    rows = np.arange(4)
    stream = [
        (batch, rows % 3, jf.Split((rows >= 0) & (i < 2), (rows >= 0) & (i == 2), rows < 0))
        for i, batch in enumerate(BATCHES)
    ]
    options = {"key": KEY, "max_epochs": 30, "patience": None, "edge_rate": 1.0, "dropout": 0.0}
    buffered, history = jf.fit_buffer(model, params, stream, **options)
    assert history["robustness"][-1] < history["robustness"][0] / 2
    assert error(buffered) < error(params)

    filled, _ = jf.fit_filler(model, params, BATCHES, iterations=1, step_size=1.0, measure=False)
    x, a = np.float64(UNION.nodes), toy.adjacency(UNION)
    toy.assert_close(kernels(filled)[0], np.linalg.lstsq(x, a @ x)[0])
    for fit in (jf.fit_backfill, jf.harden):
        with pytest.raises(jf.InputError, match="predicts for whole graphs"):
            fit(model, params, UNION, task="multiclass")
