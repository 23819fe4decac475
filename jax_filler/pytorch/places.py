"""Where a tensor lies among a call's arguments or in its result, as plain lists that JSON keeps."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch_geometric.data import Data, HeteroData

from jax_filler.pyg_modules import parameters_of

Path = list[Any]  # keys and positions. A key that is a tuple is kept as a list
# An argument's position and name, since callers may use either, and the path inside it.
Place = tuple[int | None, str | None, Path]


def leaves(value: Any) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, Data | HeteroData):
        value = value.to_dict()
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from (([key, *path], leaf) for path, leaf in leaves(item))
    else:
        yield [], value


def find(
    module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], wanted: Callable[[Any], bool]
) -> Place | None:
    """Of the first leaf that is wanted."""
    names = [own.name for own in parameters_of(module)]
    for (key, *path), leaf in leaves({**dict(enumerate(args)), **kwargs}):
        if not wanted(leaf):
            continue
        if isinstance(key, int):
            return key, names[key] if key < len(names) else None, path
        return names.index(key) if key in names else None, key, path
    return None


def argument(place: Place, args: Sequence[Any], kwargs: Mapping[Any, Any]) -> Any:
    position, name, path = place
    is_positional = position is not None and position < len(args)
    return fetch(args[position] if is_positional else kwargs[name], path)  # type: ignore[index]


def fetch(value: Any, path: Path) -> Any:
    for key in path:
        value = value[tuple(key) if isinstance(key, list) else key]
    return value


def replaced(value: Any, path: Path, new: Any) -> Any:
    """A copy of `value` with `new` at the path."""
    if not path:
        return new
    items = list(value) if isinstance(value, tuple) else copy.copy(value)
    items[path[0]] = replaced(value[path[0]], path[1:], new)
    return getattr(value, "_make", tuple)(items) if isinstance(value, tuple) else items
