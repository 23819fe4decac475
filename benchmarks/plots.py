"""`python -m benchmarks.plots` draws the manual's plots from the tables that it holds."""

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.pages import DOCS, tables_in_docs

OURS, BASE, NEW_NODE = "#1f6fb4", "#777777", "#d95f02"
Table = dict[str, dict[str, str]]


def read_table(name: str) -> Table:
    """Returns the manual's table of this name, by each row's first cell and then by column."""
    lines = tables_in_docs()[name].replace("`", "").splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def by_level(cell: str) -> list[float]:
    return [float(score) for score in cell.split("/")]


def problem() -> Figure:
    """The accuracy on a new node that has all, half or none of its edges."""
    row = read_table("repairs")["cora SAGE"]
    figure, (axes, below) = plt.subplots(2, figsize=(7, 3.4), height_ratios=(3, 1.1), sharex=True)
    for column, label, colour in (("auto", "repaired", OURS), ("base", "as trained", BASE)):
        scores = by_level(row[column])
        axes.plot(scores, "o-", color=colour, linewidth=2.5)
        axes.text(2.07, scores[-1], label, color=colour, va="center", fontweight="bold")
    axes.set(ylabel="Accuracy on new nodes, %", xlim=(-0.4, 2.55), title="SAGE on Cora")
    axes.tick_params(bottom=False)
    for place, (edges, label) in enumerate(((4, "all its edges"), (2, "half"), (0, "none"))):
        _draw_new_node(below, place, edges)
        below.text(place, -1.3, f"a new node with {label}" if place == 0 else label, ha="center")
    below.set_ylim(-1.5, 1.3)
    below.axis("off")
    return figure


def _draw_new_node(axes: Axes, place: int, edges: int) -> None:
    neighbours = place + np.array([-0.09, 0.09, 0.24, -0.24]), np.array([1, 1, 0.5, 0.5])
    for x, y in list(zip(*neighbours, strict=True))[:edges]:
        axes.plot([place, x], [-0.3, y], color=BASE, zorder=0)
    axes.scatter(*neighbours, s=70, color="#bbbbbb")
    axes.scatter(place, -0.3, s=110, color=NEW_NODE)


def real_arrivals() -> Figure:
    """Each method's gain over the base model."""
    table = read_table("real-shifts")
    rivals = {"DropEdge": "s", "MLP blend": "^", "Trees blend": "v"}
    figure, axes = plt.subplots(figsize=(7, 3))
    for method, marker in (rivals | {"harden": "o"}).items():
        gains = [float(row[method]) - float(row["Base"]) for row in table.values()]
        style = {"color": OURS, "s": 70} if method == "harden" else {"color": BASE, "alpha": 0.7}
        axes.scatter(gains, list(table), marker=marker, label=method, **style)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Gain in test accuracy over the base model, in points")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    return figure


def staged_arrivals() -> Figure:
    """Each repair's accuracy by the share of the new nodes' edges, for SAGE."""
    table, datasets = read_table("repairs"), ("cora", "citeseer", "pubmed", "photo")
    methods = {"base": BASE, "filler-local": "#1b9e77", "backfill": NEW_NODE, "auto": OURS}
    figure, panels = plt.subplots(1, len(datasets), figsize=(9, 2.8))
    for axes, dataset in zip(panels, datasets, strict=True):
        for method, colour in methods.items():
            scores = by_level(table[f"{dataset} SAGE"][method])
            axes.plot(["all", "half", "none"], scores, "o-", color=colour)
        axes.set_title(dataset.capitalize())
    panels[0].set_ylabel("Test accuracy, %")
    figure.supxlabel("The new nodes' edges", fontsize="medium")
    names = ["harden" if method == "auto" else method for method in methods]
    figure.legend(names, loc="outside upper center", ncols=4, frameon=False)
    return figure


def main() -> None:
    style = {"axes.spines.top": False, "axes.spines.right": False}
    with plt.rc_context(style | {"figure.constrained_layout.use": True}):
        for draw in (problem, real_arrivals, staged_arrivals):
            draw().savefig(DOCS / "figures" / f"{draw.__name__.replace('_', '-')}.png", dpi=110)


if __name__ == "__main__":
    main()
