"""Made-up labels of each task, for what an epoch costs. They say nothing of accuracy."""

import numpy as np

import jax_filler as jf
from jax_filler.datasets import Dataset
from jax_filler.heads import head_named, with_task
from jax_filler.training import Supervised, TrainingData, make_training_data

TASKS = ("binary", "multilabel", "regression", "link")


def problem(
    task: str, model: jf.models.GNN, graph: jf.Graph, data: Dataset, seeds: tuple[int, ...] = ()
) -> tuple[Supervised, TrainingData]:
    """For a model of any width, and the task's default metric."""
    rng, shape, split = np.random.default_rng(0), (graph.num_nodes, model.num_classes), data.split
    if task == "link":
        labels, split = jf.datasets.link_split(data.graph, 0)
    elif task in ("multiclass", "binary"):
        labels = rng.integers(max(shape[1], 2), size=shape[0])
    else:
        labels = rng.normal(size=shape) if task == "regression" else rng.random(shape) < 0.2
    head = head_named(task)
    made = make_training_data(graph, labels, split, seeds, None, head, model.num_classes)
    record = with_task(head.units(made.statistics), task)
    return Supervised(model, head=head), made._replace(params=record)
