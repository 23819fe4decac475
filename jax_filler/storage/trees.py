"""Converts a pytree to named arrays and a JSON description, and back, without pickling.

A leaf's name is its path in the tree, joined by `/`. Dicts, lists, tuples and None can be described
in JSON. A tree with other containers can only be rebuilt from a *template*, which is a tree of the
same structure that the caller supplies.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import unstable
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.params.paths import escaped, named_leaves

_ARRAYS = (jax.Array, np.ndarray, np.generic)
_CONSTANTS = (bool, int, float, str)

Constant = bool | int | float | str


class StoredTree(NamedTuple):
    """Everything about a pytree but its arrays, in a form that JSON can hold.

    Attributes:
        structure: the nesting of its containers, or None if one of them is of a class that only a
            template can rebuild.
        constants: the leaves that are Python numbers or strings, by name.
        keys: the name of the PRNG implementation of each leaf that is a random key, by leaf name.
    """

    structure: object
    constants: dict[str, Constant]
    keys: dict[str, str]


class _NeedsTemplateError(Exception):
    """Raised for a container that the JSON description cannot express."""

    pass


def flatten(tree: object, root: str) -> tuple[StoredTree, dict[str, np.ndarray]]:
    """Returns the tree's description and its arrays, whose names start with `root`."""
    arrays, constants, keys = {}, {}, {}
    for name, leaf in named_leaves(tree, root).items():
        if unstable.is_traced(leaf):
            raise InputError("Params cannot be saved under `jit`, `grad` or `vmap`.")
        if _is_key(leaf):
            keys[name], leaf = str(jax.random.key_impl(leaf)), jax.random.key_data(leaf)
        if isinstance(leaf, _ARRAYS) and np.asarray(leaf).dtype.kind not in "OSUMm":
            arrays[name] = np.asarray(leaf, order="C")
        elif isinstance(leaf, _CONSTANTS):
            constants[name] = leaf
        elif not callable(leaf):  # Equinox keeps activations as leaves. A template has them too.
            raise InputError(f"Cannot save {name}: it is a {type(leaf).__name__}, not numbers.")
    try:
        structure = _describe(tree, root)
    except _NeedsTemplateError:
        structure = None
    return StoredTree(structure, constants, keys), arrays


def unflatten(
    stored: StoredTree, arrays: Mapping[str, np.ndarray], root: str, path: Path, like: object = None
) -> Any:
    """Rebuilds the tree that `flatten` took apart, in the containers of `like` if that is given.

    Only the arrays whose names start with `root` are used. `path` names the file in error messages.
    """
    leaves = {
        name: _on_device(array, stored.keys.get(name))
        for name, array in arrays.items()
        if name.partition("/")[0] == root
    } | stored.constants
    if like is not None:
        return _fill(like, leaves, root, path)
    if stored.structure is None:
        raise InputError(
            f"{path} holds params in classes of your framework, which a file cannot describe. "
            "Pass params of the same structure as `like`; fresh ones will do."
        )
    return _build(stored.structure, leaves)


def _describe(node: Any, name: str) -> object:
    """Returns the JSON form of a subtree: a leaf's name, or `{container type: children}`."""
    if node is None:
        return {"none": None}
    if isinstance(node, _ARRAYS + _CONSTANTS):
        return name
    if type(node) is dict and all(type(key) in (str, int) for key in node):
        return {"dict": [[k, _describe(v, f"{name}/{escaped(k)}")] for k, v in node.items()]}
    if type(node) in (list, tuple):
        return {type(node).__name__: [_describe(v, f"{name}/{i}") for i, v in enumerate(node)]}
    raise _NeedsTemplateError


def _build(structure: object, leaves: Mapping[str, object]) -> object:
    """Rebuilds the subtree that `_describe` described, taking its leaves by name."""
    match structure:
        case str(name):
            return leaves[name]
        case {"dict": items}:
            return {key: _build(child, leaves) for key, child in items}
        case {"list": children}:
            return [_build(child, leaves) for child in children]
        case {"tuple": children}:
            return tuple(_build(child, leaves) for child in children)
        case {"none": None}:
            return None
    raise ValueError(f"unknown container {structure!r:.40}")


def _fill(like: object, leaves: Mapping[str, object], root: str, path: Path) -> object:
    """Puts the stored leaves into the template `like`, whose names and shapes must match theirs."""
    template = named_leaves(like, root)
    wanted = {name for name, leaf in template.items() if not callable(leaf)}
    for names, has, lacks in (
        (wanted - leaves.keys(), "`like`", path),
        (leaves.keys() - wanted, path, "`like`"),
    ):
        if names:
            raise InputError(f"{has} has {listed(sorted(names))}, but {lacks} does not.")
    for name in sorted(wanted):
        found, expected = (getattr(side[name], "shape", ()) for side in (leaves, template))
        if found != expected:
            raise InputError(f"{name} has the shape {found} in {path}, but {expected} in `like`.")
    return jax.tree.unflatten(jax.tree.structure(like), (template | dict(leaves)).values())


def _is_key(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _on_device(array: np.ndarray, generator: str | None) -> jax.Array | np.ndarray:
    """Restores a stored array as a JAX array or random key, unless JAX would narrow its dtype."""
    if generator is not None:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=generator)
    # Unless it is told otherwise, JAX would round 64 bits to 32.
    fits = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
    return jax.device_put(array) if fits else array
