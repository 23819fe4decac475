"""Builds the table of `--compare`, which sets the results of several folders side by side."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

from jax_filler.cli.experiment.folder import ResultFolder
from jax_filler.cli.experiment.results import SeedResult, accuracies, finished_rows
from jax_filler.cli.experiment.rows import code_of_methods
from jax_filler.cli.experiment.tables import lay_out, mean_and_spread
from jax_filler.errors import InputError
from jax_filler.heads import Metric, metrics


class _Column(NamedTuple):
    """One folder's finished results, with the facts that the table's first lines give of it."""

    dataset: str
    facts: dict[str, str]
    levels: tuple[float, ...]
    metric: Metric
    results: list[SeedResult]

    @classmethod
    def read(cls, path: Path) -> Self:
        folder = ResultFolder(path)
        if not (results := finished_rows(folder.finished())):
            raise InputError(f"{path} is not a result folder with a finished seed.")
        manifest, metric = folder.manifest(), metrics.metric_named(folder.metric_name())
        if metric is None:
            raise InputError(f"The last column of {path / 'results.csv'} names no metric.")
        facts = {name: manifest.settings[name] for name in ("protocol", "model", "scenario")}
        if (wrong_edges := manifest.settings["wrong_edges"]) != "random":
            facts["scenario"] += f"-{wrong_edges}"
        facts |= {"metric": metric.name + " %" * metric.is_share, "seeds": str(len(results))}
        return cls(manifest.name, facts, manifest.settings["levels"], metric, results)

    @property
    def code(self) -> dict[str, str]:
        """The fingerprint of each row's code."""
        return {row: self.results[0].code.get(row, "") for row in self.results[0].test}

    def cell(self, row: str, code: str, level: float) -> str:
        if self.code.get(row) != code or level not in self.levels:
            return "-"
        scores = accuracies(self.results, row, scale=100 if self.metric.is_share else 1)
        return mean_and_spread(scores[:, self.levels.index(level)], self.metric)


def compare_folders(paths: Sequence[Path]) -> str:
    """Returns a table of test scores, with a column for each folder and a line for each method.

    The lines are repeated for each level of the shift. If the folders ran different drafts of a
    method, or another one than is registered now, each draft has its own line, which is labelled
    with its fingerprint.
    """
    columns = [_Column.read(path) for path in paths]
    drafts = list(dict.fromkeys(draft for column in columns for draft in column.code.items()))
    present = code_of_methods()

    def label(row: str, code: str) -> str:
        is_alone = {code} == {other for name, other in drafts if name == row}
        return row if not code or (is_alone and present.get(row, code) == code) else f"{row}@{code}"

    lines = {fact: [column.facts[fact] for column in columns] for fact in columns[0].facts}
    for level in sorted({level for column in columns for level in column.levels}):
        for row, code in drafts:
            cells = [column.cell(row, code, level) for column in columns]
            if set(cells) != {"-"}:
                lines[f"{100 * level:3g}% {label(row, code)}"] = cells
    names = [column.dataset for column in columns]
    if len({(column.dataset, *column.facts.values()) for column in columns}) < len(columns):
        names = [path.resolve().name for path in paths]
    return lay_out("Test scores by level of the shift (mean ± sd over the seeds)", names, lines)
