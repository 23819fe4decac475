"""Draws the plots of a result folder, `accuracy.png` and `terms.png`.

The figures are built without pyplot, so they touch no global state and need no display.
"""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from jax_filler.cli.experiment.results import SeedResult, accuracies, constants
from jax_filler.cli.experiment.rows import BUILT_IN, title_of
from jax_filler.cli.experiment.settings import Settings
from jax_filler.cli.experiment.tables import shown_score
from jax_filler.heads import Metric
from jax_filler.support.files import replacing

# Twenty colours. Each further ten methods also get another kind of line.
_COLOURS = [
    *colormaps["tab10"](range(10)),
    *colormaps["tab20b"]([0, 12, 4, 16, 8, 2, 14, 6, 18, 10]),
]
_LINES = ("solid", "dashed", "dotted", "dashdot")
_MARKERS = "osD^vP<>Xph"
# For each scenario, the end of the title and the label of the horizontal axis.
_WORDS = {
    "removal": ("as edges disappear", "Edges removed after training"),
    "restoration": ("as missing edges return", "Missing edges put back after training"),
    "new-nodes": ("on new nodes", "New nodes' edges that are missing"),
    "noise": ("as wrong edges appear", "Wrong edges added, against the real ones"),
}
_ROW_INCHES = 0.2


def accuracy_figure(
    name: str, settings: Settings, results: Sequence[SeedResult], metric: Metric, chosen: str | None
) -> Figure:
    """Plots each method's mean test score against the level of the shift.

    `name` is the dataset's. The `chosen` method, which is the one to deploy, gets a thick line.
    """
    methods, scale = list(results[0].test), 100 if metric.is_share else 1
    below = 0.95 + _ROW_INCHES * len(methods)  # for the legend and the caption
    figure = Figure(figsize=(6.4, height := 3.7 + below))
    # Fixed margins: an automatic layout draws the figure twice, which takes longer than a fit.
    axes = figure.add_axes((0.12, below / height, 0.85, 3.25 / height))
    order = np.argsort(settings.levels)
    shares = 100 * np.asarray(settings.levels)[order]
    for method, (colour, line, marker) in _styles(methods).items():
        table = accuracies(results, method, scale=scale)[:, order]
        mean, label = table.mean(axis=0), ": ".join(filter(None, (method, title_of(method))))
        label, width = (f"{label} (deploy this)", 2.8) if method == chosen else (label, 1.3)
        axes.plot(shares, mean, color=colour, ls=line, lw=width, marker=marker, ms=4, label=label)
        if len(table) > 1:
            band = table.std(axis=0, ddof=1)
            axes.fill_between(shares, mean - band, mean + band, color=colour, alpha=0.1, lw=0)
    ending, shift = _WORDS[settings.scenario]
    better = "higher" if metric.higher_is_better else "lower"
    score = f"Test {metric.title}{' (%)' * metric.is_share}, {better} is better"
    axes.set(xlabel=f"{shift} (%)", ylabel=score, xticks=shares)
    axes.set_title(f"{name}: how {settings.model.upper()} does {ending}", parse_math=False)
    tidy(axes)
    corner = (0.1, 0.25 / height)
    figure.legend(
        loc="lower left", bbox_to_anchor=corner, frameon=False, fontsize=9, labelspacing=0.4
    )
    caption = f"Mean of {len(results)} runs, ± one standard deviation. " * (len(results) > 1)
    if (constant := constants(results, ["all"], 1)).size:
        caption += f"Always giving the same answer scores {shown_score(constant, metric)}."
    figure.text(0.5, 0.1 / height, caption, fontsize=8, color="0.35", ha="center")
    return figure


def terms_figure(result: SeedResult) -> Figure:
    """Plots a seed's bias and robustness terms by epoch, as on the Aggregation Buffer poster."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    titles = {"bias": "Bias: KL(labels ‖ intact)", "robustness": "Robustness: KL(intact ‖ dropped)"}
    for axes, (term, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method, (colour, line, _) in _styles(result.terms).items():
            values = result.terms[method][term]
            axes.plot(np.arange(1, len(values) + 1), values, color=colour, ls=line, label=method)
        axes.set(title=title, xlabel="Epoch", ylabel=f"On validation nodes, seed {result.seed}")
        tidy(axes)
    figure.axes[0].legend(frameon=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as scratch:
        figure.savefig(scratch, format="png", dpi=130)


def tidy(axes: Axes) -> None:
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _styles(methods: Collection[str]) -> dict[str, tuple[str, str, str]]:
    """Returns a colour, a kind of line and a marker for each method. No two methods look alike.

    A built-in method looks the same in every plot.
    """
    styles = {"base": ("black", "solid", "o")}
    everyone = [*BUILT_IN, *(name for name in methods if name not in ("base", *BUILT_IN))]
    for position, name in enumerate(everyone):
        styles[name] = (
            to_hex(_COLOURS[position % len(_COLOURS)]),
            _LINES[position // 10 % len(_LINES)],
            _MARKERS[position % len(_MARKERS)],
        )
    return {name: styles[name] for name in methods}
