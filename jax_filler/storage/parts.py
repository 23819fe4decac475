"""Saves a partitioned graph as one file for each device, and loads it onto the devices.

A *part* is one device's share of the nodes, with their features and incoming edges. The graph is
cut once, on one machine. After that, no host has to hold all of it. The format is described in
docs/reference/file-formats.md.
"""

import os
from pathlib import Path
from typing import Unpack

import jax
import numpy as np

from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike
from jax_filler.graph.partitioning import CutOptions, Description, Partitioned, cut
from jax_filler.graph.partitioning.parts import assemble
from jax_filler.graph.sharding import Devices, mesh_of
from jax_filler.ops.rows import PARTS
from jax_filler.storage import container


def save_parts(
    folder: str | os.PathLike[str], graph: GraphLike, count: int, **options: Unpack[CutOptions]
) -> list[Path]:
    """Cuts a graph as `partition` does, for `count` devices, and writes a file for each.

    The graph must fit in this host's memory, but the devices need not be present. Each host of a
    later run then needs only the files of its own devices.

    Args:
        folder: where to write. It is created if need be, and must not hold `count` parts already.
        graph: the graph to cut, in any form that `partition` takes.
        count: the number of devices on all hosts together, which must be 2 or more.
        **options: the options of `partition`.

    Returns:
        The paths of the files, in the order of the devices.

    Example:
        >>> [path.name for path in jf.save_parts("halves", data.graph, 2)]
        ['part-0-of-2.safetensors', 'part-1-of-2.safetensors']
    """
    if isinstance(count, bool) or not hasattr(count, "__index__") or count < 2:
        raise InputError(f"count must be a whole number of 2 or more, but is {count!r}.")
    paths = [_path(folder, part, count) for part in range(count)]
    # A run that was cut off lacks the last file, and may be repeated.
    if paths[-1].exists():
        raise InputError(f"{folder} has {count} parts already. Use another folder, or delete it.")
    layout = cut(graph, int(count), **options)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    for part, path in enumerate(paths):
        container.write(path, {"part": part, "graph": layout.description}, layout.arrays(part))
    return paths


def load_parts(folder: str | os.PathLike[str], devices: Devices, *, backend: str = "auto") -> Graph:
    """Loads the graph that `save_parts` wrote. Each host reads only the files of its own devices.

    Args:
        folder: the folder on this host that holds the files.
        devices: the devices of all hosts, as many as there are parts.
        backend: the implementation of the sparse product, as in `prepare`.

    Raises:
        InputError: if a file is missing, is damaged, or belongs to another graph.

    Example:
        >>> parts = jf.load_parts("parts", jax.devices())  # doctest: +SKIP
    """
    if (mesh := mesh_of(devices, PARTS)) is None:
        raise InputError("devices must be a list such as jax.devices(), but is None.")
    own = [p for p, d in enumerate(mesh.devices) if d.process_index == jax.process_index()]
    for path in (_path(folder, part, mesh.size) for part in own):
        if not path.exists():
            others = sorted(other.name for other in path.parent.glob("part-*-of-*.safetensors"))
            found = f"It has {others[0]}" if others else "It has no parts"
            raise InputError(
                f"{folder} lacks {path.name}, which these {mesh.size} devices need. {found}. "
                "`save_parts` writes them, for one number of devices."
            )
    description, first = _read(_path(folder, own[0], mesh.size), own[0])
    # The first file was read for its description. Its arrays are handed on once and then freed.
    unread = {own[0]: first}
    del first

    def arrays_of(part: int) -> dict[str, np.ndarray]:
        if part in unread:
            return unread.pop(part)
        other, arrays = _read(path := _path(folder, part, mesh.size), part)
        if other != description:
            raise InputError(f"{path} is a part of another graph than the files before it.")
        return arrays

    return Partitioned(assemble(description, arrays_of, mesh, backend))


def _path(folder: str | os.PathLike[str], part: int, count: int) -> Path:
    return Path(folder).expanduser() / f"part-{part}-of-{count}.safetensors"


def _read(path: Path, part: int) -> tuple[Description, dict[str, np.ndarray]]:
    """Returns the whole graph's description and this part's arrays, from the part's file."""
    contents, arrays = container.read(path)
    if contents.get("part") != part:
        raise InputError(f"{path} does not hold part {part} of a graph. Was it renamed?")
    return contents["graph"], arrays
