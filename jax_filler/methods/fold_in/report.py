"""What a fold-in's validation found, in the terms that recommenders are judged by."""

import dataclasses
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

LIST_LENGTH = 20


class Row(NamedTuple):
    """One trial's scores, by the name of the metric.

    Attributes:
        name: how many edges the new nodes showed, and what they were ranked among.
        size: the number of lists that were scored, or for stars the number of new nodes.
        scores: the fold-in's.
        baseline: those of ranking by popularity, or for stars those of the side's mean embedding.
    """

    name: str
    size: int
    scores: dict[str, float]
    baseline: dict[str, float]


class SideReport(NamedTuple):
    """What was fitted for the users, the items, or the nodes of a graph that has one kind.

    Attributes:
        rows: the scores of each trial.
        validated_on: who the new nodes of the trials were, and what they were scored on.
        are_hidden: whether those were known nodes that the fit did not see, or really new ones.
        weights: `[gates, sources]`, as `jax_filler.core.kinds.fold_in` names them.
    """

    rows: tuple[Row, ...]
    validated_on: str
    are_hidden: bool
    weights: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False)
class FoldInReport:
    """What to expect for new nodes. Print it, or let a notebook show it.

    Attributes:
        sides: a `SideReport` under `"user"` and `"item"`, or under `"node"`.
        notes: how the embeddings and the ratings were understood.
    """

    sides: dict[str, SideReport]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        tables = ("\n".join(_table(name, side)) for name, side in self.sides.items() if side.rows)
        sources = (f"Scored {side.validated_on}." for side in self.sides.values() if side.rows)
        is_flattered = any(side.are_hidden for side in self.sides.values())
        remarks = " ".join([*sources, _CHOSEN_HERE, *[_HIDDEN] * is_flattered]), *self.notes
        return "\n\n".join([*tables, *(textwrap.fill(text, 80) for text in remarks)])


_CHOSEN_HERE = "A few weights were chosen on these same edges, which flatters the scores a little."
_HIDDEN = (
    "Known nodes flatter them more, since their neighbours' embeddings were trained on their edges."
)


def _table(name: str, side: SideReport) -> Iterator[str]:
    metrics = side.rows[0].scores
    unit, baseline = ("nodes", f"mean {name}") if "RMSE" in metrics else ("lists", "popular")
    titles = "".join(f"{metric:>10}{baseline:>10}" for metric in metrics)
    yield f"{f'new {name}s':<34}{unit:>6}{titles}"
    for row in side.rows:
        cells = "".join(f"{row.scores[m]:>10.3f}{row.baseline[m]:>10.3f}" for m in metrics)
        yield f"{row.name:<34}{row.size:>6,}{cells}"
