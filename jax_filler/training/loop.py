"""The early-stopping loop, as a pure function that compiles into one `while_loop`."""

import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jax_filler.ops.bits import named_key
from jax_filler.ops.hoist import hoist_invariants
from jax_filler.ops.ordering import after

Metrics = dict[str, jax.Array]
Gradient = tuple[tuple[jax.Array, Metrics], Any]  # as `value_and_grad` gives it, with `has_aux`


class Objective:
    """What the loop minimises. Subclasses are frozen dataclasses, so `jit` can cache on them."""

    name: ClassVar[str] = "custom"  # by which checkpoints know it, so it never changes
    stop_on: ClassVar[str] = "validation_loss"
    higher_is_better: ClassVar[bool] = False

    def init(self, data: Any, key: jax.Array) -> Any:
        """The weights to train."""
        raise NotImplementedError

    def loss(self, weights: Any, data: Any, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """The loss of one step, and further scalars for the history."""
        raise NotImplementedError

    def validate(self, weights: Any, data: Any) -> Metrics:
        """Scalars for the history, `stop_on` among them."""
        raise NotImplementedError

    def batches(self, data: Any, key: jax.Array) -> Any:
        """A pytree with a leading axis of steps, or None if an epoch is a single step."""
        return None

    def batch_loss(
        self, weights: Any, data: Any, batch: Any, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """`loss`, for one of `batches`."""
        raise NotImplementedError

    def batch_gradient(self, weights: Any, data: Any, batch: Any, key: jax.Array) -> Gradient:
        return jax.value_and_grad(self.batch_loss, has_aux=True)(weights, data, batch, key)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`stride` epochs run between two looks at whether to stop. It changes no result."""

    optimizer: optax.GradientTransformation
    max_epochs: int
    patience: int | None  # None keeps the last weights
    stride: int = 1


@functools.lru_cache(maxsize=64)
def adam(learning_rate: float, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """Adam with an L2 term in the gradient, as in PyTorch. Cached, so that `jit` knows it again."""
    decay = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
    return optax.chain(*decay, optax.adam(learning_rate))


class LoopState(NamedTuple):
    epoch: jax.Array  # of the weights validated last
    weights: Any
    optimizer_state: Any
    best_weights: Any
    best_score: jax.Array
    best_epoch: jax.Array
    diverged: jax.Array
    history: Metrics  # indexed by epoch, from 1


def start(objective: Objective, schedule: Schedule, data: Any, key: jax.Array) -> LoopState:
    weights = objective.init(data, named_key(key, "init"))
    state = LoopState(
        epoch=jnp.int32(-_lead(objective, data, key)),
        weights=weights,
        optimizer_state=schedule.optimizer.init(weights),
        best_weights=weights,
        best_score=jnp.float32(-jnp.inf),
        best_epoch=jnp.int32(0),
        diverged=jnp.bool_(False),
        history={},
    )
    *_, trained, validated = jax.eval_shape(
        functools.partial(_run_epoch, objective, schedule, data),
        weights,
        state.optimizer_state,
        key,
    )
    empty = jnp.full(schedule.max_epochs + 2, jnp.nan, jnp.float32)
    return state._replace(history=dict.fromkeys((*trained, *validated), empty))


def is_running(schedule: Schedule, state: LoopState) -> Any:
    patient = state.epoch - state.best_epoch < (schedule.patience or schedule.max_epochs + 1)
    return (state.epoch < schedule.max_epochs) & patient & ~state.diverged


def advance(
    objective: Objective,
    schedule: Schedule,
    data: Any,
    key: jax.Array,
    state: LoopState,
    until: int | jax.Array,
) -> LoopState:
    """Trains up to epoch `until`, or until the run stops. Draws depend on the epoch alone."""
    lead = _lead(objective, data, key)
    run_epoch = hoist_invariants(
        functools.partial(_run_epoch, objective, schedule, data),
        state.weights,
        state.optimizer_state,
        key,
    )

    def body(state: LoopState) -> LoopState:
        epoch = state.epoch + 1
        weights, optimizer_state, trained, validated = run_epoch(
            state.weights, state.optimizer_state, jax.random.fold_in(key, epoch + lead)
        )
        history = dict(state.history)
        for position, metrics in ((epoch + lead, trained), (epoch, validated)):
            for name, value in metrics.items():
                history[name] = history[name].at[position].set(value.astype(jnp.float32))
        score = history[objective.stop_on][epoch] * (1 if objective.higher_is_better else -1)
        finite = jnp.isfinite(jnp.stack([trained["loss"], *validated.values()])).all()
        improved = ((score > state.best_score) | (schedule.patience is None)) & (epoch > 0) & finite
        scored = state.weights if lead else weights
        return LoopState(
            epoch=epoch,
            weights=weights,
            optimizer_state=optimizer_state,
            best_weights=jax.tree.map(
                functools.partial(jnp.where, improved), scored, state.best_weights
            ),
            best_score=jnp.where(improved, score, state.best_score),
            best_epoch=jnp.where(improved, epoch, state.best_epoch),
            diverged=~finite,
            history=history,
        )

    def goes_on(state: LoopState) -> jax.Array:
        return is_running(schedule, state) & (state.epoch < until)

    def unless_stopped(_: jax.Array, state: LoopState) -> LoopState:
        return jax.tree.map(functools.partial(jnp.where, goes_on(state)), body(state), state)

    # The host need not wait for a loop whose count is known.
    stride = functools.partial(lax.fori_loop, 0, schedule.stride, unless_stopped)
    return lax.while_loop(goes_on, body if schedule.stride == 1 else stride, state)


def _lead(objective: Objective, data: Any, key: jax.Array) -> int:
    """By how many epochs the steps run ahead of validation; see `_run_epoch`."""
    return int(jax.eval_shape(lambda: objective.batches(data, key)) is None)


# `start` and `advance` share its trace. Inlined, since `hoist_invariants` looks into no call.
@jax.jit(static_argnums=(0, 1), inline=True)
def _run_epoch(
    objective: Objective,
    schedule: Schedule,
    data: Any,
    weights: Any,
    optimizer_state: Any,
    key: jax.Array,
) -> tuple[Any, Any, Metrics, Metrics]:
    def step(carry: tuple[Any, Any], derived: Gradient) -> tuple[tuple[Any, Any], Metrics]:
        weights, optimizer_state = carry
        (value, metrics), gradient = derived
        updates, optimizer_state = schedule.optimizer.update(gradient, optimizer_state, weights)
        return (optax.apply_updates(weights, updates), optimizer_state), {"loss": value, **metrics}

    carry, batches = (weights, optimizer_state), objective.batches(data, named_key(key, "batches"))
    if batches is None:
        # Validating the weights from before the step lets XLA share all that precedes the
        # first dropout between the two passes: usually the whole first layer.
        validated = objective.validate(weights, data)
        key = after(validated, key, data)
        derived = jax.value_and_grad(objective.loss, has_aux=True)(weights, data, key)
        carry, trained = step(carry, derived)
        return *carry, trained, validated

    def batch_step(carry: tuple[Any, Any], drawn: Any) -> tuple[tuple[Any, Any], Metrics]:
        return step(carry, objective.batch_gradient(carry[0], data, *drawn))

    keys = jax.random.split(key, len(jax.tree.leaves(batches)[0]))
    carry, trained = lax.scan(batch_step, carry, (batches, keys))
    return *carry, jax.tree.map(jnp.mean, trained), objective.validate(carry[0], data)
