"""Compiles the real programs for a T4, an H100 and a TPU v5e. Nothing is run on them."""

import argparse
import functools
import json
import logging
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

import jax_filler as jf
from benchmarks.accelerators import counting
from benchmarks.accelerators.programs import Program, Programs
from benchmarks.accelerators.targets import TARGETS, kernels_unchecked, stay_offline
from benchmarks.speed.inputs import SIZES, generate
from benchmarks.tasks import TASKS
from jax_filler.cli.experiment.settings import MODELS
from jax_filler.ops.backends import PLATFORMS
from jax_filler.training.memory import compiled_bytes


class Case(NamedTuple):
    program: str
    model: str
    seeds: int = 1
    protocol: str = "filler"

    @property
    def name(self) -> str:
        protocol = ["wide"] * (self.protocol == "buffer")
        return "-".join([self.program.replace("_", "-"), self.model, *protocol, str(self.seeds)])


CASES = [
    *(Case("train", model) for model in MODELS),
    Case("train", "gcn", 5),
    *(Case("buffer", model) for model in MODELS),
    *(Case("buffer", model, protocol="buffer") for model in MODELS),
    Case("buffer", "gcn", 2),
    *(Case("filler", model) for model in MODELS),
    *(Case("filler_local", model) for model in MODELS),
    Case("inference", "gcn"),
    *(Case(task, "gcn", 2) for task in TASKS),
]
# On arxiv. Every program of one seed must also fit in `_MOST_GIGABYTES`.
LIMITS = {
    ("t4", "train-gcn-1"): {"launches": 75},
    ("t4", "train-gcn-5"): {"launches": 90},
    ("t4", "train-gat-1"): {"launches": 150},
    ("v5e", "train-gcn-5"): {"gathers": 30, "loops": 20},
}
_MOST_GIGABYTES = 12
_COLUMNS = {"seconds": ".0f", "gigabytes": ".2f", "launches": ".0f", "gathers": "d", "loops": "d"}


def main(argv: Sequence[str] | None = None) -> int:
    """A missed limit is only reported."""
    parser = argparse.ArgumentParser("python -m benchmarks.accelerators", description=__doc__)
    add = parser.add_argument
    add("--targets", default=",".join(TARGETS), metavar="NAME,...", help="%(default)s")
    add("--only", default="", metavar="START,...", help="of the cases' names, as in train-gcn")
    add("--graph", default="arxiv", choices=SIZES, help="a graph of its size is generated")
    add("--file", metavar="PATH", help="a graph to use in place of the generated one")
    add("--backend", choices=jf.ops.BACKENDS[1:], help="in place of the platform's first choice")
    add("--json", type=Path, default=Path("runs/accelerators.json"), help="%(default)s")
    options = parser.parse_args(argv)
    cases = [case for case in CASES if case.name.startswith(tuple(options.only.split(",")))]
    if not cases:
        parser.error(f"no such case. Choose from {', '.join(case.name for case in CASES)}")
    if unknown := set(options.targets.split(",")) - set(TARGETS):
        parser.error(f"there is no target {unknown.pop()!r}. Choose from {', '.join(TARGETS)}")
    stay_offline()
    try:
        _run(options, cases)
    except (jf.InputError, OSError) as error:
        parser.exit(2, f"error: {error}\n")
    return 0


def _run(options: argparse.Namespace, cases: Sequence[Case]) -> None:
    # A path is never downloaded, as a dataset's name would be.
    path = options.file and Path(options.file).absolute()
    dataset = jf.datasets.load(path) if path else generate(SIZES[options.graph])
    prepared = functools.cache(lambda backend: jf.prepare(dataset.graph, backend=backend))
    options.json.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, dict[str, Any]] = {}
    for name in options.targets.split(","):
        target = TARGETS[name]
        device, backend = target.device(), options.backend or target.backend
        print(f"\n{name}, with the {backend} back end")
        if device is None:
            print(f"Skipped its compiler: {target.compilers[0]} is not installed.")
            if target.platform != "tpu":
                continue
        print(f"{'':<22}", *(f"{column:>9}" for column in _COLUMNS))
        for case in cases:
            stride = PLATFORMS[target.platform].loop_stride
            setting = options.graph, case.model, stride, case.protocol
            programs = Programs(dataset, prepared(backend), *setting)
            found = measure(programs.named(case.program, case.seeds), target.platform, device)
            cells = (format(found[c], _COLUMNS[c]) if c in found else "-" for c in _COLUMNS)
            verdicts = _verdicts(name, case, found) if options.graph == "arxiv" else ()
            print(f"{case.name:<22}", *(f"{cell:>9}" for cell in cells), *verdicts, flush=True)
            results.setdefault(name, {})[case.name] = found
            options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")


def measure(program: Program, platform: str, device: Any) -> dict[str, float]:
    """Without a `device`, only what the lowered program tells."""
    sharding = device and jax.sharding.SingleDeviceSharding(device)
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda *arguments: arguments, *program.arguments),
    )
    with kernels_unchecked():
        traced = jax.jit(program.function, keep_unused=True).trace(*shapes)
        lowered = traced.lower(lowering_platforms=(platform,))
    found: dict[str, float] = dict(
        zip(("gathers", "loops"), counting.gathers_and_loops(lowered.as_text()), strict=True)
    )
    if device is None:
        return found
    began = time.perf_counter()
    compiled = lowered.compile()
    found["seconds"] = time.perf_counter() - began
    held = compiled.memory_analysis().argument_size_in_bytes
    found["gigabytes"] = (held + compiled_bytes(compiled)) / 1e9
    if platform == "cuda" and program.epochs:
        found["launches"] = counting.launches_per_turn(compiled.as_text()) / program.epochs
    return found


def _verdicts(target: str, case: Case, found: dict[str, float]) -> Iterator[str]:
    limits = LIMITS.get((target, case.name), {})
    for what, limit in (
        limits | {"gigabytes": _MOST_GIGABYTES} if case.seeds == 1 else limits
    ).items():
        if what in found and (what in limits or found[what] > limit):
            yield f"({what} at most {limit}: {'met' if found[what] <= limit else 'MISSED'})"


if __name__ == "__main__":
    # A CUDA plugin logs a traceback when it finds no device.
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    sys.exit(main())
