"""Where a tensor lies among a call's arguments, or in its result."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

Key = int | str | tuple[str, ...]  # a position, a name, or a relation of a HeteroData
Path = tuple[Key, ...]


class Place(NamedTuple):
    """An argument's position and name, since callers may use either, and the path inside it."""

    position: int | None
    name: str | None
    path: Path


def leaves(value: Any) -> Iterator[tuple[Path, Any]]:
    """All that lies in nested containers, PyG data and the data of PyG's loaders."""
    value = _data_of(value)
    if hasattr(value, "edge_stores"):
        value = value.to_dict()
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from (((key, *path), leaf) for path, leaf in leaves(item))
    else:
        yield (), value


def arguments(
    names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Iterator[tuple[Place, Any]]:
    """The leaves of a call to a function whose parameters have these names."""
    for position, value in enumerate(args):
        name = names[position] if position < len(names) else None
        yield from ((Place(position, name, path), leaf) for path, leaf in leaves(value))
    for name, value in kwargs.items():
        index = names.index(name) if name in names else None
        yield from ((Place(index, name, path), leaf) for path, leaf in leaves(value))


def argument(place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if place.position is not None and place.position < len(args):
        return fetch(args[place.position], place.path)
    return fetch(kwargs.get(place.name or ""), place.path)


def with_argument(place: Place, args: Sequence[Any], kwargs: Mapping[str, Any], new: Any) -> Any:
    """Copies of `args` and `kwargs`, with `new` at the place."""
    if place.position is not None and place.position < len(args):
        return replaced(args, (place.position, *place.path), new), kwargs
    return args, replaced(kwargs, (place.name or "", *place.path), new)


def fetch(value: Any, path: Path) -> Any:
    """None for a relation or a type of nodes that is left out."""
    for key in path:
        value = _data_of(value)
        if hasattr(value, "edge_types"):  # a HeteroData, to which a look-up would add the key
            value = value.to_dict()
        if value is None or (isinstance(value, Mapping) and key not in value):
            return None
        value = value[key]
    return value


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy of `value` with `new` at the path."""
    if not path:
        return new
    if isinstance(value, (dict, list)):
        items: Any = value.copy()  # `torch.compile` follows neither `copy.copy` nor `dict | list`
    else:
        items = list(value) if isinstance(value, tuple) else copy.copy(value)
    items[path[0]] = replaced(value[path[0]], path[1:], new)
    return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items


def _data_of(value: Any) -> Any:
    return getattr(value, "data", None) if isinstance(value, DataLoader) else value
