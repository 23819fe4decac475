"""What the package's primitives share: an index as an operand, lowering, and rules for `vmap`.

A JAX primitive takes arrays alone, so `SparsePrimitive` flattens the index into its leaves and
rebuilds it for each rule. The back end that computes a primitive is picked when the program is
lowered, since only then is the platform known.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.tree_util import PyTreeDef

from jax_filler.ops.backends import PLATFORMS, runnable_backend
from jax_filler.ops.pattern import Pattern
from jax_filler.unstable import (
    ArrayType,
    BatchAxes,
    Cotangents,
    JvpResults,
    Operation,
    ResultTypes,
    Tangent,
    is_zero,
)

Rule = Callable[..., Sequence[Any]]
Leaf = TypeVar("Leaf")


class SparsePrimitive:
    """A JAX primitive whose operands are a sparse index and some arrays.

    Every rule takes the index first, and returns a sequence. If the index or an operand is empty,
    the results are zeros and no back end is called.

    Args:
      name: The name of the back ends' method that computes the primitive.
      results: A function of the index and the operands' types that returns the `(shape, dtype)` of
        each result.
    """

    def __init__(self, name: str, results: Callable[..., ResultTypes]) -> None:
        def shapes(args: Sequence[ArrayType], *, tree: PyTreeDef, **params: object) -> ResultTypes:
            index, operands = _split(tree, args)
            return results(index, *operands, **params)

        def lower(
            args: Sequence[jax.Array],
            platform: str | None,
            export: bool,
            *,
            tree: PyTreeDef,
            **params: object,
        ) -> list[jax.Array]:
            index, operands = _split(tree, args)
            if 0 in (index.nnz, *index.shape, *(operand.size for operand in operands)):
                return [jnp.zeros(*result) for result in results(index, *operands, **params)]
            backend = runnable_backend(platform, index, operands[-1].shape[1], portable=export)
            return jax.tree.leaves(getattr(backend, name)(index, *operands, **params))

        self._operation = Operation(f"sparse_{name}", shapes)
        self._operation.def_lowering(PLATFORMS, lower)

    def __call__(
        self, index: Pattern, *operands: jax.Array, **params: object
    ) -> Sequence[jax.Array]:
        leaves, tree = jax.tree.flatten(index)
        return self._operation(*leaves, *operands, tree=tree, **params)

    def def_jvp(self, rule: Rule) -> Rule:
        """Registers `rule(index, primals, tangents) -> (results, their tangents)` as the JVP."""

        def jvp(
            args: Sequence[jax.Array],
            tangents: Sequence[Tangent],
            *,
            tree: PyTreeDef,
            **params: object,
        ) -> Sequence[object]:
            return rule(*_split(tree, args), tangents[tree.num_leaves :], **params)

        self._operation.def_jvp(jvp)
        return rule

    def def_transpose(self, rule: Rule) -> Rule:
        """Registers `rule(index, cotangents, *operands)` as the transpose.

        The rule returns a cotangent for each linear operand, and None for the others.
        """

        def transpose(
            args: Sequence[object],
            cotangents: Sequence[jax.Array],
            *,
            tree: PyTreeDef,
            **params: object,
        ) -> Cotangents:
            index, operands = _split(tree, args)
            return [*[None] * tree.num_leaves, *rule(index, cotangents, *operands, **params)]

        self._operation.def_transpose(transpose)
        return rule

    def def_batching(self, rule: Rule) -> Rule:
        """Registers `rule(index, size, operands, axes) -> (results, their axes)` for `vmap`.

        The rule handles a batch of `size` members that share one index. If the index is batched
        too, the members share no work, so they run one after another in `lax.map`.
        """

        def batch(
            args: Sequence[jax.Array], axes: BatchAxes, *, tree: PyTreeDef, **params: object
        ) -> Sequence[object]:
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


def dense_primitive(name: str, results: Callable[..., ResultTypes]) -> Operation:
    """Returns a primitive that takes no index and has one result.

    It is computed by the method `name` of the platform's first back end that can run.
    """

    def lower(
        operands: Sequence[jax.Array], platform: str | None, export: bool, **params: object
    ) -> list[jax.Array]:
        return [getattr(runnable_backend(platform, portable=export), name)(*operands, **params)]

    operation = Operation(name, results)
    operation.def_lowering(PLATFORMS, lower)
    return operation


def fold_into_heads(array: jax.Array, axis: int | None, size: int) -> jax.Array:
    """Turns a batch of `size` arrays `[n, H, ...]` into one array `[n, size * H, ...]`.

    The kernels treat heads independently, so one call then serves the whole batch. `axis` is the
    batch axis, or None for an array that all members share, which is repeated.
    """
    if axis is None:
        array = jnp.broadcast_to(array[:, None], (len(array), size, *array.shape[1:]))
    else:
        array = jnp.moveaxis(array, axis, 1)
    return jax.lax.collapse(array, 1, 3)


def unfold_heads(array: jax.Array, size: int) -> jax.Array:
    """Turns `[n, size * H, ...]` into `[n, size, H, ...]`, which undoes `fold_into_heads`."""
    return array.reshape(len(array), size, array.shape[1] // max(size, 1), *array.shape[2:])


def bilinear_jvp(
    multiply: Rule, primals: Sequence[jax.Array], tangents: Sequence[Tangent]
) -> JvpResults:
    """Applies the product rule to `multiply`, a primitive that is linear in each of two operands.

    A term whose tangent is a symbolic zero is left out.
    """
    (left, right), (d_left, d_right) = primals, tangents
    pairs = (d_left, right), (left, d_right)
    terms = [multiply(*pair)[0] for pair in pairs if not any(map(is_zero, pair))]
    return multiply(left, right), [sum(terms[1:], terms[0])]


def _split(tree: PyTreeDef, args: Sequence[Leaf]) -> tuple[Pattern, Sequence[Leaf]]:
    """Separates a primitive's flat arguments into the rebuilt index and the other operands."""
    return jax.tree.unflatten(tree, args[: tree.num_leaves]), args[tree.num_leaves :]
