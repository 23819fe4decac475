"""Formats an experiment's results as plain-text tables that fit in 80 columns."""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from jax_filler.cli.experiment.results import SeedResult, accuracies, constants
from jax_filler.cli.experiment.rows import title_of
from jax_filler.cli.experiment.settings import Settings
from jax_filler.evaluation.scenarios import LEVEL_MEANINGS
from jax_filler.evaluation.statistics import paired_p_value, spread
from jax_filler.heads import DEFAULT_HEAD, Metric

_LINE_WIDTH, _LABEL_WIDTH, _CELL_WIDTH = 80, 12, 13
_ACCURACY = DEFAULT_HEAD.metric


def format_results(
    settings: Settings, results: Sequence[SeedResult], metric: Metric = _ACCURACY
) -> str:
    """Returns the tables of test scores and of gains over the base model, with a key to the rows.

    The scores are shown by level and, under the `buffer` protocol, by group of nodes too.
    """
    methods, groups = list(results[0].test), list(results[0].test["base"])
    levels = [f"{100 * level:g}%" for level in settings.levels]
    meaning, scale = LEVEL_MEANINGS[settings.scenario], 100 if metric.is_share else 1
    by_level = {method: accuracies(results, method, scale=scale) for method in methods}
    constant = constants(results, ["all"] * len(levels), scale)
    blocks = _compare(f"by share of {meaning}", levels, by_level, constant, metric)
    if settings.protocol == "buffer":
        by_group = {
            m: np.stack([accuracies(results, m, g, scale)[:, 0] for g in groups], axis=1)
            for m in methods
        }
        constant = constants(results, groups, scale)
        blocks += _compare(f"by group, {levels[0]} {meaning}", groups, by_group, constant, metric)
    titles = {method: title_of(method) for method in methods}
    titles |= {"constant": "always the same answer"} if constant.size else {}
    key = [f"{method:<{_LABEL_WIDTH}}  {title}" for method, title in titles.items() if title]
    blocks.append("\n".join(["The rows", *key]))
    if choices := _choices(results):
        heading = "Chosen without test nodes (lowest to highest over seeds)"
        blocks.append("\n".join([heading, *choices]))
    return "\n\n".join(blocks)


def shown_score(scores: np.ndarray, metric: Metric) -> str:
    """Formats the mean of `scores`, rounded as in the tables."""
    return f"{(100 * scores).mean():z.1f}%" if metric.is_share else f"{scores.mean():z.4g}"


def mean_and_spread(scores: np.ndarray, metric: Metric) -> str:
    """Formats the mean of the seeds' `scores`, and for several their standard deviation."""
    digits = ".1f" if metric.is_share else ".4g"
    return f"{scores.mean():z{digits}}" + f" ± {spread(scores):3{digits}}" * (len(scores) > 1)


def _compare(
    subject: str,
    columns: Sequence[str],
    values: Mapping[str, np.ndarray],
    constant: np.ndarray,
    metric: Metric,
) -> list[str]:
    """Returns a table of mean scores and, if there are other methods, one of gains over the base.

    `values` has the scores `[seeds, columns]` of each method, and `constant` has those of the
    constant prediction.
    """
    base, (digits, unit) = values["base"], (".1f", " in %") if metric.is_share else (".4g", "")
    several = len(base) > 1

    def gain(column: np.ndarray, reference: np.ndarray) -> str:
        p_value = paired_p_value(column, reference)
        test = " (<.001)" if p_value < 0.001 else f" ({p_value:.3f})"
        return f"{metric.sign * (column - reference).mean():+z{digits}}" + (test if several else "")

    rows = {**values, "constant": constant}.items()
    means = {
        method: [mean_and_spread(scores, metric) for scores in table.T]
        for method, table in rows
        if table.size
    }
    gains = {m: list(map(gain, table.T, base.T)) for m, table in values.items() if m != "base"}
    seeds = f"mean ± sd, {len(base)} seeds" if several else "1 seed"
    blocks = [lay_out(f"Test {metric.title}{unit} {subject} ({seeds})", columns, means)]
    if gains:
        title = "Gain over the base" + (
            " in points" if metric.is_share else f", as less {metric.title}"
        )
        blocks.append(lay_out(title + " (p of a paired t-test)" * several, columns, gains))
    return blocks


def lay_out(title: str, columns: Sequence[str], rows: Mapping[str, Sequence[str]]) -> str:
    """Lays out a table. If it is too wide, its columns are split into parts, one below another."""
    widths = [
        max(_CELL_WIDTH, *(len(cell) + 1 for cell in cells))
        for cells in zip(columns, *rows.values(), strict=True)
    ]
    margin = max(_LABEL_WIDTH, *map(len, rows))
    for count in range(1, len(columns) + 1):
        shown = np.array_split(range(len(columns)), count)
        if all(margin + sum(widths[i] for i in part) <= _LINE_WIDTH for part in shown):
            break
    lines = textwrap.wrap(title, _LINE_WIDTH)
    for part in shown:
        for label, cells in {"": columns, **rows}.items():
            lines.append(label.ljust(margin) + "".join(cells[i].rjust(widths[i]) for i in part))
    return "\n".join(lines)


def _choices(results: Sequence[SeedResult]) -> list[str]:
    """Returns a line for each option that a method chose, with its range over the seeds."""
    lines = []
    for method, chosen in results[0].choices.items():
        for name in chosen:
            values = [result.choices[method].get(name, 0) for result in results]
            span = " to ".join(f"{value:g}" for value in sorted({min(values), max(values)}))
            lines.append(f"{method:<{_LABEL_WIDTH}}  {name} {span}")
    return lines
