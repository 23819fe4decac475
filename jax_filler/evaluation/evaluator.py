"""`evaluate`, which tabulates the test scores of any predictors as the graph shifts.

A predictor is any function from a graph to outputs, so one table can compare a model before and
after a repair. This file checks the user's input, and `scoring.py` does the scoring.
"""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import jax
import jraph
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_choice
from jax_filler.evaluation.groups import GROUPS, NodeTraits
from jax_filler.evaluation.scenarios import LEVELS, Stage, stage
from jax_filler.evaluation.scoring import Scorer, Scores, score_under_shift
from jax_filler.graph import Graph, GraphLike, Split, prepare
from jax_filler.graph.sharding import resident
from jax_filler.heads import Head, Multiclass, choose_head
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.masks import check_mask, check_varied, nodes_owning
from jax_filler.heads.probabilities import are_probabilities
from jax_filler.ops.host import Array, numpy_or_jit, widened

if TYPE_CHECKING:
    import pandas as pd

Predict = Callable[[GraphLike], ArrayLike | jraph.GraphsTuple]


def evaluate(
    predict: Predict | Mapping[str, Predict],
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    scenario: str | Stage = "removal",
    levels: Sequence[float] | None = None,
    group: str = "all",
    prepared: bool | None = None,
    task: str | None = None,
    metric: MetricOption = None,
) -> "pd.DataFrame":
    """Returns test scores as the graph shifts, with a row per level and a column per predictor.

    A level is how far the graph has shifted, such as the share of edges removed. The table's
    `attrs` hold the `task`, the `metric`, and as `constant` the score of always giving the majority
    class or the mean. It warns if a predictor does no better than that at the first level.

    Args:
        predict: a function from a graph to a model's outputs or probabilities `[nodes, width]`, or
            to classes `[nodes]`; or several by name, such as `{"before": ..., "after": ...}`. All
            see the same graphs, which for links lack every pair that is not a training pair.
        graph: the intact graph.
        labels: the labels, in the form that `train` takes.
        split: the split, whose test rows are scored.
        key: the random key that decides which edges change.
        scenario: `"removal"` or `"noise"`. `"restoration"` and `"new-nodes"` also change what
            training sees, so for those pass the `Stage` from `jax_filler.stage`, on whose
            `training_graph` you trained.
        levels: the levels to score at, between 0 and 1. By default they are the scenario's.
        group: `"all"`, or a third of the scored nodes. `"head"` and `"tail"` have the highest and
            the lowest degrees. For classes, `"homophilous"` and `"heterophilous"` have the highest
            and the lowest share of neighbours in their own class.
        prepared: whether to hand `predict` a `Graph`, whose shapes do not change as edges go, so
            that a jitted `model.apply` compiles once. By default it gets a plain
            `jraph.GraphsTuple`, unless the graph is weighted or divided among devices, or its
            features were a SciPy matrix.
        task: see `TaskOptions`.
        metric: see `TaskOptions`.

    Example:
        >>> table = jf.evaluate(
        ...     lambda shifted: model.apply(params, shifted),
        ...     graph, data.labels, data.split, key=key, levels=(0, 1), prepared=True,
        ... )
        >>> list(table.columns), table.attrs["task"]
        (['accuracy'], 'multiclass')
    """
    import pandas as pd

    check_choice("group", group, GROUPS)
    if scenario in ("restoration", "new-nodes"):
        raise InputError(
            f"The scenario {scenario!r} changes the training graph too. Draw it with "
            "jax_filler.stage, train on its training_graph, and pass it as `scenario`."
        )
    graph = prepare(graph)
    predictors = predict if isinstance(predict, Mapping) else {"": predict}
    head, checked = choose_head(labels, graph.num_nodes, None, task)
    drawn, rows = _scored_rows(head, checked, graph, split, scenario, group, key)
    levels = LEVELS[drawn.name] if levels is None else levels

    seen = np.asarray(split.train) & head.known(checked)
    is_plain = graph.fits_a_tuple if prepared is None else not prepared

    def graph_at(level: float) -> GraphLike:
        shifted = head.messages(drawn.graph_at(level), checked, ~np.asarray(split.train))
        return shifted.to_graphs_tuple() if is_plain else shifted

    def checked_call(name: str, shifted: GraphLike) -> Array:
        return _array(name, predictors[name](shifted), graph.num_nodes)

    # Only a first prediction tells how many outputs there are, which can settle the task.
    calls = {name: functools.partial(checked_call, name) for name in predictors}
    first = score_under_shift(calls, graph_at, levels[:1] if len(levels) else [0.0], resident)
    width = max((found.shape[1] for (found,) in first.values() if found.ndim == 2), default=None)
    head, _ = choose_head(labels, graph.num_nodes, width, task, metric, split=split)
    targets = head.targets(checked, np.isin(np.arange(len(checked)), rows), graph)
    scorer, taught = Scorer(head, targets, {group: rows}), checked[seen if seen.any() else rows]
    constant = scorer.constant(taught, (graph.num_nodes, width or 1))[group]
    if np.isnan(constant):
        check_varied("split.test", head, targets[rows])

    def as_outputs(name: str, given: Array) -> Array:
        return _as_outputs(name, given, head, checked[rows], taught)

    scores = {name: [scorer(as_outputs(name, found))] for name, (found,) in first.items()}
    for name, (found,) in scores.items():
        if doubt := _doubt(head, found, constant):
            warnings.warn(f"{_called(name)} {doubt}.", stacklevel=2)
    calls = {name: lambda g, name=name: as_outputs(name, checked_call(name, g)) for name in calls}  # type: ignore[misc]
    for name, rest in score_under_shift(calls, graph_at, levels[1:], scorer).items():
        scores[name] += rest
    table = {
        name or head.metric.name: [found.by_group[group] for found in row[: len(levels)]]
        for name, row in scores.items()
    }
    frame = pd.DataFrame(table, index=pd.Index(levels, name="level"))
    frame.attrs.update(task=head.name, metric=head.metric.name, constant=constant)
    return frame


