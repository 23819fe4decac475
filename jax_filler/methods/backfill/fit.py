"""Fits backfill's student, a ridge regression from the node features to the model's predictions.

The work has two stages. `regression_for` depends on the features alone, and `fit_students` then
solves for one model's predictions. `fit_backfill` runs both for users, and `harden` fits the
students of its blend with them.
"""

import dataclasses
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import core
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.contract import OUTPUT
from jax_filler.core.kinds.backfill import Backfill, for_senders
from jax_filler.core.kinds.feature_map import MOST_DIRECT, landmark_tiers, with_fewer_landmarks
from jax_filler.core.kinds.ranges import fit_range
from jax_filler.errors import FitError, InputError, check_not_traced, check_positive
from jax_filler.graph import (
    Features,
    Graph,
    GraphLike,
    StreamLike,
    prepare,
    samples_streams,
    sees_only_the_past,
    takes_graphs,
)
from jax_filler.graph.features import identity, keep_rows
from jax_filler.graph.preparation import SPARSE_BELOW
from jax_filler.graph.sharding import resident
from jax_filler.heads import Head, Multiclass, head_named, head_of_model, with_task
from jax_filler.heads.probabilities import has_probabilities
from jax_filler.linalg.ridge import RIDGES
from jax_filler.methods.backfill.regressions import (
    MOST_ROWS,
    OnColumns,
    OnLandmarks,
    Regressed,
    Regression,
    Targets,
)
from jax_filler.models.stored import has_fixed_outputs, without_unknown
from jax_filler.ops import SparseMatrix
from jax_filler.ops.host import numpy_or_jit
from jax_filler.params import schema_of, with_schema
from jax_filler.support import progress
from jax_filler.training.memory import check_program
from jax_filler.training.seeds import for_each_seed, keys_or_default

_RIDGES = np.array([*filter(None, RIDGES), 0.003, 0.001], np.float32)
FEWEST_NODES, _SPREADING_STEPS = 20, 3
_OTHER_FEATURES = "`factor` must come from `factorise_backfill`, for these very features."


@dataclasses.dataclass(frozen=True)
class BackfillReport:
    """What `fit_backfill` fitted, and how well the student imitates the model.

    Attributes:
        task: the task that decided how the model's outputs were read.
        features: a description of the student's input.
        ridge: the ridge penalty, as a multiple of the mean eigenvalue of the input's Gram matrix.
        explained: the share of the variance of the model's predictions that a student explains on
            nodes that it has not seen. Near 0, the features tell little.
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
    """The part of a student's fit that depends only on the features, and that fits can share.

    Attributes:
        regression: the feature map and the factorised regression.
        identity: the features' shape and checksum, by which a fit detects a factor of other
            features.
    """

    regression: Regression
    identity: np.ndarray


@samples_streams
@sees_only_the_past
def fit_backfill(
    model: Model,
    params: Params,
    graph: GraphLike | StreamLike,
    *,
    strength: float = 3.0,
    ridge: float | None = None,
    task: str | None = None,
    factor: BackfillFactor | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, BackfillReport | list[BackfillReport]]:
    """Hardens a trained model for nodes with few edges. It needs only the model's outputs.

    A *student*, which is a ridge regression, learns the model's predictions on `graph` from each
    node's own features. From then on the model predicts

        (1 - w) prediction + w student(features)        w = strength / (strength + degree)

    and its outputs keep their meaning: logits stay logits. For regression and embeddings, `w` fades
    where a node's features leave their training range. `harden` does better: it fits the weights,
    teaches a second student the labels, and calibrates the probabilities.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the correction beside them. An
            earlier backfill is replaced; other corrections count as part of the model.
        graph: the training graph. It may be a stream of graphs, of whose batches a bounded random
            sample is then used.
        strength: a node with this many edges gets an equal mix of the model and the student.
        ridge: the ridge penalty, as a multiple of the mean eigenvalue of the Gram matrix of the
            student's input. By default it is the one that best predicts held-out nodes.
        task: what the outputs are, as in `TaskOptions`. Params from `train` already record it.
        factor: the result of `factorise_backfill`, to share it between fits on the same features.
        key: a batch of keys, for `params` with a leading seed axis. The result does not depend on
            their values.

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
    core.check_node_outputs(model, "fit_backfill")
    model, graph, keys = (
        core.in_logits(model),
        prepare(cast(GraphLike, graph)),
        keys_or_default(key),
    )
    check_positive("strength", strength, or_zero=True)
    if ridge is not None:
        check_positive("ridge", ridge)
    head = head_of_model(params, core.output_width(model, params, graph, keys.ndim), task)
    params = core.before_fit(with_task(params, head.name), Backfill.name)
    params = with_schema(params, schema_of(params) or graph.schema)
    graph = without_unknown(params, graph)
    if factor is None:
        regression = regression_for(graph)
    elif isinstance(factor, BackfillFactor) and np.array_equal(factor.identity, _identity(graph)):
        regression = factor.regression
    else:
        raise InputError(_OTHER_FEATURES)

    def fit(params: Params, *_: object) -> tuple[Params, BackfillReport]:
        student, report = fit_students(
            model, params, graph, head, regression, ridge, is_stacked=keys.ndim > 0
        )
        arrays = cast(Arrays, {**student, "strength": np.float32(strength), head.name: 1.0})
        return core.with_correction(params, Backfill.name, {OUTPUT: arrays}), report

    return for_each_seed(fit, params, keys)


