"""What the cases share: the options, the files, and starting contenders."""

import dataclasses
import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.speed.floors import Machine
from benchmarks.speed.inputs import GraphFile, write_graph

ROOT = Path(__file__).parents[2]
PACKAGES = {"PyG": "torch_geometric", "DGL": "dgl", "PyTorch": "torch"}
_WORKER = Path(__file__).with_name("worker.py")


class ContenderError(Exception):
    """A contender's process failed."""


@dataclasses.dataclass
class Bench:
    """One run of the benchmark.

    Attributes:
        folder: for the graphs, and what the contenders hand each other.
        is_quick: fewer repeats, no downloads, and no peer's memory.
        search: whether the peers try all their settings.
        graph_name: a graph to run every case on, in place of its own.
        peers: the keys of `PACKAGES` to run, where they are installed.
        root: the checkout whose package is "ours", with its own side of each case.
        deadline: the `time.monotonic()` at which a contender is stopped.
    """

    folder: Path
    is_quick: bool = False
    search: bool = False
    graph_name: str | None = None
    peers: Sequence[str] = tuple(PACKAGES)
    root: Path = ROOT
    deadline: float | None = None
    skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    _graphs: dict[str, GraphFile] = dataclasses.field(default_factory=dict)

    @property
    def budget(self) -> float:
        """For how many seconds each timing repeats."""
        return 0.5 if self.is_quick else 2.0

    @functools.cached_property
    def machine(self) -> Machine:
        found = self.run("ours:machine")
        return Machine(*(found[field] for field in Machine._fields))

    @property
    def on_cpu(self) -> bool:
        return self.machine.platform == "cpu"

    def of_checkout(self, root: Path) -> "Bench":
        """The same graphs and machine for another version of the package, without the peers."""
        other = dataclasses.replace(self, root=root.absolute(), peers=())
        other.machine = self.machine
        return other

    def graph(self, name: str) -> GraphFile:
        name = self.graph_name or name
        if name not in self._graphs:
            self._graphs[name] = write_graph(name, self.folder, download=not self.is_quick)
        return self._graphs[name]

    def file(self, name: str) -> str:
        return str(self.folder / name)

    def has(self, peer: str) -> bool:
        if peer not in self.peers:
            return False
        if not all(importlib.util.find_spec(name) for name in ("torch", PACKAGES[peer])):
            self.skipped[peer] = "not installed"
        return peer not in self.skipped

    def run(
        self, target: str, environment: Mapping[str, str] | None = None, **arguments: Any
    ) -> dict[str, Any]:
        """Calls `module:function` in a new process. The result gains its memory and wall time.

        Under `JAX_LOG_COMPILES` it also names the programs that were `compiled`.
        """
        result = self.folder / "result.json"
        search_path = os.pathsep.join(filter(None, (str(self.root), os.environ.get("PYTHONPATH"))))
        began = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-P", _WORKER, target, json.dumps(arguments), result],
            env={**os.environ, "PYTHONPATH": search_path, **(environment or {})},
            capture_output=True,
            text=True,
            timeout=self.deadline and self.deadline - time.monotonic(),
        )
        found = {"wall_seconds": time.perf_counter() - began}
        if process.returncode:
            cause = process.stderr.strip().rpartition("\n")[2] or f"status {process.returncode}"
            raise ContenderError(f"{target} failed: {cause}")
        if compiled := re.findall(r"Finished XLA compilation of (.+) in ", process.stderr):
            found |= {"compiled": compiled}
        return json.loads(result.read_text()) | found

    def run_peer(self, peer: str, target: str, **arguments: Any) -> dict[str, Any] | None:
        """None if the peer is missing, or cannot run this on our device."""
        if not self.has(peer):
            return None
        if not (self.on_cpu or self._torch_has_our_device):
            self.skipped[peer] = f"torch cannot use this {self.machine.device}"
            return None
        try:
            return self.run(f"peers.{target}", **arguments)
        except ContenderError as error:
            self.skipped[f"{peer}, {target}"] = str(error)
            return None

    @functools.cached_property
    def _torch_has_our_device(self) -> bool:
        return self.machine.platform == "gpu" and self.run("peers.tensors:device")["type"] == "cuda"
