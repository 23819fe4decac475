import functools

import jax
import numpy as np
import optax
import pytest

import jax_filler as jf
from jax_filler.core import is_stale
from jax_filler.methods.profile import with_profile
from jax_filler.params.staleness import with_sketch
from tests import toy

MODEL, KEY = toy.FIVE["sage"], jax.random.key(0)
GRAPH, LABELS, SPLIT = toy.problem()


def trained(labels, **options):
    return jf.train(MODEL, GRAPH, labels, SPLIT, key=KEY, max_epochs=200, **options)[0]


@functools.cache
def repaired():
    return with_profile(jf.fit_backfill(MODEL, trained(LABELS), GRAPH)[0], GRAPH)


@functools.cache
def stale():
    """Trained again from the same initial weights, after the classes got other numbers."""
    return {**repaired(), "params": trained((LABELS + 1) % 3)["params"]}


def test_a_repair_over_retrained_weights_is_refused_wherever_it_is_used(tmp_path):
    def evaluate(params):
        return jf.evaluate(functools.partial(MODEL.apply, params), GRAPH, LABELS, SPLIT, key=KEY)

    for use in (
        lambda params: MODEL.apply(params, GRAPH),
        lambda params: jf.save(tmp_path / "model", params),
        lambda params: jf.Predictor(MODEL, params, GRAPH),
        lambda params: jf.drift(params, GRAPH),
        lambda params: jf.fit_filler(MODEL, params, GRAPH),  # beside which the backfill would stay
        lambda params: trained(LABELS, params=params),
        evaluate,
    ):
        with pytest.raises(jf.InputError, match=r"other base weights.*without_correction"):
            use(stale())
    assert not is_stale(jf.without_correction(stale()))
    assert not is_stale(jf.fit_backfill(MODEL, stale(), GRAPH)[0])


def test_fine_tuning_and_casts_keep_a_repair():
    optimizer = optax.adamw(0.01, weight_decay=1)

    @jax.jit
    def step(params, state):
        def loss(params):
            logits = MODEL.apply(params, GRAPH)
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

        updates, state = optimizer.update(jax.grad(loss)(params), state, params)
        return optax.apply_updates(params, updates), state

    tuned, state = repaired(), optimizer.init(repaired())
    for _ in range(100):
        tuned, state = step(tuned, state)
    assert not is_stale(tuned)
    assert not is_stale(jax.tree.map(lambda leaf: leaf.astype(jax.numpy.bfloat16), repaired()))
    assert is_stale({**tuned, "params": stale()["params"]})


@pytest.mark.parametrize("fit", [jf.fit_backfill, jf.fit_filler])
def test_a_single_fit_records_its_weights_also_in_a_file(fit, tmp_path):
    base = jf.without_correction(repaired())
    fitted = fit(MODEL, base, GRAPH)[0]
    jf.save(tmp_path / "whole", fitted)
    jf.save(tmp_path / "alone", fitted, correction_only=True)
    for saved in (jf.load(tmp_path / "whole"), jf.load(tmp_path / "alone", base=base)):
        assert jax.tree.structure(saved.params) == jax.tree.structure(fitted)
        assert not is_stale(saved.params)
        assert is_stale({**saved.params, "params": stale()["params"]})


def test_each_seed_is_told_once_it_is_taken_out():
    both = toy.stacked([repaired(), stale()])
    assert [is_stale(toy.seed_of(both, seed)) for seed in (0, 1)] == [False, True]
    assert not is_stale(jax.tree.map(lambda leaf: np.stack([leaf, leaf]), repaired()))


def test_a_table_may_gain_and_lose_rows_but_not_be_exchanged():
    rows = np.random.default_rng(0).dirichlet(np.ones(3), 60)
    first = np.where(np.arange(40)[:, None] % 4 == 0, np.nan, rows[:40])
    model, params = jf.adapters.from_outputs(first, task="multiclass")
    params = with_sketch({**params, "corrections": repaired()["corrections"]})

    def with_table(table):
        return {**params, "stored": jf.adapters.from_outputs(table, task="multiclass")[1]["stored"]}

    assert not any(is_stale(with_table(table)) for table in (first, rows, rows[:30], rows.round(2)))
    with pytest.raises(jf.InputError, match="other base weights"):
        model.apply(with_table(np.roll(rows, 1, axis=1)), GRAPH)
