"""Finds out what a torch model's outputs mean, and which labels to score them against."""

import numpy as np
from jax.typing import ArrayLike
from torch import Tensor
from torch_geometric.data.storage import NodeStorage

from jax_filler.adapters.graphs import pyg_times
from jax_filler.adapters.tensors import to_numpy
from jax_filler.errors import InputError
from jax_filler.graph import Graph, Split
from jax_filler.graph.periods import with_times
from jax_filler.heads import head_of_model
from jax_filler.heads.choice import infer_task
from jax_filler.pytorch.fit.data import node_stores
from jax_filler.pytorch.fit.model import TorchModel

Labels = ArrayLike | Tensor | None
# Probabilities in bfloat16 sum to 1 within this.
_SUM_TOLERANCE = 2e-2


def task_of(model: TorchModel, labels: Labels, task: str | None, earlier: str | None) -> str:
    """Returns the name of the task.

    In order, it is the `task` given, what the labels show, the task of an `earlier` fit, or what
    the form of the outputs suggests.
    """
    width, outputs = model.num_classes, model.intact
    if model.runner.decodes or (task is None and labels is None and model.runner.is_link_model):
        return "link"
    labels = _nodes(model).get("y") if labels is None else labels
    if task is None and labels is not None and len(y := to_numpy(labels)) == len(outputs):
        task = infer_task(y, width)
        if task == "multiclass" and width > 2 * (np.nanmax(y) + 1):
            raise InputError(
                f"The module gives {width} outputs, far more than `y` has classes. Pass "
                "task='link' if they are embeddings, or task='multiclass'."
            )
    return head_of_model({}, width, task or earlier or _task_by_form(outputs)).name


def _task_by_form(outputs: Tensor) -> str:
    """Guesses the task from the outputs. Unknown ones count as plain values, which suits any."""
    if _sums_to_one(outputs) or _sums_to_one(outputs.exp()):
        return "multiclass"
    if _lie_in_unit_range(outputs):
        return "multilabel" if outputs[0].numel() > 1 else "binary"
    return "regression"


def squash_of(outputs: Tensor, task: str) -> str:
    """Returns the form of the outputs, so that no probability is taken for a logit.

    For classes it is `"softmax"` or `"sigmoid"` if all outputs lie between 0 and 1. A regression's
    outputs in that range are `"fractions"`, or `"shares"` if each row sums to 1. All else is `""`.
    """
    if task == "link" or not _lie_in_unit_range(outputs):
        return ""
    if task == "regression":
        return "shares" if _sums_to_one(outputs) else "fractions"
    return "sigmoid" if task == "multilabel" or outputs[0].numel() == 1 else "softmax"


def _lie_in_unit_range(outputs: Tensor) -> bool:
    return bool(outputs.min() >= 0 and outputs.max() <= 1)


def _sums_to_one(outputs: Tensor) -> bool:
    is_several = outputs[0].numel() > 1 and bool(outputs.min() >= 0)
    return is_several and bool((outputs.sum(dim=1) - 1).abs().max() < _SUM_TOLERANCE)


def node_labels(
    model: TorchModel, labels: Labels, split: Split | None
) -> tuple[np.ndarray | None, Split | None]:
    """Returns the labels and the split over all of the graph's nodes.

    By default they are the data's `y`, `train_mask` and `val_mask`, if it has a `val_mask`.
    """
    nodes, numbering = _nodes(model), model.numbering
    if split is None and "val_mask" in nodes:
        validation = _mask(nodes, "val_mask")
        # Without a `train_mask` any other node could be a test node, so no label is learnt.
        train = _mask(nodes, "train_mask") if "train_mask" in nodes else np.zeros_like(validation)
        split = Split(train, validation, np.zeros_like(train))
    if labels is None and split is not None:
        labels = nodes.get("y")
    labels = None if labels is None else to_numpy(labels)
    if not (others := model.graph.num_nodes - numbering.count) or split is None:
        return labels, split
    if labels is not None:  # Nodes of other types are in no mask, so any label will do.
        labels = np.concatenate([labels, labels[:1].repeat(others, axis=0)])
    return labels, Split(*(numbering.padded(to_numpy(mask)) for mask in split))


def _nodes(model: TorchModel) -> NodeStorage:
    return node_stores(model.runner.source.data)[model.node_type]


def _mask(nodes: NodeStorage, name: str) -> np.ndarray:
    """Returns the storage's mask `name` in NumPy, after checking its shape and values."""
    mask = to_numpy(nodes[name])
    if mask.shape != (nodes.num_nodes,) or not np.isin(mask, (0, 1)).all():
        raise InputError(
            f"{name} must have one flag for each node, but has the shape {list(mask.shape)}. "
            "Of several splits, keep the column that the model was trained on."
        )
    return mask.astype(bool)


def graph_in_time(model: TorchModel) -> Graph:
    """Returns the model's graph with the data's `time`, and without any test period.

    The test period holds the latest nodes of a graph that is split by time, which a fit must not
    see. Times are read only for a node model on a `Data`, whose messages go one way along each
    edge.
    """
    data, graph = model.runner.source.data, model.graph
    if model.node_type is not None or len(model.runner.receivers) > 1 or model.runner.is_link_model:
        return graph
    if (times := pyg_times(data)) is None:
        return graph
    graph = with_times(graph, times.nodes, times.edges)
    if times.test_from is None:
        return graph
    if times.edges is not None:  # An edge of the test period may also join two earlier nodes.
        links = np.array(graph.links)
        links[np.asarray(graph.whole.slots)[times.edges >= times.test_from]] = False
        graph = graph.with_links(links)
    return graph.without_nodes(times.nodes >= times.test_from)
