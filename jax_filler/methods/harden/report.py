"""What `harden` chose, and what to expect of it."""

import dataclasses
import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jax_filler.core import Arrays
from jax_filler.evaluation.scenarios import LEVEL_MEANINGS
from jax_filler.heads import Metric
from jax_filler.heads.probabilities import Reliability
from jax_filler.methods.length import LIST_LENGTH, Placing


class Estimate(NamedTuple):
    """A score before and after the repair, on `size` validation nodes (for links, pairs).

    In 19 cases of 20, as many other nodes would score within `margin` of `after`, and gain within
    `gain_margin` of what these did.
    """

    size: int
    before: float
    after: float
    margin: float
    gain_margin: float


@dataclasses.dataclass(frozen=True, repr=False)
class HardeningReport:
    """Print it, or let a notebook show it.

    Attributes:
        chosen: the strength of each method that was applied. Empty if nothing helps.
        expect: the shift that was rehearsed, or several.
        task: for which the outputs were taken.
        metric: that of the scores.
        used_labels: false if the scores are agreement with the model's own intact predictions.
        by_shift: for each shift, an estimate for each of its levels; 0 is the intact graph.
            `by_level` has those of the first.
        by_degree: likewise, by the degree that a node has after the shift.
        candidates: the score at each level of each shift in turn, of all that was tried.
        notes: why a method was not tried.
        reliability_by_shift: likewise by level, the log loss and the calibration error, before and
            after. Empty without labels, and for regression. `reliability` has the first shift's.
        ruled_out: for each candidate that was not allowed, what it did not keep.
        options: for each method that was applied, what its fit settled, such as the ridge.
        calibration: the arrays of the calibration, if one was applied.
        placing: among users and items, the cold items' length, and Recall@20 and NDCG@20.
    """

    chosen: dict[str, float]
    expect: str | tuple[str, ...]
    task: str
    metric: Metric
    used_labels: bool
    by_shift: dict[str, dict[float, Estimate]]
    by_degree: dict[str, Estimate]
    candidates: dict[str, np.ndarray]
    notes: tuple[str, ...]
    reliability_by_shift: dict[str, dict[float, tuple[Reliability, Reliability]]]
    ruled_out: dict[str, str]
    options: dict[str, dict[str, float]]
    calibration: Arrays | None
    placing: Placing | None = None

    @property
    def by_level(self) -> dict[float, Estimate]:
        return next(iter(self.by_shift.values()))

    @property
    def reliability(self) -> dict[float, tuple[Reliability, Reliability]]:
        return next(iter(self.reliability_by_shift.values()), {})

    def __repr__(self) -> str:
        is_calibrated = self.calibration is not None
        if self.chosen:
            verdict = f"Chose {describe(self.chosen)}{', and calibrated' * is_calibrated}."
        else:
            verdict = (
                "Nothing helps: no repair gains beyond chance within the bounds on losses, so the "
                f"model is {'only calibrated' if is_calibrated else 'unchanged'}."
            )
        if self.placing and self.placing.multiple:
            verdict = f"Chose {describe(self.chosen)}." if self.chosen else "No method helps."
            verdict += f" Cold items get {self.placing.multiple:g} times the warm ones' length."
        basis = "" if self.used_labels else _WITHOUT_LABELS
        heading = (
            f"{verdict} Task: {self.task}. Validation {self.metric.title}"
            f"{' in %' * self.metric.is_share}; ± is the range for as many other nodes, at 95%."
        )
        tables = (
            *(
                self._table(LEVEL_MEANINGS[shift], {f"{k:.0%}": v for k, v in levels.items()})
                for shift, levels in self.by_shift.items()
            ),
            self._table("degree after the shift", self.by_degree),
            *map(self._reliability_table, self.reliability_by_shift),
            *([_ranking_table(self.placing)] if self.placing else []),
        )
        paragraphs = [textwrap.fill(text, 80) for text in (heading, basis, *self.notes) if text]
        return "\n\n".join(
            [paragraphs[0], *("\n".join(table) for table in tables), *paragraphs[1:]]
        )

    def _table(self, title: str, rows: Mapping[str, Estimate]) -> Iterator[str]:
        scale, digits = (100, ".1f") if self.metric.is_share else (1, ".3g")
        yield f"{title:<25}{'nodes':>7}{'before':>10}{'after':>19}{'gain':>19}"
        for name, row in rows.items():
            before, after, margin, gain_margin = (scale * value for value in row[1:])
            cells = (
                f"{after:z{digits}} ± {margin:{digits}}",
                f"{self.metric.sign * (after - before):+z{digits}} ± {gain_margin:{digits}}",
            )
            yield f"{name:<25}{row.size:>7,}{before:>z10{digits}}{cells[0]:>19}{cells[1]:>19}"

    def _reliability_table(self, shift: str) -> Iterator[str]:
        yield f"{LEVEL_MEANINGS[shift]:<25}{'log loss':>24}{'calibration error in %':>31}"
        for level, (before, after) in self.reliability_by_shift[shift].items():
            losses = f"{before.log_loss:.3f} -> {after.log_loss:.3f}"
            errors = f"{100 * before.calibration_error:.1f} -> {100 * after.calibration_error:4.1f}"
            yield f"{level:<25.0%}{losses:>24}{errors:>31}"


def _ranking_table(placing: Placing) -> Iterator[str]:
    titles = "".join(f"{f'{name}@{LIST_LENGTH}':>24}" for name in ("Recall", "NDCG"))
    yield f"{'items ranked':<25}{'users':>7}{titles}"
    for name, before in placing.before.items():
        changes = zip(before[1:], placing.after[name][1:], strict=True)
        cells = "".join(f"{f'{old:.3f} -> {new:.3f}':>24}" for old, new in changes)
        yield f"{name:<25}{before.users:>7,}{cells}"


_WITHOUT_LABELS = (
    "No labels were given, so this is agreement with the model's own predictions on the intact "
    "graph. It does not show whether those are right, and counts every change to them as a loss."
)


def describe(chosen: Mapping[str, float]) -> str:
    return " and ".join(f"{name} at strength {k:g}" for name, k in chosen.items()) or "no repair"
