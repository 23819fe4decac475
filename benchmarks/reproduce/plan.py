"""The experiments behind the tables, each one a run of `python -m jax_filler.run`."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.reproduce.published import read_published

HOMOPHILOUS = ("cora", "citeseer", "pubmed", "photo", "cs")
HETEROPHILOUS = ("actor", "chameleon", "squirrel")
# As `python -m benchmarks.sgc_decay` finds them.
SGC_DECAYS = {("cora", "filler"): "0.01", ("citeseer", "filler"): "0.03", ("pubmed", "buffer"): "0"}
_BASELINES = {
    "baselines": "mlp,glnn,dropedge,dropnode,tuneup,buffer-joint",
    "dropmessage": "dropmessage",
    "graphpatcher": "graphpatcher",
}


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
    for variant, methods in _BASELINES.items():
        yield Experiment("cora", "buffer", "gcn", "removal", variant, ("--methods", methods))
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
