"""Fitting backfill's student: a ridge regression from the features to the model's predictions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.core import (
    Arrays,
    Model,
    Params,
    before_fit,
    output_width,
    predict,
    with_correction,
)
from jax_filler.core.corrections import OUTPUT
from jax_filler.errors import FitError, InputError, check_positive
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.graph.features import dense, identity, keep_rows
from jax_filler.graph.preparation import SPARSE_BELOW
from jax_filler.heads import Head, head_of_model
from jax_filler.linalg import Gram, IterativeFactor
from jax_filler.linalg.ridge import RIDGES
from jax_filler.methods.backfill.student import Backfill, correlate, fit_phi, phi
from jax_filler.ops.bits import as_key
from jax_filler.training.seeds import for_each_seed

_EVERY_TENTH = slice(None, None, 10)  # the rows on which the ridge is chosen
_RIDGES = tuple(ridge for ridge in RIDGES if ridge)
_FEWEST_NODES = 20


@dataclasses.dataclass(frozen=True)
class BackfillReport:
    """What `fit_backfill` did.

    Attributes:
        task: for which the outputs were taken.
        features: what the student reads, in words.
        ridge: as a multiple of the mean eigenvalue.
        explained: the share of the variance of the model's predictions that a student explains on
            a tenth of the nodes that it has not seen. Near 0, the features tell little.
        converged: false if an iterative solver ran out of steps.
    """

    task: str
    features: str
    ridge: float
    explained: float
    converged: bool

    def __str__(self) -> str:
        return (
            f"backfill for the task {self.task!r}, on {self.features}, with ridge {self.ridge:g}.\n"
            f"On unseen nodes it explains {self.explained:z.0%} of the model's predictions."
            + "\nThe solver did not converge. Pass a larger ridge."
            * (not self.converged)
        )


class BackfillFactor(NamedTuple):
    """`phi`'s arrays and mean, and its normal equations for all, most and the held-out rows."""

    arrays: Arrays
    mean: jax.Array
    systems: tuple[Any, Any, Any]
    identity: jax.Array


def fit_backfill(
    model: Model,
    params: Params,
    graph: GraphLike,
    *,
    strength: float = 3.0,
    ridge: float | None = None,
    task: str | None = None,
    factor: BackfillFactor | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, Any]:
    """Hardens a trained model for nodes with few edges. It needs only the model's outputs.

    A student learns the model's predictions on `graph` from each node's own features, in closed
    form. From then on the model predicts

        (1 - w) prediction + w student(features)        w = strength / (strength + degree)

    and its outputs keep their meaning: logits stay logits. Where edges mislead, this can do harm;
    `harden` checks for that.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the correction beside them.
            An earlier backfill is replaced; other corrections count as part of the model.
        graph: the training graph.
        strength: the degree at which the student has half the say.
        ridge: a multiple of the mean eigenvalue; by default chosen on a tenth of the nodes.
        task: what the outputs are, as in `TaskOptions`. Params from `train` know it. For others,
            several outputs are taken for the logits of classes, and one output needs a `task`.
        factor: from `factorise_backfill`, to share it between fits on the same features.
        key: a batch of keys, for `params` with a leading seed axis. Nothing is drawn.

    Returns:
        The params, and a `BackfillReport`; for a batch of keys, a list of them.

    Raises:
        InputError: for a bad option, under 20 nodes, or a `factor` of other features.
        FitError: if the model's outputs are not finite.
    """
    graph, keys = prepare(graph), as_key(jax.random.key(0) if key is None else key)
    check_positive("strength", strength, or_zero=True)
    if ridge is not None:
        check_positive("ridge", ridge)
    head = head_of_model(params, output_width(model, params, graph, keys.ndim), task)
    if factor is None:
        factor = factorise_backfill(graph)
    elif not (
        isinstance(factor, BackfillFactor)
        and (factor.identity == identity(graph.nodes, graph.node_mask)).all()
    ):
        raise InputError("`factor` must come from `factorise_backfill`, for these very features.")

    def fit(params: Params, *_: Any) -> tuple[Params, BackfillReport]:
        outputs = predict(model, before_fit(params, Backfill.name), graph)
        if head.forms[0] == "labels" and _are_probabilities(np.asarray(outputs)[graph.node_mask]):
            raise InputError("The model's outputs are probabilities. Give it without its softmax.")
        arrays, report = fit_student(head, outputs, graph, factor, ridge)
        arrays = {**arrays, "strength": jnp.float32(strength)}
        return with_correction(params, Backfill.name, {OUTPUT: arrays}), report

    return for_each_seed(fit, params, keys)


