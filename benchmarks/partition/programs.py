"""The programs that a user's calls compile, caught before they run, and what their text says."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jax_filler.graph.partitioning.index import SplitIndex
from jax_filler.training.memory import compiled_bytes

_GUARDS = (
    "jax_filler.training.memory.check_program",
    "jax_filler.methods.filler.on_graph.check_program",
    "jax_filler.methods.backfill.fit.check_program",
)


class Program(NamedTuple):
    jitted: Any
    given: tuple[Any, ...]
    named: dict[str, Any]

    def lower(self, platform: str | None = None) -> jax.stages.Lowered:
        traced = self.jitted.trace(*self.given, **self.named)
        return traced.lower(lowering_platforms=platform and (platform,))

    def on(self, devices: list[Any]) -> "Program":
        """With shapes on other devices in place of its arrays."""

        def mesh_like(mesh: Mesh) -> Mesh:
            return Mesh(np.array(devices), mesh.axis_names, axis_types=mesh.axis_types)

        def moved(node: Any) -> Any:
            if isinstance(node, SplitIndex):
                return dataclasses.replace(jax.tree.map(moved, node), mesh=mesh_like(node.mesh))
            if not isinstance(node, jax.Array):
                return node
            sharding = node.sharding
            is_placed = isinstance(sharding, NamedSharding)
            sharding = NamedSharding(mesh_like(sharding.mesh), sharding.spec) if is_placed else None
            return jax.ShapeDtypeStruct(node.shape, node.dtype, sharding=sharding)

        # The first two arguments of each program are static.
        arrays = jax.tree.map(moved, self.given[2:], is_leaf=lambda n: isinstance(n, SplitIndex))
        return self._replace(given=(*self.given[:2], *arrays))


class _CaughtError(Exception):
    pass


def caught(call: Callable[[], object]) -> Program:
    """The first large program that `call` would run."""

    def catch(what: str, jitted: Any, *given: Any, **named: Any) -> None:
        raise _CaughtError(Program(jitted, given, named))

    first, second, third = (mock.patch(name, catch) for name in _GUARDS)
    try:
        with first, second, third:
            call()
    except _CaughtError as error:
        return error.args[0]
    raise ValueError("The call ran no large program.")


def bytes_on_a_device(compiled: jax.stages.Compiled) -> int:
    """Arguments, results and scratch."""
    return compiled.memory_analysis().argument_size_in_bytes + compiled_bytes(compiled)


def axes(compiled: str) -> set[int]:
    """The lengths of all axes of all arrays in one device's program."""
    shapes = re.findall(r"\b(?:pred|[a-z]+\d+)\[([\d,]+)\]", compiled)
    return {int(size) for shape in set(shapes) for size in shape.split(",")}


def all_gathers(compiled: str) -> int:
    """XLA adds them as it compiles, so a lowered program tells nothing of them."""
    return len(re.findall(r" all-gather(?:-start)?\(", compiled))
