"""The adapters that take a table of a model's outputs in place of the model itself.

They serve systems that cannot be run from JAX, and models that have only a learnt row for each
node. Both return a `StoredOutputs`, with the table in its params.
"""

import dataclasses
from typing import TYPE_CHECKING, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.adapters.tensors import to_numpy
from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike, prepare
from jax_filler.heads import head_of_model, with_task
from jax_filler.heads.probabilities import are_probabilities, has_probabilities
from jax_filler.models.stored import StoredOutputs
from jax_filler.params import StoredTable

if TYPE_CHECKING:
    import torch
    from torch_geometric.nn import LightGCN


def from_outputs(
    outputs: ArrayLike, *, task: str, probabilities: bool | None = None
) -> tuple[StoredOutputs, Params]:
    """Makes a model and its params from a table of any system's predictions or embeddings.

    A node that the table knows keeps its row. A new node gets the mean of its known neighbours'
    rows. `harden` and `fit_backfill` mix that with a student, which is a regression from the node's
    own features. `harden` fits the weights of the mix, and for embeddings it fits a fold-in. With
    `fit_backfill` the student counts as `k` neighbours:

        (k student(features) + the sum of its neighbours' rows) / (k + degree)

    In a regression, a column without negative values never falls below its least one. If it has
    none above 1 either, it never rises above 1.

    Args:
        outputs: `[nodes, width]`, or `[nodes]` for one column, in the order of the graph's nodes. A
            node is new if its row is all NaN, or if it lies past the table's end. An embedding
            that is all zeros is new too, since that is what a factorisation leaves for a cold node.
        task: what the outputs are for, as in `TaskOptions`. For embeddings it is `"link"`.
        probabilities: whether the outputs are probabilities instead of logits. By default they
            count as such if all lie between 0 and 1 and, for several classes, each row adds up to
            1. The model returns its outputs in the same form as the table.

    Example:
        >>> stored = np.asarray(model.apply(params, graph))[:1900]
        >>> table, rows = jf.adapters.from_outputs(stored, task="multiclass")
        >>> rows, report = jf.harden(table, rows, graph)
        >>> table.apply(rows, graph).shape
        (2000, 6)
    """
    table, is_known = _checked_table(outputs, task)
    width, known = table.shape[1], table[is_known]
    head = head_of_model({}, width, task)
    if probabilities and not has_probabilities(head):
        raise InputError(f"Outputs for the task {task!r} are no probabilities.")
    could_be = are_probabilities(head, known)
    if probabilities and not could_be:
        raise InputError(
            "These outputs are no probabilities: those lie between 0 and 1, and add up to 1 over "
            "a node's classes."
        )
    if probabilities is None and not could_be and has_probabilities(head):
        _check_could_be_logits(known, task)
    probabilities = could_be if probabilities is None else probabilities
    if probabilities:  # which rounding may have left just outside their range
        table, known = table.clip(0, 1), known.clip(0, 1)
    predictions = head.as_predictions(known) if probabilities else head.link(known)
    arrays = {
        "outputs": np.where(is_known[:, None], table, 0),
        "known": is_known.astype(np.float32),
        "mean": predictions.mean(axis=0, dtype=np.float64).astype(np.float32),
    }
    model = StoredOutputs(head.name, width, probabilities, probabilities)
    if head.name == "regression":
        model = _within_range(model, known)
    return model, with_task(StoredTable(**jax.device_put(arrays)).as_params(), head.name)


