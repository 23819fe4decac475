"""Finds and replaces a tensor among a call's nested arguments, or in its result.

A repair must read the features and the edges from whatever signature the caller's module has. A
`Place` records where they were when the repair was fitted, so that later calls can be read alike.
"""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

Key = int | str | tuple[str, ...]  # a position, a name, or the edge type of a HeteroData
Path = tuple[Key, ...]
# A call's positional arguments and its keyword arguments.
Arguments = tuple[Sequence[object], Mapping[str, object]]


class Place(NamedTuple):
    """Where a value lies among the arguments of a call.

    Attributes:
        position: the argument's position, or None if it can only be passed by name.
        name: the argument's name, or None if it can only be passed by position.
        path: the keys that lead from that argument to the value, such as `("x",)` in a `Data`.
    """

    position: int | None
    name: str | None
    path: Path


def leaves(value: object) -> Iterator[tuple[Path, object]]:
    """Yields each value in nested containers, with its path.

    The containers are tuples, lists, mappings and PyG's data objects. A loader counts as its data.
    """
    value = _data_of(value)
    if hasattr(value, "edge_stores") and hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from (((key, *path), leaf) for path, leaf in leaves(item))
    else:
        yield (), value


def arguments(
    names: Sequence[str], args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[tuple[Place, object]]:
    """Yields each value nested in a call's arguments, with its `Place`.

    `names` are the names of the called function's parameters, in order.
    """
    for position, value in enumerate(args):
        name = names[position] if position < len(names) else None
        yield from ((Place(position, name, path), leaf) for path, leaf in leaves(value))
    for name, value in kwargs.items():
        index = names.index(name) if name in names else None
        yield from ((Place(index, name, path), leaf) for path, leaf in leaves(value))


def argument(place: Place, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
    """Returns the value at `place` in a call, or None if the call does not have it."""
    if place.position is not None and place.position < len(args):
        return fetch(args[place.position], place.path)
    return fetch(kwargs.get(place.name or ""), place.path)


def with_argument(
    place: Place, args: Sequence[object], kwargs: Mapping[str, object], new: object
) -> Arguments:
    """Returns copies of `args` and `kwargs` that have `new` at `place`."""
    if place.position is not None and place.position < len(args):
        return replaced(args, (place.position, *place.path), new), kwargs
    return args, replaced(kwargs, (place.name or "", *place.path), new)


def fetch(value: Any, path: Path) -> Any:
    """Returns what lies at `path` in `value`, or None if a key on the way is missing."""
    for key in path:
        value = _data_of(value)
        if hasattr(value, "edge_types"):  # Looking up a missing key would add it to a HeteroData.
            value = value.to_dict()
        if value is None or (isinstance(value, Mapping) and key not in value):
            return None
        value = value[key]
    return value


def replaced(value: Any, path: Path, new: object) -> Any:
    """Returns a copy of `value` with `new` at `path`. All else in it is shared."""
    if not path:
        return new
    if isinstance(value, (dict, list)):
        # `torch.compile` can follow neither `copy.copy` nor a union in `isinstance`.
        items: Any = value.copy()
    else:
        items = list(value) if isinstance(value, tuple) else copy.copy(value)
    items[path[0]] = replaced(value[path[0]], path[1:], new)
    return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items


def _data_of(value: object) -> object:
    """Returns the data from which a PyG loader samples, and any other value as it is."""
    return getattr(value, "data", None) if isinstance(value, DataLoader) else value
