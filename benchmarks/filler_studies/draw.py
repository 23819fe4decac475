"""The figures and tables, from `[seeds, points]` arrays by curve."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.filler_studies.measure import (
    ARCHITECTURES,
    ITERATIONS,
    PERTURBATIONS,
    SOLVERS,
    VERSIONS,
)
from benchmarks.reproduce.report import markdown
from jax_filler.cli.experiment.plots import tidy
from jax_filler.evaluation.scenarios import LEVEL_MEANINGS, LEVELS
from jax_filler.evaluation.statistics import spread

Runs = Mapping[str, np.ndarray]


def iteration_figures(runs: Runs) -> dict[str, Figure]:
    first, fourth, third = _panels(2), _panels(2, sharey=True), _panels(2)
    for axes, scenario in zip(first.axes, ("removal", "restoration"), strict=True):
        _by_iteration(axes, runs, scenario, "ER-Advanced", scenario.capitalize())
    for axes, version in zip(fourth.axes, VERSIONS, strict=True):
        _by_iteration(axes, runs, "removal", version, version)
    titles = {
        "stability": "Intact graph: with against without ER",
        "robustness": "With ER: intact against no edges",
    }
    for axes, (measure, title) in zip(third.axes, titles.items(), strict=True):
        for version, colour in zip(VERSIONS, ("grey", "navy"), strict=True):
            axes.plot(
                runs[f"removal {version} {measure}"].mean(axis=0), "o-", c=colour, label=version
            )
        axes.set(title=title, xlabel="Iterations", ylabel=f"Mean cosine ({measure})")
    for figure in (first, third, fourth):
        figure.axes[0].legend(frameon=False, fontsize="small")
    return {"filler-figure-1": first, "filler-figure-3": third, "filler-figure-4": fourth}


def architecture_figures(runs: Runs) -> dict[str, Figure]:
    figure = _panels(3, sharey=True)
    for axes, (panel, choices) in zip(figure.axes, ARCHITECTURES.items(), strict=True):
        for position, label in enumerate(choices):
            _curve(axes, "removal", runs[f"{panel} {label} base"], c=f"C{position}", ls="--")
            _curve(axes, "removal", runs[f"{panel} {label} filler"], c=f"C{position}", label=label)
        axes.set_title(panel)
        axes.legend(frameon=False, fontsize="small")
    return {"filler-figure-5": figure}


def ablation_tables(runs: Runs) -> dict[str, str]:
    def table(first: str, rows: Mapping[str, str]) -> str:
        cells = (
            [label, *(f"{column.mean():.1f} ± {spread(column):.1f}" for column in runs[name].T[2:])]
            for label, name in rows.items()
        )
        return markdown([first, *(f"{level:.0%}" for level in LEVELS["removal"][2:])], cells)

    perturbations = {str(p): f"perturbation {p}" for p in PERTURBATIONS}
    solvers = {"svd": "default"} | {solver: solver for solver in SOLVERS[1:]}
    return {
        "filler-table-4": table("Perturbation", {"base": "base", **perturbations, "1": "default"}),
        "filler-table-5": table("Solver", solvers),
    }


def timing_tables(runs: Runs) -> dict[str, str]:
    rows = ([s, *(f"{seconds:.2f} s" for seconds in np.median(runs[s], axis=0))] for s in SOLVERS)
    return {"filler-table-6": markdown(["Solver", "One iteration", "Five"], rows)}


def _panels(count: int, sharey: bool = False) -> Figure:
    figure = Figure(figsize=(2 + 3 * count, 3.2), layout="constrained")
    for axes in figure.subplots(1, count, sharey=sharey):
        tidy(axes)
    return figure


def _by_iteration(axes: Axes, runs: Runs, scenario: str, version: str, title: str) -> None:
    _curve(axes, scenario, runs[f"{scenario} {version} 0"], c="crimson", label="base")
    for count in ITERATIONS:
        shade = mpl.colormaps["Blues"](0.25 + 0.15 * count)
        label = f"{count} iteration{'s' * (count > 1)}"
        _curve(axes, scenario, runs[f"{scenario} {version} {count}"], c=shade, label=label)
    axes.set_title(title)


def _curve(axes: Axes, scenario: str, values: np.ndarray, **style: object) -> None:
    shares = 100 * np.array(LEVELS[scenario])
    axes.plot(shares, values.mean(axis=0), marker=".", **style)
    meaning = LEVEL_MEANINGS[scenario].capitalize()
    axes.set(xlabel=f"{meaning} (%)", ylabel="Test accuracy (%)", xticks=shares)
