"""The finished experiments as Markdown tables."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.pages import markdown, merged
from benchmarks.reproduce.plan import HETEROPHILOUS, HOMOPHILOUS, SGC_DECAYS
from benchmarks.reproduce.published import Cell, published_runs, read_published
from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.results import accuracies, finished_rows
from jax_filler.cli.experiment.rows import METHODS
from jax_filler.datasets import NAMES
from jax_filler.evaluation import GROUPS, LEVELS
from jax_filler.evaluation.statistics import paired_p_value, spread

MODELS = ("sage", "gcn", "sgc", "gat", "gin")
PUBLISHED = read_published()
_VARIANTS = ("authors", "decay")  # which change what a published cell means
_SUMMARIES = {
    "filler-summary": ["filler-removal"],
    "low-cells": [
        *("filler-removal", "filler-restoration"),
        *("buffer", "buffer-backbones", "buffer-baselines"),
    ],
}


class Measured(NamedTuple):
    """Accuracy in percent for each seed, and the base's for the same seeds."""

    values: np.ndarray
    base: np.ndarray


Results = Mapping[Cell, Measured]


def collect(root: Path, variant: str | None = None) -> Results:
    """Every cell of a variant under `root`, from the folder that has the most seeds of it."""
    found: dict[Cell, Measured] = {}
    for path in sorted(root.glob("*/settings.json")):
        if variant != next((name for name in _VARIANTS if f"-{name}" in path.parent.name), None):
            continue
        folder = ResultFolder(path.parent)
        manifest, seeds = folder.manifest(), finished_rows(folder.finished())
        settings = manifest.settings
        what = settings["protocol"], settings["scenario"], settings["model"], manifest.name
        for method, group in itertools.product(seeds[0].test if seeds else (), GROUPS):
            values, base = accuracies(seeds, method, group), accuracies(seeds, "base", group)
            label = f"{method} tuned" if settings["tune"] and method != "base" else method
            for column, level in enumerate(settings["levels"]):
                cell = Cell(*what, label, group, level)
                if cell not in found or len(found[cell].values) < len(seeds):
                    found[cell] = Measured(values[:, column], base[:, column])
    return found


def tables(results: Results) -> dict[str, str]:
    """By name. A table with no finished experiment has only its header."""
    pairs = [(dataset, model) for dataset in HOMOPHILOUS for model in MODELS[:2]]
    pairs += [("cora", model) for model in MODELS[2:]]
    rows = ("base", "filler", "filler-local", "mlp", "glnn")
    unfriendly = itertools.product(HETEROPHILOUS, MODELS[:2])
    tuned = ("base", "filler tuned", "filler-local tuned")
    return {
        "filler-removal": _filler(results, "removal", (0, 0.5, 0.75, 1)),
        "filler-restoration": _filler(results, "restoration", LEVELS["restoration"]),
        "filler-summary": _filler_summary(results),
        "buffer": _buffer(results, [(d, "gcn", "buffer") for d in NAMES]),
        "buffer-groups": _buffer_groups(results),
        "buffer-backbones": _buffer(
            results, [(d, m, "buffer") for m in MODELS if m != "gcn" for d in NAMES]
        ),
        "buffer-baselines": _buffer(
            results, [(d, "gcn", m) for d in NAMES for m in METHODS if m != "buffer"]
        ),
        "low-cells": _low_cells(results),
        "local-removal": _by_level(results, "removal", pairs, rows, (0, 0.5, 0.75, 1)),
        "local-new-nodes": _by_level(results, "new-nodes", pairs, rows, LEVELS["new-nodes"]),
        "local-tuned": _by_level(results, "removal", unfriendly, tuned, LEVELS["removal"]),
    }


def variant_tables(results: Results, settled: Results, authors: Results) -> dict[str, str]:
    """SGC with its `settled` decay beside the paper's, and the buffer by the `authors`' recipe."""
    rows = []
    for (dataset, protocol), decay in SGC_DECAYS.items():
        cell = Cell(protocol, "removal", "sgc", dataset, protocol, "all", 0)
        for name, found in (("the paper's", results), (decay, settled)):
            if cell in found:
                base = _beside(found, cell._replace(method="base"), found[cell].base)
                seeds = len(found[cell].base)
                rows.append([dataset, protocol, name, seeds, base, _beside(found, cell)])
    every = [(dataset, model, "buffer") for model in MODELS for dataset in NAMES]
    return {
        "buffer-authors": _buffer(authors, every),
        "sgc-decay": markdown(["Dataset", "Method", "Decay", "Seeds", "Base", "With it"], rows),
    }


def for_the_manual(made: Mapping[str, str], shown: Mapping[str, str]) -> dict[str, str]:
    """Returns the tables that are `shown` in the manual, with the results that were `made` put in.

    A table that sums up others is left out, unless all experiments of those were made again.
    """
    tables = {name: merged(shown[name], made[name]) for name in made if name not in _SUMMARIES}
    for name, sources in _SUMMARIES.items():
        if all(set(tables[each].splitlines()) == set(made[each].splitlines()) for each in sources):
            tables[name] = made[name]
    return tables


def standard_errors(cell: Cell, measured: Measured) -> float:
    """Our mean's distance from the paper's. With few seeds its spread stands in for ours."""
    published, count = PUBLISHED[cell], len(measured.values)
    ours = spread(measured.values) if count >= 5 else published.spread
    error = np.hypot(ours / count**0.5, published.spread / published_runs(cell) ** 0.5)
    return float((measured.values.mean() - published.mean) / max(error, 0.05))


def _beside(results: Results, cell: Cell, values: np.ndarray | None = None) -> str:
    return beside_published(cell, (results[cell].values if values is None else values).mean())


