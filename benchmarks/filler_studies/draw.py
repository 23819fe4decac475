"""The figures and tables, from `[seeds, points]` arrays by curve."""

from collections.abc import Mapping, Sequence
from itertools import product

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.filler_studies.measure import (
    ARCHITECTURES,
    ITERATIONS,
    PERTURBATIONS,
    SCHEDULES,
    SOLVERS,
    STEP_SIZES,
    VERSIONS,
)
from benchmarks.pages import markdown
from benchmarks.reproduce.published import Cell
from benchmarks.reproduce.report import beside_published
from jax_filler.cli.experiment.plots import tidy
from jax_filler.evaluation.scenarios import LEVEL_MEANINGS, LEVELS

Runs = Mapping[str, np.ndarray]

# The paper's Table 6: the seconds of one iteration by the pseudoinverse, and by gradient descent.
_PAPERS_SECONDS = {
    "cora": (0.176, 0.074),
    "citeseer": (0.477, 0.079),
    "pubmed": (0.039, 0.038),
    "computers": (0.072, 0.085),
    "photo": (0.059, 0.083),
    "cs": (14.992, 0.253),
    "physics": (55.382, 0.471),
    "flickr": (0.051, 0.135),
    "arxiv": (0.041, 0.175),
    "reddit": (0.086, 0.269),
}
DATASETS = tuple(_PAPERS_SECONDS)


def iteration_figures(runs: Runs) -> dict[str, Figure]:
    first, fourth, third = _panels(2), _panels(2, len(STEP_SIZES), sharey=True), _panels(2)
    step = STEP_SIZES[0]
    for axes, scenario in zip(first.axes, ("removal", "restoration"), strict=True):
        _by_iteration(axes, runs, scenario, f"ER-Advanced {step}", scenario.capitalize())
    for axes, (size, version) in zip(fourth.axes, product(STEP_SIZES, VERSIONS), strict=True):
        _by_iteration(axes, runs, "removal", f"{version} {size}", f"{version}, step size {size:g}")
    titles = {
        "stability": "Intact graph: with against without ER",
        "robustness": "With ER: intact against no edges",
    }
    for axes, (measure, title) in zip(third.axes, titles.items(), strict=True):
        for version, colour in zip(VERSIONS, ("grey", "navy"), strict=True):
            axes.plot(
                runs[f"removal {version} {step} {measure}"].mean(axis=0),
                "o-",
                c=colour,
                label=version,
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


def version_tables(dataset: str, runs: Runs) -> dict[str, str]:
    """Each cell has ER-Basic's and ER-Advanced's gain over the base model, in that order."""

    def cells(step: float, count: int) -> list[str]:
        gains = [(runs[f"{name} {step} {count}"] - runs["base"]).mean(axis=0) for name in VERSIONS]
        return [f"{basic:+z.1f} / {advanced:+z.1f}" for basic, advanced in zip(*gains, strict=True)]

    header = ["Step size, iterations", *(f"{level:.0%}" for level in LEVELS["removal"])]
    rows = [[f"{step:g}, {count}", *cells(step, count)] for step, count in SCHEDULES]
    return {"filler-versions": _table(dataset, runs, header, rows)}


def ablation_tables(dataset: str, runs: Runs) -> dict[str, str]:
    levels = LEVELS["removal"][2:]

    def row(label: str, curve: str, published: str) -> list[str]:
        cells = (Cell("filler", "removal", "sage", dataset, published, "all", x) for x in levels)
        return [label, *map(beside_published, cells, runs[curve].mean(axis=0)[2:])]

    columns = [f"{level:.0%}" for level in levels]
    by_share = [row(str(p), f"perturbation {p}", f"filler-{p}") for p in PERTURBATIONS]
    by_share = [row("base", "base", "base"), *by_share, row("1", "perturbation 1.0", "filler")]
    in_paper = {"svd": "filler", "gradient": "filler-gradient"}
    by_solver = [row(solver, solver, in_paper.get(solver, "")) for solver in SOLVERS]
    return {
        "filler-table-4": _table(dataset, runs, ["Perturbation", *columns], by_share),
        "filler-table-5": _table(dataset, runs, ["Solver", *columns], by_solver),
    }


def timing_tables(dataset: str, runs: Runs) -> dict[str, str]:
    in_paper = dict(zip(("svd", "gradient"), _PAPERS_SECONDS[dataset], strict=True))
    rows = [
        [
            solver,
            *(f"{seconds:.2f} s" for seconds in np.median(runs[solver], axis=0)),
            f"{in_paper[solver]:.2f} s" if solver in in_paper else "-",
        ]
        for solver in SOLVERS
    ]
    header = ["Solver", "One iteration", "Five", "One, in the paper"]
    return {"filler-table-6": _table(dataset, runs, header, rows)}


def _table(dataset: str, runs: Runs, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lays out one dataset's rows, of which the first names the dataset and counts the seeds."""
    labels = [[dataset, str(len(next(iter(runs.values()))))]] + [["", ""]] * (len(rows) - 1)
    lines = ([*label, *row] for label, row in zip(labels, rows, strict=True))
    return markdown(["Dataset", "Seeds", *header], lines)


def _panels(columns: int, rows: int = 1, sharey: bool = False) -> Figure:
    figure = Figure(figsize=(2 + 3 * columns, 3.2 * rows), layout="constrained")
    for axes in np.ravel(figure.subplots(rows, columns, sharey=sharey)):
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
