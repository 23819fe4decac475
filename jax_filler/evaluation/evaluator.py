"""The before-and-after table, for any function that predicts from a graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError, check_choice
from jax_filler.evaluation.groups import GROUPS, NodeTraits
from jax_filler.evaluation.scenarios import LEVELS as DEFAULT_LEVELS
from jax_filler.evaluation.scenarios import Stage, stage
from jax_filler.graph import Graph, GraphLike, Split, prepare
from jax_filler.training.task import check_labels, check_mask

if TYPE_CHECKING:
    import pandas as pd

Predict = Callable[[Any], ArrayLike]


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
    prepared: bool = False,
) -> "pd.DataFrame":
    """Test accuracy as the graph shifts: a row for each level, a column for each predictor.

    Args:
        predict: a function from a graph to logits `[nodes, classes]` or to classes `[nodes]`, or
            several by name, such as `{"before": ..., "after": ...}`. All see the same graphs.
        graph: the intact graph.
        labels: `[nodes]`, integer classes.
        split: its test nodes are scored.
        key: decides which edges change.
        scenario: `"removal"` or `"noise"`. The other two also change what training sees: pass
            the `Stage` from `jax_filler.stage`, on whose `training_graph` you trained.
        levels: between 0 and 1; by default the scenario's.
        group: `"all"`, or a third of the nodes: `"head"`, `"tail"`, `"homophilous"` or
            `"heterophilous"`.
        prepared: hand `predict` a `Graph`, whose shapes do not change as edges go, so that a
            jitted `model.apply` compiles once. By default it gets a plain `jraph.GraphsTuple`.
    """
    import pandas as pd

    check_choice("group", group, GROUPS)
    graph = prepare(graph)
    labels = check_labels(labels, graph.num_nodes)
    test = check_mask("split.test", split.test, labels, graph.node_mask)
    if isinstance(scenario, str):
        if scenario in ("restoration", "new-nodes"):
            raise InputError(
                f"The scenario {scenario!r} changes the training graph too. Draw it with "
                "jax_filler.stage, train on its training_graph, and pass it as `scenario`."
            )
        scenario = stage(scenario, graph, test, key=key)
    nodes = NodeTraits.of(graph, labels).groups(scenario.scored)[group]
    predictors = predict if isinstance(predict, Mapping) else {"accuracy": predict}
    levels = DEFAULT_LEVELS[scenario.name] if levels is None else levels

    def row(shifted: Graph) -> dict[str, float]:
        given = shifted if prepared else shifted.to_graphs_tuple()
        return {
            name: (_classes(name, function(given), graph.num_nodes) == labels)[nodes].mean()
            for name, function in predictors.items()
        }

    rows = [row(scenario.graph_at(level)) for level in levels]
    return pd.DataFrame(rows, index=pd.Index(levels, name="level"))


def _classes(name: str, output: Any, num_nodes: int) -> np.ndarray:
    output = np.asarray(getattr(output, "nodes", output))
    if output.ndim == 2 and len(output) == num_nodes:
        if np.isnan(output).any():
            raise InputError(f"The predictor {name!r} gave NaN logits.")
        return output.argmax(axis=1)
    if output.shape == (num_nodes,) and np.issubdtype(output.dtype, np.integer):
        return output
    raise InputError(
        f"The predictor {name!r} must give logits [{num_nodes}, classes] or integer classes "
        f"[{num_nodes}], but gave {output.dtype} of shape {output.shape}."
    )