def from_lightgcn(module: "torch.nn.Module", graph: GraphLike) -> tuple[StoredOutputs, Params]:
    """Applies `from_outputs` to the embeddings of PyG's `LightGCN`.

    Another module with the same `get_embedding` and `num_nodes` also works. Such a model has
    learnt a row for each node, and nothing that carries over to other nodes. A node therefore
    counts as new if it has no edge in `graph`, or if it lies past the module's `num_nodes`.

    Args:
        module: the trained model, which is not changed.
        graph: the graph that it was trained on, in the same numbering, with the nodes' features.

    Example:
        >>> from torch_geometric.nn import LightGCN
        >>> table, rows = jf.adapters.from_lightgcn(LightGCN(2000, 8, 2), graph)
        >>> table.apply(rows, graph).shape
        (2000, 8)
    """
    import torch

    if not hasattr(module, "get_embedding") or not hasattr(module, "num_nodes"):
        raise InputError(f"Expected PyG's LightGCN, but got {type(module).__name__}.")
    lightgcn = cast("LightGCN", module)
    graph, weight = prepare(graph), next(module.parameters())
    if graph.num_nodes < lightgcn.num_nodes:
        raise InputError(
            f"The module has {lightgcn.num_nodes:,} nodes, but the graph only {graph.num_nodes:,}."
        )
    edges = np.stack([np.asarray(graph.index.cols), np.asarray(graph.index.rows)])
    seen = np.asarray(graph.links) & (edges < lightgcn.num_nodes).all(axis=0)
    weights = None if graph.weights is None else weight.new_tensor(np.asarray(graph.weights)[seen])
    with torch.no_grad():
        edge_index = torch.tensor(edges[:, seen], dtype=torch.long, device=weight.device)
        embeddings = to_numpy(lightgcn.get_embedding(edge_index, weights))
    embeddings[~np.isin(np.arange(len(embeddings)), edges[:, seen])] = np.nan
    return from_outputs(embeddings, task="link")


def are_known(outputs: np.ndarray, task: str) -> np.ndarray:
    """Returns the mask of the rows that are neither all NaN nor, for embeddings, all zeros."""
    is_known = ~np.isnan(outputs).all(axis=1)
    return is_known & outputs.any(axis=1) if task == "link" else is_known


def _within_range(model: StoredOutputs, known: np.ndarray) -> StoredOutputs:
    """Returns the model with the bounds of the columns that look like amounts or shares."""
    ranges = list(zip(known.min(axis=0).tolist(), known.max(axis=0).tolist(), strict=True))
    if all(low < 0 for low, _ in ranges):
        return model
    floors = tuple(low if low >= 0 else None for low, _ in ranges)
    ceilings = tuple(1.0 if low >= 0 and high <= 1 else None for low, high in ranges)
    return dataclasses.replace(model, floors=floors, ceilings=ceilings)


def _checked_table(outputs: ArrayLike, task: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the outputs as float32 `[nodes, width]`, and a mask `[nodes]` of the known rows."""
    index = getattr(outputs, "index", ())
    if hasattr(index, "equals") and not np.array_equal(index, np.arange(np.size(index))):
        raise InputError(
            "The rows of outputs are taken in the order of the graph's nodes, but this table has "
            "an index of its own, and a graph has no ids to match it with. Pass "
            "`outputs.set_axis(outputs.index.astype(str)).reindex(data.node_ids).to_numpy()`."
        )
    table = to_numpy(outputs)
    if table.ndim not in (1, 2) or table.dtype.kind not in "biufV" or not table.size:
        raise InputError(
            f"outputs must be numbers [nodes, width], but is {table.dtype} of shape {table.shape}."
        )
    with np.errstate(over="ignore"):
        table = table.reshape(len(table), -1).astype(np.float32, copy=False)
    is_known = are_known(table, task)
    if (wrong := is_known & ~np.isfinite(table).all(axis=1)).any():
        raise InputError(
            f"Row {wrong.argmax()} of outputs has a gap, or a number that is not finite in "
            "float32. A known node needs all its outputs, and a new one's are all NaN."
        )
    if not is_known.any():
        raise InputError("Every row of outputs is NaN or an empty embedding, so no node is known.")
    return table, is_known


def _check_could_be_logits(known: np.ndarray, task: str) -> None:
    """Refuses outputs without any negative value, which are unlikely to be logits.

    Percentages, top-k probabilities and class numbers would otherwise pass for logits unnoticed.
    """
    if known.min() >= 0:
        raise InputError(
            f"No output is below 0, so they hardly are logits, but neither are they probabilities "
            f"for the task {task!r}, which lie between 0 and 1 and add up to 1 over a node's "
            "classes. Scale them so, or pass probabilities=False if they are logits."
        )