def beside_published(cell: Cell, mean: float) -> str:
    """Formats our mean, and in brackets the published figure and the difference if there is one."""
    if cell not in PUBLISHED:
        return f"{mean:.1f}"
    return f"{mean:.1f} ({PUBLISHED[cell].mean:.1f}, {_signed(mean - PUBLISHED[cell].mean)})"


def _signed(difference: float) -> str:
    return f"{difference:+z.1f}"


def _stars(measured: Measured) -> str:
    p_value = paired_p_value(*measured)
    return "\\*" * ((p_value < 0.05) + (p_value < 0.01))


def _filler(results: Results, scenario: str, levels: Sequence[float]) -> str:
    def rows() -> Iterator[list[object]]:
        for model, dataset in itertools.product(MODELS, NAMES):
            cells = [Cell("filler", scenario, model, dataset, "filler", "all", x) for x in levels]
            if cells[0] in results and cells[0] in PUBLISHED:
                bases = [
                    _beside(results, c._replace(method="base"), results[c].base) for c in cells
                ]
                yield [model.upper(), dataset, len(results[cells[0]].values), "base", *bases]
                yield [
                    "",
                    "",
                    "",
                    "filler",
                    *(_beside(results, c) + _stars(results[c]) for c in cells),
                ]

    return markdown(["Model", "Dataset", "Seeds", "", *(f"{x:.0%}" for x in levels)], rows())


def _filler_summary(results: Results) -> str:
    """Means over an architecture's removal cells, ours minus the paper's."""

    def differences(model: str, datasets: Sequence[str]) -> list[str]:
        wanted = ("filler", "removal", model)
        cells = [c for c in PUBLISHED if c[:3] == wanted and c.method == "filler" and c in results]
        cells = [cell for cell in cells if cell.dataset in datasets]
        if not cells:
            return ["-", "-"]
        after = np.mean([results[c].values.mean() - PUBLISHED[c].mean for c in cells])
        before = np.mean(
            [results[c].base.mean() - PUBLISHED[c._replace(method="base")].mean for c in cells]
        )
        return [_signed(after), _signed(after - before)]

    header = ["Model", "Cora and Citeseer: accuracy", "gain", "All datasets: accuracy", "gain"]
    return markdown(
        header,
        ([m.upper(), *differences(m, HOMOPHILOUS[:2]), *differences(m, NAMES)] for m in MODELS),
    )


def _buffer(results: Results, wanted: Iterable[tuple[str, str, str]]) -> str:
    def rows() -> Iterator[list[object]]:
        for dataset, model, method in wanted:
            cell = Cell("buffer", "removal", model, dataset, method, "all", 0)
            if (measured := results.get(cell)) is not None:
                p_value = paired_p_value(*measured)
                yield [
                    *(model.upper(), dataset, method, len(measured.values)),
                    _beside(results, cell._replace(method="base"), measured.base),
                    _beside(results, cell),
                    _signed((measured.values - measured.base).mean()),
                    "-"
                    if np.isnan(p_value)
                    else f"{p_value:.3f}"
                    if p_value >= 0.001
                    else "<0.001",
                ]

    return markdown(["Model", "Dataset", "Method", "Seeds", "Base", "With it", "Gain", "p"], rows())


def _buffer_groups(results: Results) -> str:
    def rows() -> Iterator[list[object]]:
        for dataset in NAMES:
            cells = [Cell("buffer", "removal", "gcn", dataset, "buffer", g, 0) for g in GROUPS[1:]]
            if cells[0] in results:
                bases = [
                    _beside(results, c._replace(method="base"), results[c].base) for c in cells
                ]
                yield [dataset, len(results[cells[0]].values), "base", *bases]
                yield ["", "", "buffer", *(_beside(results, c) + _stars(results[c]) for c in cells)]

    return markdown(["Dataset", "Seeds", "", *map(str.capitalize, GROUPS[1:])], rows())


def _low_cells(results: Results) -> str:
    """Each cell that is more than two standard errors, or two points, below the paper's."""
    low: dict[tuple[str, ...], list[str]] = {}
    for cell in (cell for cell in PUBLISHED if cell in results):
        errors = standard_errors(cell, results[cell])
        difference = results[cell].values.mean() - PUBLISHED[cell].mean
        if errors < -2 or difference < -2:
            where = f"{cell.level:.0%}" if cell.protocol == "filler" else cell.group
            row = cell.protocol, cell.scenario, cell.model.upper(), cell.dataset, cell.method
            low.setdefault(row, []).append(f"{where}: {difference:+.1f} ({errors:+.1f})")
    header = ["Protocol", "Scenario", "Model", "Dataset", "Row", "Points (standard errors)"]
    return markdown(header, ([*row, "; ".join(cells)] for row, cells in sorted(low.items())))


def _by_level(
    results: Results,
    scenario: str,
    pairs: Iterable[tuple[str, str]],
    methods: Sequence[str],
    levels: Sequence[float],
) -> str:
    """One row for each method, the best of each column in bold."""

    def rows() -> Iterator[list[object]]:
        for dataset, model in pairs:
            cells = {
                method: [Cell("filler", scenario, model, dataset, method, "all", x) for x in levels]
                for method in methods
            }
            means = {
                method: np.round([results[cell].values.mean() for cell in row], 1)
                for method, row in cells.items()
                if row[0] in results
            }
            for method, row in means.items():
                best = row == np.max(list(means.values()), axis=0)
                shown = [
                    f"**{x:.1f}**" if top else f"{x:.1f}" for x, top in zip(row, best, strict=True)
                ]
                labels = [dataset, model.upper()] if method == "base" else ["", ""]
                yield [*labels, method, len(results[cells[method][0]].values), *shown]

    return markdown(["Dataset", "Model", "Method", "Seeds", *(f"{x:.0%}" for x in levels)], rows())
