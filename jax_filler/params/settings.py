"""Settings: numbers that travel in the params as ordinary leaves, but that no optimizer may change.

A leaf without a gradient still meets weight decay. So a setting is stored as a pair along a last
axis of 2, and read as the pair's ratio:

    pair = (value * one, one)

`one` is a power of two from 2^20 to 2^50, which is chosen so that both entries are above 500,000 in
size unless the value is zero or tiny.

Decay as in AdamW or SGD multiplies both entries alike, and so does a running average of the params.
An L2 term inside Adam moves each entry by about the learning rate, which float32 rounds away at
that size. Until it has decayed, the ratio is the value bit for bit.
"""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler import unstable

Tree = TypeVar("Tree")

# The key under which a dict of arrays holds its pairs.
PAIRS = "settings_as_ratios"
_SMALLEST_ONE = np.float32(2**20)


def with_settings(
    arrays: Mapping[str, Any], names: Collection[str] | None = None
) -> dict[str, Any]:
    """Returns a dict of arrays with those in `names`, by default all, stored as settings."""
    plain = as_arrays(dict(arrays))
    pairs = {name: _pair(plain.pop(name)) for name in list(plain) if names is None or name in names}
    return {**plain, PAIRS: pairs} if pairs else plain


def as_arrays(tree: Tree) -> Tree:
    """Returns the pytree with each setting as its plain value, beside the arrays that it goes with.

    This is the form in which files hold params, and in which a correction reads its arrays.
    """

    def has_pairs(node: object) -> bool:
        return isinstance(node, Mapping) and PAIRS in node

    def plain(node: Any) -> Any:
        if not has_pairs(node):
            return node
        others = {name: array for name, array in node.items() if name != PAIRS}
        return others | {name: _ratio(pair) for name, pair in node[PAIRS].items()}

    return jax.tree.map(plain, tree, is_leaf=has_pairs)


def _pair(value: ArrayLike) -> jax.Array | np.ndarray:
    """Returns the pair `[..., 2]` that stores a setting. A smaller value gets a larger `one`."""
    # Outside a trace this runs in NumPy, since each JAX operation there would compile a program.
    xp = jnp if unstable.is_traced(value) else np
    value = xp.asarray(value, np.float32)
    halvings = xp.clip(-xp.frexp(value)[1], 0, 30)
    one = _SMALLEST_ONE * (1 << halvings).astype(np.float32)
    return xp.stack([value * one, one], axis=-1)


def _ratio(pair: jax.Array | np.ndarray) -> jax.Array | np.ndarray | jax.ShapeDtypeStruct:
    """Returns the value that a pair stores, with no gradient. A mere shape gives a shape."""
    if isinstance(pair, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(pair.shape[:-1], np.float32)
    pair = jax.lax.stop_gradient(pair) if unstable.is_traced(pair) else np.asarray(pair)
    scaled, one = (pair[..., column].astype(np.float32) for column in (0, 1))
    ratio = scaled / (one + (one == 0))  # in a pytree of gradients, both entries are zero
    return ratio if unstable.is_traced(ratio) else np.asarray(ratio)
