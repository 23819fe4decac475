"""What the cases share: the options, the files, and starting contenders."""

import dataclasses
import functools
import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.speed.floors import Machine
from benchmarks.speed.inputs import GraphFile, write_graph

PACKAGES = {"PyG": "torch_geometric", "DGL": "dgl", "PyTorch": "torch"}


class ContenderError(Exception):
    """A contender's process failed."""


@dataclasses.dataclass
class Bench:
    """One run of the benchmark.

    Attributes:
        folder: for the graphs, and what the contenders hand each other.
        budget: for how many seconds each timing repeats.
        search: whether the peers try all their settings.
        graph_name: a graph to run every case on, in place of its own.
    """

    folder: Path
    budget: float
    search: bool = False
    graph_name: str | None = None
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    _graphs: dict[str, GraphFile] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def machine(self) -> Machine:
        found = self.run("ours:machine")
        return Machine(*(found[field] for field in Machine._fields))

    def graph(self, name: str) -> GraphFile:
        name = self.graph_name or name
        if name not in self._graphs:
            self._graphs[name] = write_graph(name, self.folder)
        return self._graphs[name]

    def file(self, name: str) -> str:
        return str(self.folder / name)

    def has(self, peer: str) -> bool:
        if not all(importlib.util.find_spec(name) for name in ("torch", PACKAGES[peer])):
            self.skipped[peer] = "not installed"
        return peer not in self.skipped

    def run(
        self, target: str, environment: Mapping[str, str] | None = None, **arguments: Any
    ) -> dict[str, Any]:
        """Calls `module:function` in a new process. The result gains its memory and wall time."""
        result, root = self.folder / "result.json", str(Path(__file__).parents[2])
        search_path = os.pathsep.join(filter(None, (root, os.environ.get("PYTHONPATH"))))
        began = time.perf_counter()
        process = subprocess.run(
            [
                sys.executable,
                "-m",
                "benchmarks.speed.worker",
                target,
                json.dumps(arguments),
                result,
            ],
            env={**os.environ, "PYTHONPATH": search_path, **(environment or {})},
            capture_output=True,
            text=True,
        )
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise ContenderError(f"{target} failed: {cause}")
        return {**json.loads(result.read_text()), "wall_seconds": time.perf_counter() - began}

    def run_peer(self, peer: str, target: str, **arguments: Any) -> dict[str, Any] | None:
        """None if the peer is missing, or cannot run this here."""
        if not self.has(peer):
            return None
        try:
            return self.run(f"peers.{target}", **arguments)
        except ContenderError as error:
            self.skipped[f"{peer}, {target}"] = str(error)
            return None
