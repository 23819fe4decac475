"""Repaired params are an ordinary pytree, which other libraries take as it is."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jax_filler as jf
from jax_filler.core import as_arrays, predict
from jax_filler.models import SAGE
from tests import toy

GRAPH, CLASSES, _ = toy.problem()
SPLIT = jf.Split(np.arange(60) < 18, np.arange(60) >= 18, np.zeros(60, bool))
THINNED = GRAPH.with_links(GRAPH.links & (np.arange(len(GRAPH.links)) % 3 > 0))
LABELS = {
    "multiclass": CLASSES,
    "multilabel": np.float32(np.column_stack([CLASSES > 0, CLASSES < 2])),
    "regression": 1e-6 * (CLASSES + 0.5),
}
EACH_TASK = pytest.mark.parametrize("task", [*LABELS, "stored"])


@functools.cache
def repaired(task, seed=0):
    """A model with every kind of correction that its task can have."""
    key = jax.random.key(seed)
    if task == "stored":
        outputs = (2 + seed) * np.asarray(GRAPH.nodes)[:55, :3]
        model, params = jf.adapters.from_outputs(outputs, task="multiclass")
        return model, jf.harden(model, params, GRAPH, key=key)[0]
    labels = LABELS[task]
    model = SAGE((8,), {"multiclass": 3, "multilabel": 2, "regression": 1}[task])
    params, _ = jf.train(model, GRAPH, labels, SPLIT, key=key, task=task, max_epochs=10)
    params, _ = jf.fit_screen(model, params, GRAPH)
    params = jf.with_zero_buffer(model, params, GRAPH)
    params, _ = jf.fit_filler(model, params, GRAPH, local=True, exponent=0.3 + seed, measure=False)
    return model, jf.harden(model, params, GRAPH, labels, SPLIT, key=key)[0]


def assert_same_model(model, found, expected):
    toy.assert_same(found, expected)
    toy.assert_same(predict(model, found, THINNED), predict(model, expected, THINNED))


@EACH_TASK
def test_orbax_restores_everything_with_and_without_a_template(task, tmp_path):
    model, params = repaired(task)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "params", params)
        checkpointer.wait_until_finished()
        for template in (repaired(task, seed=1)[1], None):
            assert_same_model(model, checkpointer.restore(tmp_path / "params", template), params)


@EACH_TASK
def test_flax_serialises_everything(task):
    model, params = repaired(task)
    written = flax.serialization.to_bytes(params)
    assert_same_model(model, flax.serialization.msgpack_restore(written), params)
    template = repaired(task, seed=1)[1]
    assert_same_model(model, flax.serialization.from_bytes(template, written), params)


@EACH_TASK
def test_fits_with_other_settings_stack_and_share_a_trace(task):
    (model, first), (_, second) = repaired(task), repaired(task, seed=1)
    traces = []

    @jax.jit
    def apply(params):
        traces.append(params)
        return model.apply(params, THINNED)

    each = np.stack([apply(first), apply(second)])
    assert len(traces) == 1
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), first, second)
    toy.assert_close(jax.vmap(apply)(stacked) / abs(each).max(), each / abs(each).max())


def test_an_unfitted_correction_has_the_structure_of_a_fitted_one():
    model = SAGE((8,), 3)
    base = toy.random_params(model)
    fitted, _ = jf.fit_filler(model, base, GRAPH, measure=False)
    start = functools.partial(jf.with_zero_filler, model, graph=GRAPH)
    for template in (start(base), jax.eval_shape(start, base)):
        assert jax.tree.map(jnp.shape, template) == jax.tree.map(jnp.shape, fitted)


def settings_of(params):
    plain = as_arrays(params)
    by_site = [
        {name: arrays[name] for name in jf.core.corrections.KINDS[kind].settings if name in arrays}
        for kinds in plain["corrections"].values()
        for kind, arrays in kinds.items()
    ]
    return jax.tree.leaves([by_site, plain["units"], plain["profile"], plain["base_sketch"]])


@pytest.mark.parametrize("has_seed_axis", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(0.1, weight_decay=0.5),
        optax.chain(optax.add_decayed_weights(5e-4), optax.adam(0.01)),
        optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.5)),
    ],
    ids=["adamw", "l2-inside-adam", "sgd"],
)
def test_no_weight_decay_changes_a_setting(optimizer, has_seed_axis):
    fits = [repaired("regression", seed)[1] for seed in (0, 1)]
    params = jax.tree.map(lambda *leaves: np.stack(leaves), *fits) if has_seed_axis else fits[0]

    def step(_, carry):
        params, state = carry
        updates, state = optimizer.update(optax.tree.zeros_like(params), state, params)
        return optax.apply_updates(params, updates), state

    tuned, _ = jax.lax.fori_loop(0, 300, step, (params, optimizer.init(params)))
    for found, expected in zip(settings_of(tuned), settings_of(params), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-5)
    before, after = (jax.tree.leaves(each["params"])[-1] for each in (params, tuned))
    assert abs(after).max() < 0.1 * abs(before).max()


def test_a_setting_keeps_its_bits_inside_and_outside_a_trace():
    values = np.float32(np.random.default_rng(0).normal(size=50) * 10.0 ** np.arange(-25, 25))
    params = jf.with_zero_filler(*repaired("multiclass"), GRAPH)
    arrays = jf.corrections_of(params, "filler")["layer_0"]

    def stored_and_read(exponent):
        changed = jf.with_correction(
            params, "filler", {"layer_0": {**arrays, "exponent": exponent}}
        )
        return jf.corrections_of(changed, "filler")["layer_0"]["exponent"]

    for function in (stored_and_read, jax.jit(stored_and_read)):
        np.testing.assert_array_equal(function(np.r_[values, 0]), np.r_[values, 0])


class Add(jf.Kind):
    name, at_output = "add", True

    def apply(self, arrays, site, value):
        return value + arrays["by"]


class Multiply(Add):
    name = "multiply"

    def apply(self, arrays, site, value):
        return value * arrays["by"]


def method_of(kind):
    def fit(job):
        return jf.Fitted(
            jf.with_correction(job.params, kind.name, {"output": {"by": np.float32(2)}})
        )

    return jf.register_method(jf.Method(kind.name, fit, kind))


@pytest.mark.usefixtures("private_methods")
def test_corrections_apply_in_the_order_in_which_they_were_fitted(tmp_path):
    model, add, multiply = SAGE((8,), 3), method_of(Add), method_of(Multiply)
    base = toy.random_params(model)
    outputs = predict(model, base, GRAPH)

    def fitted(params, *methods):
        for method in methods:
            params = method.fit(
                jf.Job(model, params, GRAPH, "multiclass", jax.random.key(0))
            ).params
        return params

    scaled_first = fitted(base, multiply, add)
    jf.save(tmp_path / "model.safetensors", scaled_first, model=model)
    for params, expected in [
        (fitted(base, add, multiply), 2 * (outputs + 2)),
        (scaled_first, 2 * outputs + 2),
        (jf.load(tmp_path / "model.safetensors").params, 2 * outputs + 2),
        (fitted(scaled_first, multiply), 2 * outputs + 2),
        (fitted(jf.without_correction(scaled_first, "multiply"), multiply), 2 * (outputs + 2)),
    ]:
        toy.assert_close(predict(model, params, GRAPH), expected)
    assert jf.describe_corrections(scaled_first) == "output: multiply\noutput: add"
