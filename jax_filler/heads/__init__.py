"""Tasks: for each, its labels, loss, link from outputs to predictions, divergence and metrics."""

from jax_filler.heads.choice import (
    DEFAULT_HEAD,
    HEADS,
    TaskOptions,
    choose_head,
    head_named,
    head_of_model,
    infer_task,
    recorded_task,
    task_of,
    with_task,
)
from jax_filler.heads.classes import Binary, Multiclass
from jax_filler.heads.head import Head
from jax_filler.heads.metrics import Metric
from jax_filler.heads.multilabel import Multilabel

__all__ = [
    "DEFAULT_HEAD",
    "HEADS",
    "Binary",
    "Head",
    "Metric",
    "Multiclass",
    "Multilabel",
    "TaskOptions",
    "choose_head",
    "head_named",
    "head_of_model",
    "infer_task",
    "recorded_task",
    "task_of",
    "with_task",
]
