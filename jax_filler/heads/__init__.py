"""The prediction tasks: classification, multilabel classification, regression and links.

A `Head` holds all that depends on the task: the form of its labels, its loss, the link function
from outputs to predictions, a divergence between outputs, and its metrics. It has no weights. Start
at `head.py` for the interface, and at `choice.py` for how a head is chosen.
"""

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
