"""The plots of a result folder. They use no pyplot state, and so no screen."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jax_filler.evaluation.scenarios import LEVEL_MEANINGS
from jax_filler.experiment.results import SeedResult, accuracies
from jax_filler.experiment.settings import METHODS, Settings
from jax_filler.files import replacing
from jax_filler.heads import Metric

_MARKERS = "osD^vP<>Xph"


def accuracy_figure(
    name: str, settings: Settings, results: Sequence[SeedResult], metric: Metric
) -> Figure:
    """The score against the shift, with a band of one standard deviation over the seeds."""
    figure = Figure(figsize=(6.4, 4.2))
    # Fixed margins: an automatic layout draws the figure twice, which takes longer than a fit.
    figure.subplots_adjust(left=0.11, right=0.97, bottom=0.12, top=0.92)
    axes = figure.subplots()
    curves = {
        method: accuracies(results, method, scale=100 if metric.is_share else 1)
        for method in results[0].test
    }
    draw_accuracy(axes, settings.levels, curves, settings.scenario)
    axes.set_ylabel(f"Test {metric.title}" + " (%)" * metric.is_share)
    seeds = f"{len(results)} seed{'s' * (len(results) > 1)}"
    axes.set_title(f"{settings.model.upper()} on {name}, {seeds}", parse_math=False)
    axes.legend(frameon=False, ncols=1 + (len(curves) > 6))
    return figure


def draw_accuracy(
    axes: Axes, levels: Sequence[float], curves: Mapping[str, np.ndarray], scenario: str
) -> None:
    """`curves` are `[seeds, levels]` in percent, by method."""
    order = np.argsort(levels)
    shares = 100 * np.asarray(levels)[order]
    for method, table in curves.items():
        mean, (colour, marker) = table.mean(axis=0)[order], _style(method)
        axes.plot(shares, mean, color=colour, marker=marker, markersize=4, label=method)
        if len(table) > 1:
            band = table.std(axis=0, ddof=1)[order]
            axes.fill_between(shares, mean - band, mean + band, color=colour, alpha=0.12, lw=0)
    meaning = LEVEL_MEANINGS[scenario].capitalize()
    axes.set(xlabel=f"{meaning} (%)", ylabel="Test accuracy (%)", xticks=shares)
    tidy(axes)


def terms_figure(result: SeedResult) -> Figure:
    """The bias and robustness terms of one seed over its epochs, as on the buffer's poster."""
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    titles = {"bias": "Bias: KL(labels ‖ intact)", "robustness": "Robustness: KL(intact ‖ dropped)"}
    for axes, (term, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        for method, terms in result.terms.items():
            epochs = np.arange(1, len(terms[term]) + 1)
            axes.plot(epochs, terms[term], color=_style(method)[0], label=method)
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


def _style(method: str) -> tuple[str, str]:
    """A method keeps its colour and marker in every plot."""
    if method not in METHODS:
        return "black", "o"
    position = METHODS.index(method)
    return f"C{position}", _MARKERS[position % len(_MARKERS)]