def _scored_rows(
    head: Head,
    labels: np.ndarray,
    graph: Graph,
    split: Split,
    scenario: str | Stage,
    group: str,
    key: jax.Array,
) -> tuple[Stage, np.ndarray]:
    """Returns the scenario as a drawn `Stage`, and the positions of the `group`'s rows."""
    test, owners = (
        check_mask("split.test", split.test, head, labels, graph),
        head.nodes_of(labels)[:, 0],
    )
    if isinstance(scenario, str):
        scenario = stage(
            scenario, graph, nodes_owning(head, labels, test, graph.num_nodes), key=key
        )
    scored = scenario.scored[owners] & (head.known(labels) if head.is_by_node else test)
    reads_edges = isinstance(head, Multiclass) and group.endswith("philous")
    groups = NodeTraits.of(graph, labels if reads_edges else None).groups(scored, owners)
    if group not in groups:
        raise InputError(f"The group {group!r} needs classes, but the task is {head.name!r}.")
    return scenario, groups[group]


def _doubt(head: Head, scores: Scores, constant: float) -> str | None:
    """Returns a phrase for a warning if a predictor seems to have learnt nothing, or else None."""
    if scores.is_one_class:
        return "gives every scored node the same class"
    if head.metric.points_lost(constant, *scores.by_group.values()) >= 0:
        return f"does no better than a constant, which scores {constant:.3g}"
    return None


def _called(name: str) -> str:
    return f"The predictor {name!r}" if name else "The predictor"


def _array(name: str, output: ArrayLike | jraph.GraphsTuple, num_nodes: int) -> Array:
    """Returns a predictor's result as an array, checked for a row per node and for NaN."""
    given = getattr(output, "nodes", output)
    array = resident(given) if isinstance(given, jax.Array) else np.asarray(given)
    if array.ndim not in (1, 2) or len(array) != num_nodes:
        raise _unfit(name, array, num_nodes)
    if _has_nan(array):
        raise InputError(f"{_called(name)} gave NaN logits.")
    return array


@numpy_or_jit()
def _has_nan(array: Array) -> Array:
    return (array != array).any()


def _as_outputs(
    name: str, output: Array, head: Head, labels: np.ndarray, taught: np.ndarray
) -> Array:
    """Converts a predictor's classes, probabilities or values to outputs `[nodes, width]`.

    The model needs an output for each of the training labels, `taught`, but not for a class that
    only appears among the scored `labels`.
    """
    if isinstance(head, Multiclass) and output.dtype.kind in "biu" and output.size == len(output):
        # A negative class, which is no answer, becomes one that no node has.
        classes = np.asarray(output, int).ravel()
        return head.ideal(np.where(classes < 0, labels.max() + 1, classes), labels.max() + 1)
    if output.ndim == 1 and head.name != "regression":
        raise _unfit(name, output, len(output))
    output = output.reshape(len(output), -1)
    if are_probabilities(head, output):
        output = head.unlink(head.as_predictions(widened(output)), output.shape[1])
    head.check_width(taught, output.shape[1])
    return output


def _unfit(name: str, output: Array, num_nodes: int) -> InputError:
    return InputError(
        f"{_called(name)} must give logits [{num_nodes}, classes] or integer classes "
        f"[{num_nodes}], but gave {output.dtype} of shape {output.shape}."
    )
