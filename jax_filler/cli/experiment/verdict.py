"""Chooses the row to deploy, and writes the command's closing lines, which explain that choice."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jax_filler.cli.experiment.results import SeedResult, accuracies, constants
from jax_filler.cli.experiment.rows import FEATURES_ALONE, known_rows, title_of
from jax_filler.cli.experiment.settings import FILE_FIELDS, Settings
from jax_filler.cli.experiment.tables import shown_score
from jax_filler.evaluation.statistics import best_candidate
from jax_filler.heads import Metric

# For each scenario, what the model was trained on and how the graph then changed.
_TESTED = {
    "removal": ("the whole graph", "edges were removed at random"),
    "restoration": ("60% of the edges", "the others were put back"),
    "new-nodes": ("the graph without the new nodes", "more of the new nodes' edges went missing"),
    "noise": ("the whole graph", "wrong edges were added"),
}
_WRONG_EDGES = {
    "random": " between random nodes",
    "hubs": " from a few hubs to random nodes",
    "aimed": " to them from nodes of another predicted class",
}
_AT_LEVEL = {
    "removal": "{} of the edges removed",
    "restoration": "{} of the missing edges put back",
    "new-nodes": "{} of the new nodes' edges missing",
    "noise": "wrong edges added that number {} of the real ones",
}


def row_to_deploy(settings: Settings, results: Sequence[SeedResult], metric: Metric) -> str | None:
    """Returns the name of the row to deploy, or None if no row is worth it.

    Validation nodes choose. Among the rows that use the graph, that is `auto`, which has made its
    own choice already, or else the `best_candidate`. The model of the features alone replaces it if
    it does as well both at the mildest level and on average. Test nodes can only veto a row that is
    not clearly better than a constant prediction.
    """
    mildest, order = int(np.argmin(settings.levels)), np.argsort(settings.levels)
    means = {
        method: np.mean([result.validation[method] for result in results], axis=0)[order]
        for method in results[0].validation
        # GraphPatcher's file has no architecture, so `predict` cannot run it.
        if method in known_rows() and method != "graphpatcher"
    }
    edgeless = means.pop(FEATURES_ALONE, None)
    best = "auto" if "auto" in means else best_candidate(means, metric, settings.max_loss_points)
    rows = [best]
    if edgeless is not None:
        lead = metric.sign * (edgeless - means[best])
        rows.insert(0 if lead[0] >= 0 and lead.mean() >= 0 else 1, FEATURES_ALONE)
    constant = constants(results, ["all"], 1)

    def beats_constant(method: str) -> bool:
        score = accuracies(results, method, scale=1)[:, mildest].mean()
        return metric.sign * (score - constant.mean()) > results[0].margins.get(method, 0) + 1e-9

    return next((method for method in rows if not constant.size or beats_constant(method)), None)


def closing_lines(
    settings: Settings, results: Sequence[SeedResult], metric: Metric, row: str | None, path: Path
) -> Iterator[str]:
    """Yields three paragraphs: what was tested, what the shift costs, and what to deploy.

    They are written for someone who knows neither paper. `path` is the file of the `row`'s model.
    """
    what, runs = "links" if settings.task == "link" else "nodes", len(results)
    seen, shift = _TESTED[settings.scenario]
    shift += _WRONG_EDGES[settings.wrong_edges] * (settings.scenario == "noise")
    yield (
        f"What was tested: {settings.model.upper()} was trained on {seen}, then scored on test "
        f"{what} as {shift}{f', in {runs} runs with different seeds' * (runs > 1)}."
    )
    yield "What it costs: " + " ".join(_costs(settings, results, metric, row))
    if row is None:
        yield (
            f"What to deploy: nothing. On the test {what}, the best model is not clearly better "
            "than always giving the same answer. More labels or other features may help."
        )
        return
    text = f"What to deploy: {path}, from the row {row} ({title_of(row) or row})."
    if row == FEATURES_ALONE:
        text += " The edges brought no gain."
    if settings.protocol == "deploy":
        text += (
            f" It was fitted again on all labelled {what}, for the epochs and with the repair that "
            "validation chose. The scores above come from before that fit."
        )
    if all(min(settings.levels) in result.one_class.get(row, ()) for result in results):
        text += " One class is the likeliest for every test node, so rank by its probabilities."
    if {"base", row} & results[0].code.keys():
        text += (
            " It was made by your own code, so register that first, and give the flags below to "
            "jax_filler.predict.main."
        )
    yield text + " To predict with it:"


def predict_line(settings: Settings, path: Path, data_dir: Path | None) -> str:
    """Returns the shell command that predicts on the same graph with the model at `path`.

    It needs no flags for the columns, since the saved model knows their names.
    """
    words = ["--model", path, *(["--data-dir", data_dir] * bool(data_dir))]
    for name in [name for name in FILE_FIELDS if getattr(settings, name)] or ["dataset"]:
        words += [f"--{name}", getattr(settings, name)]
    words += ["--drop-unknown-edges"] * settings.drop_unknown_edges
    return f"python -m jax_filler.predict {shlex.join(map(str, words))}"


def _costs(
    settings: Settings, results: Sequence[SeedResult], metric: Metric, row: str | None
) -> Iterator[str]:
    """Yields sentences that give the scores at the mildest and at the strongest level."""
    ends = sorted({min(settings.levels), max(settings.levels)})

    def scores(method: str) -> list[str]:
        table = accuracies(results, method, scale=1)
        return [shown_score(table[:, settings.levels.index(level)], metric) for level in ends]

    pairs = zip(scores("base"), ends, strict=True)
    base = " and ".join(
        f"{score} with {_AT_LEVEL[settings.scenario].format(f'{level:.0%}')}"
        for score, level in pairs
    )
    yield f"with no repair, its {metric.title} is {base}."
    if row not in (None, "base", FEATURES_ALONE):
        yield f"The row {row} has {' and '.join(scores(str(row)))}."
    if FEATURES_ALONE in results[0].test:
        yield f"A model of the features alone has {scores(FEATURES_ALONE)[0]}."
    if (constant := constants(results, ["all"], 1)).size:
        yield f"Always giving the same answer has {shown_score(constant, metric)}."
