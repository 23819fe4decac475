"""Which row to deploy, and the closing lines that say so."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from jax_filler.cli.experiment.results import SeedResult, accuracies, constants
from jax_filler.cli.experiment.rows import FEATURES_ALONE, title_of
from jax_filler.cli.experiment.settings import FILE_FIELDS, Settings
from jax_filler.cli.experiment.tables import shown_score
from jax_filler.heads import Metric

# What the model was trained on, and how the graph then changed.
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
    """Validation nodes choose. Test nodes can only veto a row that is no better than a constant.

    The graph's row is `auto`, or else the best over all levels of those that keep the base's score
    at the mildest. Features alone replace it if they do as well both there and over all levels.
    """
    mildest = int(np.argmin(settings.levels))
    means = {
        method: np.mean([result.validation[method] for result in results], axis=0)
        for method in results[0].validation
        if method != "graphpatcher"  # its file has no architecture, so `predict` cannot run it
    }

    def merits(method: str) -> np.ndarray:
        return metric.sign * np.array([means[method].mean(), means[method][mildest]])

    safe = [
        method
        for method, mean in means.items()
        if method != FEATURES_ALONE
        and not metric.points_lost(means["base"][mildest], mean[mildest]) > settings.max_loss_points
    ]
    rows = ["auto" if "auto" in means else max(safe, key=lambda method: merits(method)[0])]
    if FEATURES_ALONE in means:
        is_enough = (merits(FEATURES_ALONE) >= merits(rows[0])).all()
        rows.insert(0 if is_enough else 1, FEATURES_ALONE)
    constant = constants(results, ["all"], 1)

    def beats_constant(method: str) -> bool:
        score = accuracies(results, method, scale=1)[:, mildest].mean()
        return metric.sign * (score - constant.mean()) > results[0].margins.get(method, 0) + 1e-9

    return next((method for method in rows if not constant.size or beats_constant(method)), None)


def closing_lines(
    settings: Settings, results: Sequence[SeedResult], metric: Metric, row: str | None, path: Path
) -> Iterator[str]:
    """Paragraphs for someone who knows neither paper. `path` is that of the `row`'s model."""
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
    yield text + " To predict with it:"


def predict_line(settings: Settings, path: Path, data_dir: Path | None) -> str:
    """The command that reads the same graph. The model knows the columns' names."""
    words = ["--model", path, *(["--data-dir", data_dir] * bool(data_dir))]
    for name in [name for name in FILE_FIELDS if getattr(settings, name)] or ["dataset"]:
        words += [f"--{name}", getattr(settings, name)]
    words += ["--drop-unknown-edges"] * settings.drop_unknown_edges
    return f"python -m jax_filler.predict {shlex.join(map(str, words))}"


def _costs(
    settings: Settings, results: Sequence[SeedResult], metric: Metric, row: str | None
) -> Iterator[str]:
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
