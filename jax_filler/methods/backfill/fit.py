"""Fitting backfill's student: a ridge regression from the features to the model's predictions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import core, progress
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.corrections import OUTPUT
from jax_filler.errors import FitError, InputError, check_not_traced, check_positive
from jax_filler.graph import Features, Graph, GraphLike, prepare, sees_only_the_past
from jax_filler.graph.features import identity, keep_rows, transposed_linear
from jax_filler.graph.preparation import SPARSE_BELOW
from jax_filler.heads import Head, head_of_model, with_task
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.linalg import Gram, IterativeFactor, NormalEquations
from jax_filler.linalg.ridge import RIDGES, choose_ridge, held_out_rows, is_held_out
from jax_filler.methods.backfill.student import Backfill, fit_phi, fit_range, phi, sum_over_rows
from jax_filler.ops import SparseMatrix, tall
from jax_filler.training.memory import check_program
from jax_filler.training.seeds import for_each_seed, keys_or_default

_RIDGES = np.array([ridge for ridge in RIDGES if ridge], np.float32)
_FEWEST_NODES = 20
_OTHER_FEATURES = "`factor` must come from `factorise_backfill`, for these very features."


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
    """What a student's fit needs of the features.

    Attributes:
        arrays: those of `phi`.
        means: of `phi`, `[3, width]`: over all rows, those that fit a trial, and the held-out ones.
        equations: of the centred `phi`, over the same three.
        identity: by which it knows the features again.
        rows: the mask of the nodes that count.
    """

    arrays: Arrays
    means: jax.Array
    equations: tuple[NormalEquations, ...]
    identity: jax.Array
    rows: jax.Array


@sees_only_the_past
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
) -> tuple[Params, BackfillReport | list[BackfillReport]]:
    """Hardens a trained model for nodes with few edges. It needs only the model's outputs.

    A student learns the model's predictions on `graph` from each node's own features, in closed
    form. From then on the model predicts

        (1 - w) prediction + w student(features)        w = strength / (strength + degree)

    and its outputs keep their meaning: logits stay logits. For values and embeddings, `w` fades
    where a node's features leave their training range. `harden` also picks the strength, and
    calibrates the probabilities.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the correction beside them.
            An earlier backfill is replaced; other corrections count as part of the model.
        graph: the training graph.
        strength: the degree at which the student has half the say.
        ridge: a multiple of the mean eigenvalue; by default chosen on a tenth of the nodes.
        task: what the outputs are, as in `TaskOptions`. Params from `train` know it.
        factor: from `factorise_backfill`, to share it between fits on the same features.
        key: a batch of keys, for `params` with a leading seed axis. Nothing is drawn.

    Returns:
        The params, and a `BackfillReport`; for a batch of keys, a list of them.

    Raises:
        InputError: for a bad option, an unknown task, under 20 nodes, or a `factor` of other
            features.
        FitError: if the model's outputs are not finite.

    Example:
        >>> repaired, report = jf.fit_backfill(model, params, graph)
        >>> jf.describe_corrections(repaired)
        'output: backfill with strength 3'
    """
    check_not_traced("fit_backfill", "`model.apply` with its result", params, graph, key)
    model, graph, keys = core.in_logits(model), prepare(graph), keys_or_default(key)
    check_positive("strength", strength, or_zero=True)
    if ridge is not None:
        check_positive("ridge", ridge)
    head = head_of_model(params, core.output_width(model, params, graph, keys.ndim), task)
    params = core.before_fit(with_task(params, head.name), Backfill.name)
    if factor is None:
        factor = factorise_backfill(graph)
    elif not (
        isinstance(factor, BackfillFactor)
        and (len(factor.rows), len(factor.arrays["scales"])) == graph.nodes.shape
    ):
        raise InputError(_OTHER_FEATURES)
    # Of one length, so that a given ridge and a search share a program.
    ridges = _RIDGES if ridge is None else np.array([ridge, *np.nan * _RIDGES[1:]], np.float32)

    def fit(params: Params, *_: Any) -> tuple[Params, BackfillReport]:
        outputs = core.predict(model, params, graph)
        with progress.working("fitting backfill"):
            check_program("backfill's fit", _fit_student, head, outputs, graph, factor, ridges)
            arrays, findings = _fit_student(head, outputs, graph, factor, ridges)
            report = _checked_report(head, factor, jax.device_get(findings))
        arrays = {**factor.arrays, **arrays, "strength": np.float32(strength), head.name: 1.0}
        return core.with_correction(params, Backfill.name, {OUTPUT: arrays}), report

    return for_each_seed(fit, params, keys)


@sees_only_the_past
def factorise_backfill(graph: GraphLike) -> BackfillFactor:
    """Most of a fit's work. It serves every model on the same nodes and features.

    Example:
        >>> factor = jf.factorise_backfill(graph)
        >>> repaired, _ = jf.fit_backfill(model, params, graph, factor=factor)
    """
    check_not_traced("factorise_backfill", "`model.apply` with the fitted params", graph)
    graph = prepare(graph)
    h, mask = graph.nodes, np.asarray(graph.node_mask)
    if (count := np.count_nonzero(mask)) < _FEWEST_NODES:
        raise InputError(f"backfill needs {_FEWEST_NODES} nodes or more, but there are {count}.")
    # By the data and not by how it is stored, which must not change a result.
    if isinstance(h, SparseMatrix):
        entries = np.count_nonzero(np.asarray(h.values)[mask[np.asarray(h.index.rows)]])
    else:
        entries = np.count_nonzero(np.asarray(h), axis=1)[mask].sum()
    return _factorise(h, graph.node_mask, bool(entries < SPARSE_BELOW * count * h.shape[1]))


@jax.jit(static_argnums=2)
@jax.default_matmul_precision("highest")
def _factorise(nodes: Features, mask: jax.Array, is_sparse: bool) -> BackfillFactor:
    h = keep_rows(nodes, mask)
    arrays, masks = fit_phi(h, mask, is_sparse), _three_masks(mask)
    counts = jnp.maximum(masks.sum(axis=1, dtype=jnp.float32), 1)
    if "mixing" in arrays:

        def moments(features: jax.Array) -> tuple[jax.Array, jax.Array]:
            return tall.gram(features), features.sum(axis=0)

        whole = sum_over_rows(moments, arrays, h, mask)
        held = sum_over_rows(moments, arrays, *held_out_rows(h, mask))
        products, sums = map(_three_parts, whole, held)
        means = sums / counts[:, None]
        equations: Any = map(Gram.centred, products, means, counts)
    else:
        features = keep_rows(phi(arrays, h), mask)
        means = (transposed_linear(features, masks.T.astype(jnp.float32)) / counts).T
        parts = features, *(keep_rows(features, rows) for rows in masks[1:])
        equations = map(IterativeFactor.centred, parts, means, counts)
    return BackfillFactor(arrays, means, tuple(equations), identity(nodes, mask), mask)


class _Findings(NamedTuple):
    has_same_features: jax.Array
    has_finite_outputs: jax.Array
    has_finite_weights: jax.Array
    gives_probabilities: jax.Array
    ridge: jax.Array
    explained: jax.Array
    converged: jax.Array | bool


@jax.jit(static_argnums=0)
@jax.default_matmul_precision("highest")
def _fit_student(
    head: Head, outputs: jax.Array, graph: Graph, factor: BackfillFactor, ridges: jax.Array
) -> tuple[Arrays, _Findings]:
    h, mask = keep_rows(graph.nodes, graph.node_mask), graph.node_mask
    counts = jnp.maximum(_three_masks(mask).sum(axis=1, dtype=jnp.float32), 1)[:, None]
    predictions = head.link(outputs)
    mean = predictions.sum(axis=0, where=mask[:, None]) / counts[0]
    centred: Any = keep_rows(predictions - mean, mask)
    held_h, is_held, rows = held_out_rows(h, mask, centred)
    held: Any = keep_rows(rows, is_held)
    # The held-out rows and the others are each centred on a mean of their own.
    offsets = _three_parts(jnp.zeros_like(mean), held.sum(axis=0))
    products = _three_parts(
        sum_over_rows(transposed_linear, factor.arrays, h, mask, centred),
        sum_over_rows(transposed_linear, factor.arrays, held_h, is_held, held),
    )
    rights = products - factor.means[:, :, None] * offsets[:, None, :]
    whole, *trial = zip(factor.equations, rights, strict=True)
    choice = choose_ridge(trial[0], trial[1], ridges)
    kernel, converged = whole[0].solve_normal(whole[1], choice.ridge, choice.weights)
    arrays = {"kernel": kernel, "bias": mean - factor.means[0] @ kernel}
    if not has_probabilities(head):
        arrays |= fit_range(h, mask)
    squares = (held**2).sum() - (offsets[2] ** 2 / counts[2]).sum()
    is_distribution = (outputs.min(axis=1) >= 0) & (abs(outputs.sum(axis=1) - 1) < 1e-2)
    return arrays, _Findings(
        (factor.identity == identity(graph.nodes, mask)).all(),
        jnp.isfinite(mean).all(),
        jnp.isfinite(arrays["bias"]).all(),
        (is_distribution | ~mask).all(),
        choice.ridge,
        jnp.where(squares > 0, choice.gain / squares, 0),
        converged,
    )


def _checked_report(head: Head, factor: BackfillFactor, found: _Findings) -> BackfillReport:
    if not found.has_same_features:
        raise InputError(_OTHER_FEATURES)
    if not found.has_finite_outputs:
        raise FitError("The model's outputs are not finite. Check its weights and its input.")
    if found.gives_probabilities and has_probabilities(head):
        raise InputError("The model's outputs are probabilities. Give it without its softmax.")
    if not found.has_finite_weights:
        raise FitError("backfill's regression is not finite. Pass a larger ridge.")
    features = "standardised columns" if "mean" in factor.arrays else "rows of unit length"
    features += " and random ReLUs of them" * ("mixing" in factor.arrays)
    ridge = float(str(found.ridge))  # 0.3 as it was given, not as float32 has it
    return BackfillReport(head.name, features, ridge, float(found.explained), bool(found.converged))


def _three_masks(mask: jax.Array) -> jax.Array:
    """All rows, those that fit a trial, and the held-out ones."""
    return jnp.stack([mask, mask & ~is_held_out(mask), is_held_out(mask)])


def _three_parts(whole: jax.Array, held: jax.Array) -> jax.Array:
    """A sum over each of `_three_masks`."""
    return jnp.stack([whole, whole - held, held])
