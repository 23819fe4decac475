"""A case's outcome, and how it prints."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any, Literal

from benchmarks.speed.floors import Machine

_RELATIONS = {"at least": operator.ge, "at most": operator.le}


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

    def as_json(self) -> dict[str, Any]:
        targets = [{**dataclasses.asdict(target), "met": target.met} for target in self.targets]
        return {**dataclasses.asdict(self), "targets": targets}

    def lines(self) -> Iterator[str]:
        yield f"{self.title}, on {self.graph}"
        for name, found in self.contenders.items():
            memory = f"{found['peak_bytes'] / 1e9:6.2f} GB" if "peak_bytes" in found else ""
            setting = ", ".join(found.get("setting", ()))
            yield f"  {name:<22}{_duration(found['seconds']):>10} {memory}  {setting}".rstrip()
            for tried, result in found.get("tried", {}).items():
                shown = result if isinstance(result, str) else _duration(result)
                yield f"    tried {tried}: {shown}"
        if self.floor_seconds is not None:
            yield f"  {'floor':<22}{_duration(self.floor_seconds):>10}"
        for target in self.targets:
            verdict = "met" if target.met else "FAILED" if target.is_check else "MISSED"
            yield (
                f"  {target.what}: {target.value:.4g} "
                f"({target.relation} {target.limit:g}: {verdict})"
            )


def describe(machine: Machine) -> str:
    return (
        f"{machine.device}, {machine.sparse_product}: {machine.flops_per_second / 1e9:,.0f} "
        f"GFLOP/s, {machine.bytes_per_second / 1e9:,.0f} GB/s."
    )


def _duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
