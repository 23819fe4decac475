"""Which task a file's numeric labels stand for, and the labels and splits of link prediction."""

import shlex
from typing import NamedTuple

import jraph
import numpy as np

from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, Split
from jax_filler.graph.pairs import codes

CLASS_TASKS = (None, "multiclass", "binary")
# Numbers of more kinds than this, most of them this rare, are no classes.
MANY_VALUES, _RARE = 20, 5


class Wanted(NamedTuple):
    """What a reader is asked for. Without a need for `labels`, doubt about them is no error."""

    labels: bool = True
    task: str | None = None
    weight_column: str | None = None

    def task_of(self, values: np.ndarray, where: object) -> str | None:
        try:
            return self.task or task_of_numbers(values, where)
        except InputError:
            if self.labels:
                raise
            return "regression"


def unused_weights(name: str) -> str:
    return (
        f"Ignored the edge weights in {name!r}. To use them: --weight-column {shlex.quote(name)}."
    )


def task_of_numbers(values: np.ndarray, where: object) -> str | None:
    """For `[nodes]` or `[nodes, columns]`, with NaN for gaps. None stands for classes."""
    known = values[values == values]
    if (known != np.rint(known)).any():
        return "regression"
    kinds, counts = np.unique(known, return_counts=True)
    if values.ndim == 2:
        if np.isin(kinds, (-1, 0, 1)).all():
            is_one_hot = np.isin(values, (0, 1)).all() and values.sum(axis=1).max(initial=0) <= 1
            return None if is_one_hot else "multilabel"
        doubt = f"is not one-hot, and has {values.shape[1]} whole numbers for each node"
    elif len(kinds) > MANY_VALUES and np.median(counts) < _RARE:
        doubt = f"has {len(kinds):,} different whole numbers, most of them rare"
    elif (kinds < 0).sum() > 1 and len(kinds) > MANY_VALUES:
        doubt = f"has whole numbers from {kinds[0]:g} to {kinds[-1]:g}"
    else:
        return None
    choice = "regression" + " or multiclass" * (values.ndim == 1)
    raise InputError(f"{where} {doubt}. Say what they are: --task (or task=) {choice}.")


def link_split(
    graph: GraphLike, seed: int, *, validation: float = 0.05, test: float = 0.1
) -> tuple[np.ndarray, Split]:
    """The `labels` and the `split` for `task="link"`: each linked pair once, and masks over them.

    The pairs are the same for every seed. Which node of a pair comes first is as good as random.
    `graph.without_links(pairs[~split.train])` is what a fit or a prediction may see.
    """
    if not (validation > 0 and test > 0 and validation + test < 1):
        raise InputError(
            "The validation and test shares must be above 0 and add up to less than 1, "
            f"but are {validation} and {test}."
        )
    plain: jraph.GraphsTuple = graph.to_graphs_tuple() if isinstance(graph, Graph) else graph
    senders, receivers = np.asarray(plain.senders), np.asarray(plain.receivers)
    pairs = np.column_stack(
        np.divmod(np.unique(codes(senders, receivers)[senders != receivers]), 2**32)
    )
    if len(pairs) < 3:
        raise InputError(f"Link prediction needs at least 3 edges, but the graph has {len(pairs)}.")
    pairs = np.random.default_rng(0).permuted(pairs, axis=1)
    held = [max(round(share * len(pairs)), 1) for share in (validation, test)]
    part = np.searchsorted(
        np.cumsum(held), np.random.default_rng(seed).permutation(len(pairs)), "right"
    )
    return pairs, Split(part == 2, part == 0, part == 1)
