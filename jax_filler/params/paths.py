"""Names for the leaves of a pytree, such as `params/layer_0/kernel`."""

from typing import Any

import jax

from jax_filler.errors import InputError


def escaped(part: object) -> str:
    """One part of a name. Haiku's module names have slashes of their own."""
    return str(part).replace("%", "%25").replace("/", "%2F")


def named_leaves(tree: Any, *root: str) -> dict[str, Any]:
    """The leaves in JAX's order. A name joins `root` and the keys, indices and attributes."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = (escaped(jax.tree_util.keystr((entry,), simple=True)) for entry in path)
        name = "/".join((*root, *parts))
        if name in leaves:
            raise InputError(f"Two leaves of the params have the same path, {name}.")
        leaves[name] = leaf
    return leaves
