"""The early-stopping loop, as pure functions that compile into one `while_loop`.

`start` makes the initial `LoopState` for an `Objective`, and `advance` trains it up to a given
epoch. Both handle one seed. `seeds` maps them over many, and `chunks` calls them from the host.
"""

import dataclasses
import functools
from typing import ClassVar, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jax_filler.ops.bits import named_key
from jax_filler.ops.hoist import hoist_invariants
from jax_filler.ops.ordering import after

Data = TypeVar("Data")
Metrics = dict[str, jax.Array]
# This is `((loss, metrics), gradient)`, as `value_and_grad` returns it with `has_aux`.
Gradient = tuple[tuple[jax.Array, Metrics], optax.Updates]
Carry = tuple[optax.Params, optax.OptState]
# What an epoch gives: a `Carry`'s two entries, the training metrics and the validation metrics.
Epoch = tuple[optax.Params, optax.OptState, Metrics, Metrics]


class Objective(Generic[Data]):
    """What the loop minimises, and how it validates the result.

    Subclasses are frozen dataclasses, since an objective is a static argument of `jit`. They define
    `init`, `validate`, and either `loss` or both `batches` and `batch_loss`. The loop passes `data`
    on without reading it, so each subclass decides what pytree `Data` is.

    Attributes:
        name: identifies the method in checkpoints, so it must never change.
        stop_on: the metric from `validate` that picks the best epoch and decides when to stop.
        higher_is_better: whether that metric is to be maximised.
    """

    name: ClassVar[str] = "custom"
    stop_on: ClassVar[str] = "validation_loss"
    higher_is_better: ClassVar[bool] = False

    def init(self, data: Data, key: jax.Array) -> optax.Params:
        """Returns the initial value of the weights to train."""
        raise NotImplementedError

    def loss(self, weights: optax.Params, data: Data, key: jax.Array) -> tuple[jax.Array, Metrics]:
        """Returns the loss of one step, and further scalars to record in the history."""
        raise NotImplementedError

    def validate(self, weights: optax.Params, data: Data) -> Metrics:
        """Returns scalars to record in the history, which must include `stop_on`."""
        raise NotImplementedError

    def batches(self, data: Data, key: jax.Array) -> jax.Array | None:
        """Returns an epoch's batches along a leading axis, or None if an epoch is one step."""
        return None

    def batch_loss(
        self, weights: optax.Params, data: Data, batch: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Returns the loss and further scalars for one of the `batches`."""
        raise NotImplementedError

    def batch_gradient(
        self, weights: optax.Params, data: Data, batch: jax.Array, key: jax.Array
    ) -> Gradient:
        """Returns `batch_loss` with its gradient. A subclass may compute them in another way."""
        return jax.value_and_grad(self.batch_loss, has_aux=True)(weights, data, batch, key)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The optimizer and the stopping rule of a run.

    Attributes:
        optimizer: turns gradients into updates.
        max_epochs: the most epochs to run.
        patience: the run stops after this many epochs without a better validation score. With None,
            all epochs run and the last weights are kept.
        stride: the number of epochs between two checks of the `while_loop`'s condition. Epochs past
            the stop are discarded, so it changes no result.
    """

    optimizer: optax.GradientTransformation
    max_epochs: int
    patience: int | None
    stride: int = 1


@functools.lru_cache(maxsize=64)
def adam(learning_rate: float, weight_decay: float = 0.0) -> optax.GradientTransformation:
    """Returns Adam with weight decay as an L2 term in the gradient, as in PyTorch.

    The result is cached, so that equal settings give the same object and `jit` does not recompile.
    """
    decay = [optax.add_decayed_weights(weight_decay)] if weight_decay else []
    return optax.chain(*decay, optax.adam(learning_rate))


class LoopState(NamedTuple):
    """All that the loop carries from one epoch to the next, and that a checkpoint stores.

    Attributes:
        epoch: the epoch of the weights that were validated last.
        weights: the latest weights. Without batches they are one step ahead of `epoch`.
        optimizer_state: the optimizer's state for `weights`.
        best_weights: the weights with the best validation score so far.
        best_score: that score, negated if lower is better.
        best_epoch: the epoch of `best_weights`.
        diverged: whether the latest loss or a validation metric was not finite.
        history: for each metric, `[max_epochs + 2]` values indexed by epoch. The first epoch is at
            index 1, and epochs that have not run hold NaN.
    """

    epoch: jax.Array
    weights: optax.Params
    optimizer_state: optax.OptState
    best_weights: optax.Params
    best_score: jax.Array
    best_epoch: jax.Array
    diverged: jax.Array
    history: Metrics


def start(objective: Objective, schedule: Schedule, data: object, key: jax.Array) -> LoopState:
    """Returns the state before the first epoch, with initial weights and an empty history."""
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


def is_running(schedule: Schedule, state: LoopState) -> jax.Array:
    """Returns whether each seed has epochs and patience left, and has not diverged."""
    patient = state.epoch - state.best_epoch < (schedule.patience or schedule.max_epochs + 1)
    return (state.epoch < schedule.max_epochs) & patient & ~state.diverged


def advance(
    objective: Objective,
    schedule: Schedule,
    data: object,
    key: jax.Array,
    state: LoopState,
    until: int | jax.Array,
) -> LoopState:
    """Trains up to epoch `until`, or until the run stops.

    Random draws depend only on `key` and the epoch, so it makes no difference to the result how a
    run is divided into calls. Work that is the same in every epoch is computed once for each call.
    """
    lead = _lead(objective, data, key)
    run_epoch = hoist_invariants(
        functools.partial(_run_epoch, objective, schedule, data),
        state.weights,
        state.optimizer_state,
        key,
    )

    def body(state: LoopState) -> LoopState:
        epoch_key = jax.random.fold_in(key, state.epoch + 1 + lead)
        ran = run_epoch(state.weights, state.optimizer_state, epoch_key)
        return after_epoch(objective, schedule, state, ran, lead)

    def goes_on(state: LoopState) -> jax.Array:
        return is_running(schedule, state) & (state.epoch < until)

    def unless_stopped(_: jax.Array, state: LoopState) -> LoopState:
        return jax.tree.map(functools.partial(jnp.where, goes_on(state)), body(state), state)

    # The host need not wait for the device inside a loop whose number of iterations is known.
    stride = functools.partial(lax.fori_loop, 0, schedule.stride, unless_stopped)
    return lax.while_loop(goes_on, body if schedule.stride == 1 else stride, state)


def after_epoch(
    objective: Objective, schedule: Schedule, state: LoopState, ran: Epoch, lead: int = 0
) -> LoopState:
    """Returns the state with one more epoch in its history, and with its weights if they are best.

    `lead` is 1 if the epoch validated the weights from before its step.
    """
    epoch, (weights, optimizer_state, trained, validated) = state.epoch + 1, ran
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


def take_step(schedule: Schedule, carry: Carry, derived: Gradient) -> tuple[Carry, Metrics]:
    """Applies one gradient to the weights and the optimizer's state, and names the metrics."""
    weights, optimizer_state = carry
    (value, metrics), gradient = derived
    updates, optimizer_state = schedule.optimizer.update(gradient, optimizer_state, weights)
    return (optax.apply_updates(weights, updates), optimizer_state), {"loss": value, **metrics}


def _lead(objective: Objective, data: object, key: jax.Array) -> int:
    """Returns how many epochs the steps run ahead of validation: 0 with batches, and else 1.

    Without batches, `_run_epoch` validates the weights from before its step.
    """
    return int(jax.eval_shape(lambda: objective.batches(data, key)) is None)


# The `jit` lets `start` and `advance` share one trace. It is inlined, since `hoist_invariants` does
# not look inside calls.
@jax.jit(static_argnums=(0, 1), inline=True)
def _run_epoch(
    objective: Objective,
    schedule: Schedule,
    data: object,
    weights: optax.Params,
    optimizer_state: optax.OptState,
    key: jax.Array,
) -> Epoch:
    """Runs one epoch's steps and its validation.

    It returns the new weights, the optimizer's state, the training metrics and the validation
    metrics. With batches, the training metrics are means over the steps.
    """
    carry, batches = (weights, optimizer_state), objective.batches(data, named_key(key, "batches"))
    if batches is None:
        # Validating the weights from before the step lets XLA share all that precedes the
        # first dropout between the two passes: usually the whole first layer.
        validated = objective.validate(weights, data)
        key = after(validated, key, data)
        derived = jax.value_and_grad(objective.loss, has_aux=True)(weights, data, key)
        carry, trained = take_step(schedule, carry, derived)
        return *carry, trained, validated

    def batch_step(carry: Carry, drawn: tuple[jax.Array, jax.Array]) -> tuple[Carry, Metrics]:
        return take_step(schedule, carry, objective.batch_gradient(carry[0], data, *drawn))

    keys = jax.random.split(key, len(jax.tree.leaves(batches)[0]))
    carry, trained = lax.scan(batch_step, carry, (batches, keys))
    return *carry, jax.tree.map(jnp.mean, trained), objective.validate(carry[0], data)