def fit_students(
    model: Model,
    params: Params,
    graph: Graph,
    head: Head,
    regression: Regression,
    ridge: float | None = None,
    labels: np.ndarray | None = None,
    is_stacked: bool = False,
) -> tuple[Arrays, BackfillReport]:
    """Fits a student to the model's predictions, and returns its arrays with a report.

    `graph` should come from `without_unknown`, and may hide nodes that the `regression` was made
    with. With `labels`, as `Head.targets` gives them, a second student learns those labels after
    they have been spread over the graph. Its columns come first in the `kernel` and `bias`, and the
    two students share one ridge. A student that `is_stacked` with other seeds' needs their shapes,
    and so keeps the landmarks that have no weight.
    """
    # Far outside the features' range, a model's unbounded outputs are safer than the student's.
    # A table has none of its own there.
    fades = not (has_probabilities(head) or has_fixed_outputs(params))
    # A given ridge is padded with NaN, so that it shares a compiled program with the search.
    ridges = _RIDGES if ridge is None else np.array([ridge, *np.nan * _RIDGES[1:]], np.float32)
    outputs = core.predict_for_program(model, params, graph)
    with progress.working("fitting backfill"):
        given = head, fades, outputs, labels, graph, regression, ridges
        check_program("backfill's fit", _fit_student, *given)
        found, findings = _fit_student(*given)
        return _checked(head, found, findings, is_stacked)


def fit_student_to(embeddings: np.ndarray, graph: Graph) -> Arrays:
    """Fits a student to `embeddings [nodes, width]`, on the nodes of a graph in one piece.

    Features that are sparse and many keep their values, with which new nodes rank better. Few are
    always read as dense ones, since a year beside some flags is no text.
    """
    is_sparse = graph.num_features > MOST_DIRECT and _census_of(graph).is_sparse
    regression = OnColumns(are_counts=False) if is_sparse else _on_landmarks(graph)
    head = head_named("link")
    arrays, _ = _checked(
        head, *_fit_student(head, True, embeddings, None, graph, regression, _RIDGES)
    )
    return {name: array for name, array in arrays.items() if name not in ("low", "high")}


def student_outputs(student: Arrays, graph: Graph, is_needed: np.ndarray) -> np.ndarray:
    """Returns the student's predictions `[nodes, width]`. Rows outside the mask are arbitrary."""
    return np.asarray(jax.jit(for_senders)(student, graph.nodes, graph, is_needed))


@sees_only_the_past
def factorise_backfill(graph: GraphLike) -> BackfillFactor:
    """Does the part of `fit_backfill` that depends only on the features: most of it, if dense.

    Pass the result as `factor` to the fit of any model on the same nodes and features.

    Example:
        >>> factor = jf.factorise_backfill(graph)
        >>> repaired, _ = jf.fit_backfill(model, params, graph, factor=factor)
    """
    check_not_traced("factorise_backfill", "`model.apply` with the fitted params", graph)
    graph = prepare(graph)
    return BackfillFactor(regression_for(graph), np.asarray(_identity(graph)))


def regression_for(graph: Graph) -> Regression:
    """Returns the regression that suits the graph's features, ready for any targets."""
    if (count := np.count_nonzero(graph.node_mask)) < FEWEST_NODES:
        raise InputError(f"backfill needs {FEWEST_NODES} nodes or more, but there are {count}.")
    return OnColumns(are_counts=True) if _census_of(graph).is_sparse else _on_landmarks(graph)


def _on_landmarks(graph: Graph) -> OnLandmarks:
    """Draws the sample of nodes that a student of dense features learns from, and sums over it."""
    # The sample is drawn in the caller's numbering of the nodes. Its size does not depend on how
    # many are hidden, so that fits on one graph share a compiled program.
    mask = np.asarray(graph.node_mask)
    nodes = np.flatnonzero(mask)[np.argsort(np.asarray(graph.numbers)[mask], kind="stable")]
    size = min(graph.num_nodes, MOST_ROWS)
    sample = np.resize(np.random.default_rng(0).permutation(nodes), size).astype(np.int32)
    are_words = graph.num_features > MOST_DIRECT and _census_of(graph).could_be_counts
    tiers, is_counted = landmark_tiers(graph.num_nodes), np.arange(size) < len(nodes)
    return _summed(graph, sample, is_counted, tiers, are_words)


class _Census(NamedTuple):
    """What decides on the feature map. It goes by the values, as storage must change no result."""

    is_sparse: bool
    could_be_counts: bool


