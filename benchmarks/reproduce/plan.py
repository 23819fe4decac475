"""The experiments behind the tables, each one a run of `python -m jax_filler.run`."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.reproduce.published import read_published
from jax_filler.datasets.benchmarks.catalogue import SOURCES
from jax_filler.datasets.benchmarks.search import find_files

HOMOPHILOUS = ("cora", "citeseer", "pubmed", "photo", "cs")
HETEROPHILOUS = ("actor", "chameleon", "squirrel")
# As `python -m benchmarks.grid_search` finds them; see docs/reference/papers.md.
SGC_DECAYS = {("cora", "filler"): "0.01", ("citeseer", "filler"): "0.03", ("pubmed", "buffer"): "0"}
_BASELINES = "mlp,glnn,dropedge,dropnode,dropmessage,tuneup,graphpatcher,buffer-joint"


class Experiment(NamedTuple):
    dataset: str
    protocol: str
    model: str
    scenario: str
    variant: str = ""
    flags: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return "-".join(part for part in self[:5] if part)


def add_source_flags(parser: argparse.ArgumentParser) -> None:
    """Declares the flags that say where the datasets' files are."""
    add = parser.add_argument
    add("--data-dir", type=Path, default=os.environ.get("JAX_FILLER_DATA"), metavar="DIR")
    add("--file", action="append", default=[], metavar="NAME=PATH", help="a dataset as one .npz")


def source_flags(dataset: str, arguments: argparse.Namespace) -> list[str] | None:
    """Returns the flags that load the dataset, or None if its real files are not there."""
    for given in arguments.file:
        name, _, path = given.partition("=")
        if name == dataset:
            return ["--dataset", path, "--preset", dataset]
    found = arguments.data_dir and find_files(arguments.data_dir, dataset, SOURCES[dataset])
    if not found or (found[0] / "STAND_IN.txt").exists():
        return None
    return ["--dataset", dataset, "--data-dir", str(arguments.data_dir)]


def experiments() -> Iterator[Experiment]:
    """The papers' own and their variants, then the buffer's baselines, then `filler-local`."""
    in_papers = {
        (cell.dataset, cell.protocol, cell.model, cell.scenario): None for cell in read_published()
    }
    yield from (Experiment(*fields) for fields in in_papers)
    for fields in (fields for fields in in_papers if fields[1] == "buffer"):
        yield Experiment(*fields, "authors", ("--buffer-recipe", "authors"))
    for (dataset, protocol), decay in SGC_DECAYS.items():
        yield Experiment(dataset, protocol, "sgc", "removal", "decay", ("--weight-decay", decay))
    for fields in (fields for fields in in_papers if fields[1:3] == ("buffer", "gcn")):
        yield Experiment(*fields, "baselines", ("--methods", _BASELINES))
    for model in ("sage", "gcn"):
        for dataset in HOMOPHILOUS:
            yield Experiment(dataset, "filler", model, "new-nodes")
        for dataset in HETEROPHILOUS:
            yield Experiment(dataset, "filler", model, "removal", "tuned", ("--tune",))
    for model in ("sgc", "gat", "gin"):
        yield Experiment("cora", "filler", model, "new-nodes")
    for dataset in ("cora", "citeseer", "cs"):
        for scenario in ("removal", "new-nodes"):
            yield Experiment(dataset, "filler", "sage", scenario, "mlp", ("--methods", "mlp,glnn"))
