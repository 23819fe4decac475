"""A case's outcome, and how it prints: for the terminal, and as rows of the manual's tables."""

import dataclasses
import operator
from collections.abc import Iterable, Iterator
from typing import Any, Literal

from benchmarks.speed.floors import Machine

LIBRARIES = ("PyG", "DGL")
_RELATIONS = {"at least": operator.ge, "at most": operator.le}
_PEERS = (*LIBRARIES, "PyTorch")
_PEERS_HEAD = "| Work | Ours | PyG | DGL | PyTorch by hand | Factor |\n|---|--:|--:|--:|--:|--:|"
_FIGURES_HEAD = "| Figure | Measured | Target |\n|---|--:|--:|"
_SWEEP_HEAD = "| Feature | First call | Later calls |\n|---|--:|--:|"


@dataclasses.dataclass(frozen=True)
class Target:
    """With `is_check` it is about right answers, and holds on every graph and device."""

    what: str
    value: float
    relation: Literal["at least", "at most"]
    limit: float
    is_check: bool = False

    @property
    def met(self) -> bool:
        return _RELATIONS[self.relation](self.value, self.limit)


@dataclasses.dataclass
class Outcome:
    """`contenders` have `seconds` and `peak_bytes`; peers also their `setting`."""

    title: str
    graph: str
    contenders: dict[str, dict[str, Any]]
    targets: list[Target] = dataclasses.field(default_factory=list)
    floor_seconds: float | None = None

    @property
    def label(self) -> str:
        return f"{self.title}, on {self.graph}"

    def as_json(self) -> dict[str, Any]:
        targets = [{**dataclasses.asdict(target), "met": target.met} for target in self.targets]
        return {**dataclasses.asdict(self), "targets": targets}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Outcome":
        names = [field.name for field in dataclasses.fields(Target)]
        targets = [Target(*(target[name] for name in names)) for target in fields["targets"]]
        return cls(**fields | {"targets": targets})

    def lines(self) -> Iterator[str]:
        yield self.label
        for name, found in self.contenders.items():
            memory = f"{found['peak_bytes'] / 1e9:6.2f} GB" if "peak_bytes" in found else ""
            setting = ", ".join(found.get("setting", ()))
            first = f"first {_duration(found['first'])}" if "first" in found else ""
            shown = f"{_duration(found['seconds']):>10} {memory}  {setting}{first}"
            yield f"  {name:<28}{shown}".rstrip()
            for tried, result in found.get("tried", {}).items():
                shown = result if isinstance(result, str) else _duration(result)
                yield f"    tried {tried}: {shown}"
        if self.floor_seconds is not None:
            yield f"  {'floor':<28}{_duration(self.floor_seconds):>10}"
        for target in self.targets:
            verdict = "met" if target.met else "FAILED" if target.is_check else "MISSED"
            yield (
                f"  {target.what}: {target.value:.4g} "
                f"({target.relation} {target.limit:g}: {verdict})"
            )

    def peers_rows(self) -> Iterator[str]:
        """One row, if a peer ran. The factor is over the faster one."""
        times = [
            [found["seconds"] for name, found in self.contenders.items() if name.startswith(peer)]
            for peer in _PEERS
        ]
        if any(times):
            ours = self.contenders["ours"]["seconds"]
            cells = (_duration(min(seconds)) if seconds else "" for seconds in times)
            factor = min(min(seconds) for seconds in times if seconds) / ours
            yield _row(self.label, _duration(ours), *cells, f"**{factor:.1f}**")

    def sweep_rows(self) -> Iterator[str]:
        for name, found in self.contenders.items():
            if "first" in found:
                times = map(_duration, (found["first"], found["seconds"]))
                yield _row(f"{self.label}: {name}", *times)

    def figure_rows(self) -> Iterator[str]:
        for target in self.targets:
            limit = f"{target.relation} {target.limit:g}"
            yield _row(f"{self.label}: {target.what}", f"{target.value:.3g}", limit)


def tables(outcomes: Iterable[Outcome], machine: Machine) -> str:
    peers, figures, sweep = [_PEERS_HEAD], [_FIGURES_HEAD], [_SWEEP_HEAD]
    for outcome in outcomes:
        peers += outcome.peers_rows()
        figures += outcome.figure_rows()
        sweep += outcome.sweep_rows()
    return "\n".join([describe(machine), "", *peers, "", *figures, "", *sweep, ""])


def with_rows_of(measured: str, page: str) -> str:
    """The page, with each row replaced by the measured one that has the same first cell."""

    def first_cell(line: str) -> str:
        return line.partition(" | ")[0]

    heads = f"{_PEERS_HEAD}\n{_FIGURES_HEAD}\n{_SWEEP_HEAD}".splitlines()
    rows = {first_cell(row): row for row in measured.splitlines() if row not in heads}
    return "".join(
        f"{rows.get(first_cell(line), line) if line.startswith('| ') else line}\n"
        for line in page.splitlines()
    )


def describe(machine: Machine) -> str:
    return (
        f"{machine.device}, {machine.sparse_product}: {machine.flops_per_second / 1e9:,.0f} "
        f"GFLOP/s, {machine.bytes_per_second / 1e9:,.0f} GB/s."
    )


def _row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