def _census_of(graph: Graph) -> _Census:
    entries, lowest = _count_in(graph)
    share = float(entries) / (np.count_nonzero(graph.node_mask) * graph.num_features)
    return _Census(bool(share < SPARSE_BELOW), bool(share < 1 / 2 and float(lowest) >= 0))


@takes_graphs()
def _count_in(graph: Graph) -> tuple[jax.Array, jax.Array]:
    tables = graph.nodes, graph.node_mask
    return _count(*(tables if graph.is_divided else resident(tables)))


@numpy_or_jit()
def _count(h: Features, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the number of non-zeros in the rows of `mask`, and `min(0, lowest entry of h)`."""
    if isinstance(h, SparseMatrix):
        counts, h = (h.values != 0) & h.index.at_rows(mask), h.values
    else:
        counts = (h != 0).sum(axis=1) * mask
    return counts.sum(dtype=np.float32), h.min(initial=0)


@takes_graphs()
def _identity(graph: Graph) -> jax.Array:
    return identity(graph.nodes, graph.node_mask)


@takes_graphs(node_ids=("sample",), returns="intermediate")
@jax.jit(static_argnums=(3, 4))
@jax.default_matmul_precision("highest")
def _summed(
    graph: Graph, sample: jax.Array, is_counted: jax.Array, tiers: tuple[int, ...], are_words: bool
) -> OnLandmarks:
    return OnLandmarks.of(graph.nodes, sample, is_counted, tiers, are_words)


class _Findings(NamedTuple):
    """The scalars that `_fit_student` returns for the checks on the host."""

    has_finite_outputs: jax.Array
    has_finite_weights: jax.Array
    gives_probabilities: jax.Array


@takes_graphs(by_node=("labels",))
@jax.jit(static_argnums=(0, 1))
@jax.default_matmul_precision("highest")
def _fit_student(
    head: Head,
    fades: bool,
    outputs: jax.Array,
    labels: jax.Array | None,
    graph: Graph,
    regression: Regression,
    ridges: jax.Array,
) -> tuple[Regressed, _Findings]:
    """Regresses the predictions, and any labels, on the features, with the best of the `ridges`.

    With `fades`, the student's arrays include each feature's range.
    """
    mask = graph.node_mask
    predictions = jnp.where(mask[:, None], head.link(outputs), 0)
    if labels is not None:
        taught = jnp.where(mask[:, None], _spread(labels, predictions, graph), 0)
        predictions = jnp.concatenate([taught, predictions], axis=1)
    classes = outputs.shape[1] if isinstance(head, Multiclass) else 0
    found = regression.solve(graph, Targets(predictions, classes, fades), ridges)
    ranges = fit_range(keep_rows(graph.nodes, mask), mask) if fades else {}
    is_distribution = (outputs.min(axis=1) >= 0) & (abs(outputs.sum(axis=1) - 1) < 1e-2)
    return found._replace(student={**found.student, **ranges}), _Findings(
        jnp.isfinite(predictions).all(),
        jnp.isfinite(found.student["bias"]).all(),
        (is_distribution | ~mask).all(),
    )


def _spread(labels: jax.Array, predictions: jax.Array, graph: Graph) -> jax.Array:
    """Returns the known labels, and elsewhere the predictions smoothed by label propagation.

    In each step, a node without a label takes the mean of its own prediction and its neighbours'
    current values.
    """
    if labels.ndim == 1:  # classes, with -1 for an unknown one
        is_known, labels = labels[:, None] >= 0, jax.nn.one_hot(labels, predictions.shape[1])
    else:
        is_known = ~jnp.isnan(labels)
    links = graph.link_weights(weighted=False)
    is_node = graph.node_mask[:, None]
    count = 1 + graph.propagate(links, is_node.astype(jnp.float32))

    def step(_: jax.Array, values: jax.Array) -> jax.Array:
        neighbours = graph.propagate(links, jnp.where(is_node, values, 0))
        return jnp.where(is_known, labels, (predictions + neighbours) / count)

    return jax.lax.fori_loop(0, _SPREADING_STEPS, step, jnp.where(is_known, labels, predictions))


def _checked(
    head: Head, found: Regressed, findings: _Findings, is_stacked: bool = False
) -> tuple[Arrays, BackfillReport]:
    """Returns the student and its report, or raises if the findings show a failed fit."""
    student, features = found.student, "words in rows of unit length"
    found, findings = jax.device_get((found._replace(student={}), findings))
    if not findings.has_finite_outputs:
        raise FitError("The model's outputs are not finite. Check its weights and its input.")
    if findings.gives_probabilities and has_probabilities(head):
        raise InputError("The model's outputs are probabilities. Give it without its softmax.")
    if not findings.has_finite_weights:
        raise FitError("backfill's regression is not finite. Pass a larger ridge.")
    if found.landmarks is not None:
        features = f"each node's likeness to {found.landmarks:,} landmarks"
        student = student if is_stacked else with_fewer_landmarks(student, int(found.landmarks))
    ridge = float(str(found.ridge))  # 0.3 as it was given, not as float32 has it
    scores = float(found.explained), bool(found.converged)
    return student, BackfillReport(head.name, features, ridge, *scores)
