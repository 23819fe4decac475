"""From a caller's arguments to a job and a reference for each seed."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler.core import Model, Params, output_width
from jax_filler.evaluation.ranking import users_first
from jax_filler.graph import Graph, Split
from jax_filler.heads import Head, choose_head, head_of_model, task_of, with_task
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.links import Link
from jax_filler.methods.harden.reference import Reference, by_agreement, by_labels
from jax_filler.methods.method import Job
from jax_filler.ops.bits import key_words
from jax_filler.training.seeds import for_each_seed

Report = TypeVar("Report")


def for_each_trial(
    run: Callable[[Job, Reference, np.random.Generator], tuple[Params, Report]],
    model: Model,
    params: Params,
    graph: Graph,
    labels: ArrayLike | None,
    split: Split | None,
    keys: jax.Array,
    expect: str,
    task: str | Head | None,
    metric: MetricOption,
) -> tuple[Params, Report | list[Report]]:
    """Calls `run` for each seed. For links, its job's graph lacks the pairs that are held out."""
    width, checked = output_width(model, params, graph, keys.ndim), None
    if labels is None:
        head = head_of_model(params, width, task)
    else:
        task = task if isinstance(task, Head) else task_of(params, task)
        head, checked = choose_head(labels, graph.num_nodes, width, task, metric, split=split)

    if checked is not None and isinstance(head, Link) and graph.is_item is not None:
        # A pair is rehearsed with its first node new, and both kinds of node can be.
        checked = users_first(checked, graph)
        checked[::2] = checked[::2, ::-1].copy()

    def for_seed(params: Params, key: jax.Array, seed: int) -> tuple[Params, Report]:
        masks = split and Split(*(np.asarray(m)[seed] if np.ndim(m) > 1 else m for m in split))
        job = Job(model, params, graph, head.name, key, expect, checked, masks)
        rng = np.random.default_rng(key_words(key))
        if checked is None or masks is None:
            return run(job, by_agreement(job, head, rng), rng)
        reference = by_labels(job, head, width, rng)
        messages = head.messages(graph, checked, ~np.asarray(masks.train))
        return run(job._replace(graph=messages), reference, rng)

    return for_each_seed(for_seed, with_task(params, head.name), keys)
