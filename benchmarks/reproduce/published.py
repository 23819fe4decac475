"""The papers' figures."""

from pathlib import Path
from typing import NamedTuple


class Cell(NamedTuple):
    protocol: str
    scenario: str
    model: str
    dataset: str
    method: str
    group: str
    level: float


class Published(NamedTuple):
    mean: float
    spread: float


def read_published() -> dict[Cell, Published]:
    figures = {}
    for line in Path(__file__).with_name("published.txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            title, header = line[1:].split("] ")
            protocol, scenario, model = title.split()
            columns = [column.split("@") for column in header.split()]
        elif line and not line.startswith("#"):
            dataset, method, *entries = line.split()
            for (group, level), entry in zip(columns, entries, strict=True):
                if entry != "-":
                    cell = Cell(protocol, scenario, model, dataset, method, group, float(level))
                    figures[cell] = Published(*map(float, entry.split("±")))
    return figures


def published_runs(cell: Cell) -> int:
    """Over how many runs the authors averaged."""
    if cell.protocol == "filler":
        return 5 if cell.dataset in ("flickr", "arxiv", "reddit") else 10
    return 10
