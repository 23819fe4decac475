"""The results as text that fits 80 columns."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from jax_filler.evaluation import GROUPS
from jax_filler.evaluation.scenarios import LEVEL_MEANINGS
from jax_filler.evaluation.statistics import paired_p_value, spread
from jax_filler.experiment.results import SeedResult, accuracies
from jax_filler.experiment.settings import Settings

_LINE_WIDTH, _LABEL_WIDTH, _CELL_WIDTH = 80, 12, 13
_CORRECTIONS = ("filler", "filler-local", "buffer")


def format_results(settings: Settings, results: Sequence[SeedResult]) -> str:
    """Accuracy by level and, under the buffer's protocol, by group of nodes."""
    methods = list(results[0].test)
    levels = [f"{100 * level:g}%" for level in settings.levels]
    meaning = LEVEL_MEANINGS[settings.scenario]
    by_level = {method: accuracies(results, method) for method in methods}
    blocks = _compare(f"by share of {meaning}", levels, by_level)
    if settings.protocol == "buffer":
        by_group = {
            method: np.stack([accuracies(results, method, g)[:, 0] for g in GROUPS], axis=1)
            for method in methods
        }
        blocks += _compare(f"by group, {levels[0]} {meaning}", GROUPS, by_group)
    if choices := _choices(results):
        blocks.append(
            "\n".join(["Chosen without test nodes (lowest to highest over seeds)", *choices])
        )
    return "\n\n".join(blocks)


def validation_warnings(settings: Settings, results: Sequence[SeedResult]) -> list[str]:
    """One for each correction that loses more to the base than `--tune` would allow."""
    mean = {
        method: 100 * np.mean([result.validation[method] for result in results], axis=0)
        for method in results[0].validation
    }
    warnings = []
    for method in (method for method in _CORRECTIONS if method in mean):
        losses = mean["base"] - mean[method]
        if losses.max() > settings.max_loss_points:
            can_tune = method != "buffer" and not settings.tune
            warnings.append(
                f"On validation nodes {method} is {losses.max():.1f} points below the base at "
                f"{100 * settings.levels[losses.argmax()]:g}% {LEVEL_MEANINGS[settings.scenario]}. "
                + ("Try --tune." if can_tune else "The base model may serve you better there.")
            )
    return warnings


def _compare(subject: str, columns: Sequence[str], values: Mapping[str, np.ndarray]) -> list[str]:
    """`values` are `[seeds, columns]` for each method."""
    base = values["base"]
    several = len(base) > 1

    def mean(column: np.ndarray) -> str:
        return f"{column.mean():.1f}" + (f" ± {spread(column):3.1f}" if several else "")

    def gain(column: np.ndarray, reference: np.ndarray) -> str:
        p_value = paired_p_value(column, reference)
        test = " (<.001)" if p_value < 0.001 else f" ({p_value:.3f})"
        return f"{(column - reference).mean():+z.1f}" + (test if several else "")

    means = {method: list(map(mean, table.T)) for method, table in values.items()}
    gains = {m: list(map(gain, table.T, base.T)) for m, table in values.items() if m != "base"}
    seeds = f"mean ± sd, {len(base)} seeds" if several else "1 seed"
    blocks = [_table(f"Test accuracy in % {subject} ({seeds})", columns, means)]
    if gains:
        title = "Gain over the base in points" + (" (p of a paired t-test)" if several else "")
        blocks.append(_table(title, columns, gains))
    return blocks


def _table(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> str:
    widths = [
        max(_CELL_WIDTH, *(len(cell) + 1 for cell in cells))
        for cells in zip(columns, *rows.values(), strict=True)
    ]
    divisions = (np.array_split(range(len(columns)), parts) for parts in itertools.count(1))
    shown = next(
        parts
        for parts in divisions
        if all(_LABEL_WIDTH + sum(widths[i] for i in part) <= _LINE_WIDTH for part in parts)
    )
    lines = [title]
    for part in shown:
        for label, cells in {"": columns, **rows}.items():
            lines.append(
                label.ljust(_LABEL_WIDTH) + "".join(cells[i].rjust(widths[i]) for i in part)
            )
    return "\n".join(lines)


def _choices(results: Sequence[SeedResult]) -> list[str]:
    lines = []
    for method, chosen in results[0].choices.items():
        for name in chosen:
            values = [result.choices[method][name] for result in results]
            span = " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))
            lines.append(f"{method:<{_LABEL_WIDTH}}  {name} {span}")
    return lines