def factorise_backfill(graph: GraphLike) -> BackfillFactor:
    """Most of a fit's work. It serves every model on the same nodes and features."""
    graph = prepare(graph)
    if (count := np.count_nonzero(graph.node_mask)) < _FEWEST_NODES:
        raise InputError(f"backfill needs {_FEWEST_NODES} nodes or more, but there are {count}.")
    # By the data and not by how it is stored, which must not change a result.
    h: Any = keep_rows(graph.nodes, graph.node_mask)
    entries = int(jnp.count_nonzero(getattr(h, "values", h)))
    return _factorise(graph, entries < SPARSE_BELOW * count * h.shape[1])


def fit_student(
    head: Head, outputs: jax.Array, graph: Graph, factor: BackfillFactor, ridge: float | None
) -> tuple[Arrays, BackfillReport]:
    """Weakens the ridge for as long as that lowers the error on the held-out rows."""
    (whole, most, held), offset, squares = _right_sides(head, outputs, graph, factor)
    if not np.isfinite(offset).all():
        raise FitError("The model's outputs are not finite. Check its weights and its input.")
    guess, best, most_explained = jnp.zeros_like(whole), ridge or _RIDGES[0], -np.inf
    for candidate in _RIDGES if ridge is None else (ridge,):
        weights, _ = _solve(factor.systems[1], most, candidate, guess)
        explained = float(_explained(factor.systems[2], held, weights, squares))
        if not explained > most_explained:
            break
        guess, best, most_explained = weights, candidate, explained
    kernel, converged = _solve(factor.systems[0], whole, best, guess)
    bias = np.asarray(offset) - np.asarray(factor.mean, float) @ np.asarray(kernel, float)
    if not np.isfinite(bias).all():
        raise FitError("backfill's regression is not finite. Pass a larger ridge.")
    arrays = {"kernel": kernel, "bias": jnp.asarray(bias, jnp.float32), head.name: jnp.float32(1)}
    features = "standardised columns" if "mean" in factor.arrays else "rows of unit length"
    features += " and random ReLUs of them" * ("mixing" in factor.arrays)
    report = BackfillReport(head.name, features, best, most_explained, bool(converged))
    return {**factor.arrays, **arrays}, report


def _are_probabilities(outputs: np.ndarray) -> bool:
    return outputs.min() >= 0 and abs(outputs.sum(axis=1) - 1).max() < 1e-4


def _masks(graph: Graph) -> list[jax.Array]:
    """All rows, most of them, and the others."""
    held = jnp.zeros_like(graph.node_mask).at[_EVERY_TENTH].set(True)
    return [graph.node_mask, graph.node_mask & ~held, graph.node_mask & held]


@jax.jit(static_argnums=1)
@jax.default_matmul_precision("highest")
def _factorise(graph: Graph, is_sparse: bool) -> BackfillFactor:
    h, masks = keep_rows(graph.nodes, graph.node_mask), _masks(graph)
    arrays, members = fit_phi(h, graph.node_mask, is_sparse), jnp.stack(masks, 1).astype("float32")
    counts = jnp.maximum(members.sum(axis=0), 1)
    means = (correlate(arrays, h, masks[0], members) / counts).T
    if "mixing" in arrays:
        whole = correlate(arrays, h, masks[0], None)
        held = correlate(arrays, dense(h)[_EVERY_TENTH], masks[0][_EVERY_TENTH], None)
        parts, centred = [whole, whole - held, held], Gram.centred
    else:
        parts = [keep_rows(phi(arrays, h), mask) for mask in masks]  # type: ignore[misc]
        centred = IterativeFactor.centred  # type: ignore[assignment]
    systems: Any = tuple(map(centred, parts, means, counts))
    return BackfillFactor(arrays, means[0], systems, identity(graph.nodes, graph.node_mask))


@jax.jit(static_argnums=0)
@jax.default_matmul_precision("highest")
def _right_sides(
    head: Head, outputs: jax.Array, graph: Graph, factor: BackfillFactor
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """For each system; then the predictions' mean, and their held-out sum of squares."""
    predictions, masks = head.link(outputs), _masks(graph)
    means = [keep_rows(predictions, m).sum(axis=0) / jnp.maximum(m.sum(), 1) for m in masks]  # type: ignore[union-attr]
    centred: Any = [keep_rows(predictions - mean, m) for mean, m in zip(means, masks, strict=True)]
    h = keep_rows(graph.nodes, graph.node_mask)
    rights = correlate(factor.arrays, h, graph.node_mask, jnp.concatenate(centred, axis=1))
    return jnp.split(rights, 3, axis=1), means[0], (centred[2] ** 2).sum()


@jax.jit
@jax.default_matmul_precision("highest")
def _solve(system: Any, right: jax.Array, ridge: float, guess: jax.Array) -> Any:
    return system.solve_normal(right, ridge, guess)


@jax.jit
@jax.default_matmul_precision("highest")
def _explained(system: Any, right: jax.Array, weights: jax.Array, squares: jax.Array) -> jax.Array:
    gained = (weights * (2 * right - system.times(weights))).sum()
    return jnp.where(squares > 0, gained / squares, 0)
