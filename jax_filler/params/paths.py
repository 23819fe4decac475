"""Names each leaf of a pytree by its path, such as `params/layer_0/kernel`, as files store it."""

from typing import Any

import jax

from jax_filler.errors import InputError


def escaped(part: object) -> str:
    """Escapes one part of a path, since Haiku's module names have slashes of their own."""
    return str(part).replace("%", "%25").replace("/", "%2F")


def named_leaves(tree: object, *root: str) -> dict[str, Any]:
    """Returns the leaves by name, in JAX's order.

    A name joins the parts of `root` with the keys, indices and attributes that lead to the leaf.
    """
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        parts = (escaped(jax.tree_util.keystr((entry,), simple=True)) for entry in path)
        name = "/".join((*root, *parts))
        if name in leaves:
            raise InputError(f"Two leaves of the params have the same path, {name}.")
        leaves[name] = leaf
    return leaves
