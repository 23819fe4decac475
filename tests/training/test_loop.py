"""The compiled loop beside a plain Python one, on a noisy least-squares problem."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_filler.training import Objective, Schedule, loop, make_training_data, optimise
from tests import toy

KEY = jax.random.key(0)
TARGETS = np.float32([[1.0, -2.0], [3.0, -1.0]])
VALIDATION_TARGET = np.float32([1.0, -1.0])
RATE, DECAY = 0.1, 0.05


@dataclasses.dataclass(frozen=True)
class Quadratic(Objective):
    """On its way to the training optimum it passes the validation optimum."""

    stop_on = "validation_loss"
    higher_is_better = False

    in_batches: bool = False
    noise: float = 0.0

    def init(self, task, key):
        return jnp.zeros(2)

    def batches(self, task, key):
        return jnp.asarray(TARGETS) if self.in_batches else None

    def loss(self, weights, task, key):
        return self.batch_loss(weights, task, TARGETS.mean(axis=0), key)

    def batch_loss(self, weights, task, batch, key):
        target = batch + self.noise * jax.random.normal(key, (2,)) if self.noise else batch
        return ((weights - target) ** 2).sum(), {"first": weights[0]}

    def validate(self, weights, task):
        return {"validation_loss": ((weights - VALIDATION_TARGET) ** 2).sum()}


def plain_loop(targets, max_epochs, patience):
    """Step, validate, keep the best: with PyTorch's Adam, in float64."""
    weights, first, second, steps = np.zeros(2), 0, 0, 0
    history = {"loss": [], "first": [], "validation_loss": []}
    best_score, best_epoch, best_weights = np.inf, 0, None
    for epoch in range(1, max_epochs + 1):
        seen = []
        for target in targets:
            seen.append((((weights - target) ** 2).sum(), weights[0]))
            gradient, steps = 2 * (weights - target) + DECAY * weights, steps + 1
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            scale = np.sqrt(second / (1 - 0.999**steps)) + 1e-8
            weights = weights - RATE * first / (1 - 0.9**steps) / scale
        score = ((weights - VALIDATION_TARGET) ** 2).sum()
        for values, value in zip(history.values(), (*np.mean(seen, axis=0), score), strict=True):
            values.append(value)
        if score < best_score:
            best_score, best_epoch, best_weights = score, epoch, weights
        if epoch - best_epoch == patience:
            break
    return best_weights, best_epoch, {name: np.array(values) for name, values in history.items()}


@pytest.fixture(scope="module")
def task():
    return make_training_data(*toy.problem(), ())


@pytest.mark.parametrize(
    ("in_batches", "max_epochs", "stops_early"),
    [(False, 50, True), (False, 7, False), (False, 1, False), (True, 50, True)],
)
def test_weights_best_epoch_and_history_equal_a_plain_loops(
    task, in_batches, max_epochs, stops_early
):
    reports = []
    weights, history = optimise(
        Quadratic(in_batches),
        task,
        KEY,
        learning_rate=RATE,
        weight_decay=DECAY,
        max_epochs=max_epochs,
        patience=4,
        progress=reports.append,
    )
    targets = TARGETS if in_batches else [TARGETS.mean(axis=0)]
    best_weights, best_epoch, metrics = plain_loop(targets, max_epochs, patience=4)

    toy.assert_close(weights, best_weights)
    toy.assert_close(history.metrics, metrics)
    assert history.best_epoch == best_epoch
    assert history.epochs == (best_epoch + 4 if stops_early else max_epochs)
    assert (reports[-1].epoch, reports[-1].max_epochs) == (history.epochs, max_epochs)
    toy.assert_close(dict(reports[-1].metrics), {name: v[-1] for name, v in metrics.items()})


def test_where_the_chunks_end_changes_nothing(task):
    fixed = Quadratic(noise=1.0), Schedule(loop.adam(RATE), max_epochs=12, patience=12)
    start, advance = (jax.jit(step, static_argnums=(0, 1)) for step in (loop.start, loop.advance))

    def run(key, *ends):
        state = start(*fixed, task, key)
        for until in ends:
            state = advance(*fixed, task, key, state, until)
        return state._replace(history=jax.tree.map(np.nan_to_num, state.history))

    whole = run(KEY, 12)
    assert whole.epoch == 12
    toy.assert_same(run(KEY, 1, 2, 2, 7, 100), whole)
    assert not np.allclose(run(jax.random.key(1), 12).weights, whole.weights)
