"""What the sparse primitives share: an index as an operand, lowering, and `vmap`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_filler.ops.backends import PLATFORMS, runnable_backend
from jax_filler.ops.pattern import Pattern
from jax_filler.unstable import Operation, is_zero

Rule = Callable[..., Sequence[Any]]


class SparsePrimitive:
    """A JAX primitive over an index and some arrays, lowered by the back end's method `name`.

    Every rule takes the index first, and returns a sequence.

    Args:
      name: The method of the back ends that computes it.
      results: Gives the `(shape, dtype)` of each result from the index and the operands' types.
    """

    def __init__(self, name: str, results: Rule) -> None:
        def shapes(args: Sequence[Any], *, tree: Any, **params: Any) -> Sequence[Any]:
            index, operands = _split(tree, args)
            return results(index, *operands, **params)

        def lower(
            args: Any, platform: str | None, export: bool, *, tree: Any, **params: Any
        ) -> Any:
            index, operands = _split(tree, args)
            if 0 in (index.nnz, *index.shape, *(operand.size for operand in operands)):
                return [jnp.zeros(*result) for result in results(index, *operands, **params)]
            backend = runnable_backend(platform, index, operands[-1].shape[1], portable=export)
            return jax.tree.leaves(getattr(backend, name)(index, *operands, **params))

        self._operation = Operation(f"sparse_{name}", shapes)
        self._operation.def_lowering(PLATFORMS, lower)

    def __call__(self, index: Pattern, *operands: Any, **params: Any) -> Sequence[jax.Array]:
        leaves, tree = jax.tree.flatten(index)
        return self._operation(*leaves, *operands, tree=tree, **params)

    def def_jvp(self, rule: Rule) -> Rule:
        """Registers `rule(index, primals, tangents) -> (results, their tangents)`."""

        def jvp(args: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **params: Any) -> Any:
            return rule(*_split(tree, args), tangents[tree.num_leaves :], **params)

        self._operation.def_jvp(jvp)
        return rule

    def def_transpose(self, rule: Rule) -> Rule:
        """Registers `rule(index, cotangents, *operands) -> each operand's cotangent or None`."""

        def transpose(args: Sequence[Any], cotangents: Any, *, tree: Any, **params: Any) -> Any:
            index, operands = _split(tree, args)
            return [*[None] * tree.num_leaves, *rule(index, cotangents, *operands, **params)]

        self._operation.def_transpose(transpose)
        return rule

    def def_batching(self, rule: Rule) -> Rule:
        """Registers `rule(index, size, operands, axes) -> (results, their axes)` for one index.

        A batch of indices shares no work, so it is mapped.
        """

        def batch(args: Sequence[Any], axes: Sequence[Any], *, tree: Any, **params: Any) -> Any:
            batched = {k: jnp.moveaxis(args[k], a, 0) for k, a in enumerate(axes) if a is not None}
            if min(batched) >= tree.num_leaves:
                index, operands = _split(tree, args)
                size = len(next(iter(batched.values())))
                return rule(index, size, operands, axes[tree.num_leaves :], **params)

            def one(members: dict[int, jax.Array]) -> Sequence[jax.Array]:
                index, operands = _split(tree, [members.get(k, arg) for k, arg in enumerate(args)])
                return self(index, *operands, **params)

            results = jax.lax.map(one, batched)
            return results, [0] * len(results)

        self._operation.def_batching(batch)
        return rule


def dense_primitive(name: str, results: Rule) -> Operation:
    """One without an index, lowered by the method `name` of each platform's first back end."""

    def lower(operands: Any, platform: str | None, export: bool, **params: Any) -> Any:
        return [getattr(runnable_backend(platform, portable=export), name)(*operands, **params)]

    operation = Operation(name, results)
    operation.def_lowering(PLATFORMS, lower)
    return operation


def fold_into_heads(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    """Turns a batch of `[n, H, ...]` into `[n, size * H, ...]`."""
    if axis is None:
        array = jnp.broadcast_to(array[:, None], (len(array), size, *array.shape[1:]))
    else:
        array = jnp.moveaxis(array, axis, 1)
    return jax.lax.collapse(array, 1, 3)


def unfold_heads(array: jax.Array, size: int) -> jax.Array:
    """Turns `[n, size * H, ...]` into `[n, size, H, ...]`."""
    return array.reshape(len(array), size, array.shape[1] // max(size, 1), *array.shape[2:])


def bilinear_jvp(multiply: Rule, primals: Any, tangents: Any) -> Sequence[Any]:
    (left, right), (d_left, d_right) = primals, tangents
    pairs = (d_left, right), (left, d_right)
    terms = [multiply(*pair)[0] for pair in pairs if not any(map(is_zero, pair))]
    return multiply(left, right), [sum(terms[1:], terms[0])]


def _split(tree: Any, args: Sequence[Any]) -> tuple[Pattern, Sequence[Any]]:
    return jax.tree.unflatten(tree, args[: tree.num_leaves]), args[tree.num_leaves :]
