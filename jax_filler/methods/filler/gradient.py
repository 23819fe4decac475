"""The least-squares problem solved by Adam, as in the FILLER paper's Appendix C."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_filler.graph import Features
from jax_filler.linalg.iterative import IterativeFactor
from jax_filler.training import Metrics, Objective, Schedule, loop

# The paper gives the rate and the patience. It stops on the training loss.
_RATE, _PATIENCE, _MAX_EPOCHS = 0.01, 10, 1000


class _Problem(NamedTuple):
    h: Features
    targets: jax.Array
    damping: jax.Array


@dataclasses.dataclass(frozen=True)
class _SquaredError(Objective):
    stop_on = "error"
    higher_is_better = False

    def init(self, task: _Problem, key: jax.Array) -> jax.Array:
        return jnp.zeros((task.h.shape[1], task.targets.shape[1]), task.targets.dtype)

    def loss(self, weights: jax.Array, task: _Problem, key: Any) -> tuple[jax.Array, Metrics]:
        error = ((task.h @ weights - task.targets) ** 2).sum() + task.damping * (weights**2).sum()
        return error / task.targets.size, {}

    def validate(self, weights: jax.Array, task: _Problem) -> Metrics:
        return {"error": self.loss(weights, task, None)[0]}


class GradientFactor(NamedTuple):
    """A `Factor` that does no work in advance."""

    h: Features

    @property
    def solver(self) -> str:
        return "gradient"

    @property
    def rank(self) -> None:
        return None

    def solve(
        self, targets: jax.Array, ridge: float | jax.Array = 0.0, guess: jax.Array | None = None
    ) -> jax.Array:
        problem = _Problem(self.h, targets, ridge * IterativeFactor.of(self.h).diagonal.mean())
        schedule = Schedule(loop.adam(_RATE), _MAX_EPOCHS, _PATIENCE)
        run = _SquaredError(), schedule, problem, jax.random.key(0)  # nothing is drawn
        with jax.default_matmul_precision("highest"):
            return loop.advance(*run, loop.start(*run), _MAX_EPOCHS).best_weights
