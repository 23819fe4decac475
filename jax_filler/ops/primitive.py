"""What the sparse primitives share: an index as an operand, lowering, `vmap` and `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_filler.ops.backends import PLATFORMS, Segment, choose_backend
from jax_filler.ops.index import SparseIndex

Rule = Callable[..., Sequence[Any]]
Chooser = Callable[..., Segment]


class SparsePrimitive:
    """A JAX primitive over an index and some arrays, lowered by the back end's method `name`.

    Every rule takes the index first, and returns a sequence.

    Args:
      name: The method of the back ends that computes it.
      results: Gives the `(shape, dtype)` of each result from the index and the operands' types.
    """

    def __init__(self, name: str, results: Rule) -> None:
        self._name = name
        self._results = results
        self._primitive = Primitive(f"sparse_{name}")
        self._primitive.multiple_results = True
        self._primitive.def_abstract_eval(self._abstract_eval)
        self._primitive.def_impl(self._run_eagerly)
        self._compiled = functools.lru_cache(maxsize=256)(self._compile)
        lower_by_platform(self._primitive, self._compute)

    def __call__(self, index: SparseIndex, *operands: Any, **params: Any) -> Sequence[jax.Array]:
        leaves, tree = jax.tree.flatten(index)
        return self._primitive.bind(*vary_together([*leaves, *operands]), tree=tree, **params)

    def def_jvp(self, rule: Rule) -> Rule:
        """Registers `rule(index, primals, tangents) -> (results, their tangents)`."""

        def jvp(args: Sequence[Any], tangents: Sequence[Any], *, tree: Any, **params: Any) -> Any:
            index, primals = _split(tree, args)
            return rule(index, primals, tangents[tree.num_leaves :], **params)

        ad.primitive_jvps[self._primitive] = jvp
        return rule

    def def_transpose(self, rule: Rule) -> Rule:
        """Registers `rule(index, cotangents, *operands) -> each operand's cotangent or None`."""

        def transpose(cotangents: Sequence[Any], *args: Any, tree: Any, **params: Any) -> Any:
            if all(isinstance(cotangent, ad.Zero) for cotangent in cotangents):
                return [None] * len(args)
            index, operands = _split(tree, args)
            cotangents = [ad.instantiate_zeros(cotangent) for cotangent in cotangents]
            return [*[None] * tree.num_leaves, *rule(index, cotangents, *operands, **params)]

        ad.primitive_transposes[self._primitive] = transpose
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

        batching.primitive_batchers[self._primitive] = batch
        return rule

    def _abstract_eval(self, *avals: Any, tree: Any, **params: Any) -> list[Any]:
        index, operands = _split(tree, avals)
        # Updating an operand's type keeps its mesh, and the axes over which it varies.
        like = operands[-1]
        whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
        return [
            like.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=whole)
            for shape, dtype in self._results(index, *operands, **params)
        ]

    def _compile(self, **params: Any) -> Callable[..., Sequence[jax.Array]]:
        return jax.jit(functools.partial(self._primitive.bind, **params))

    def _run_eagerly(self, *args: Any, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return self._compiled(**params)(*args)

    def _compute(self, choose: Chooser, *args: jax.Array, tree: Any, **params: Any) -> Any:
        index, operands = _split(tree, args)
        if 0 in (index.nnz, *index.shape, *(operand.size for operand in operands)):
            return [jnp.zeros(*result) for result in self._results(index, *operands, **params)]
        backend = choose(index, operands[-1].shape[1])
        return jax.tree.leaves(getattr(backend, self._name)(index, *operands, **params))


def lower_by_platform(primitive: Primitive, compute: Rule) -> None:
    """Lowers it as `compute(choose, *operands, **params)`; `choose` gives a platform's back end."""

    # Derivatives are settled by now, so the back ends need not know of `shard_map`.
    def plain(avals: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

    def lower(platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        # An exported program may be loaded where the kernels are not.
        portable = ctx.module_context.lowering_parameters.for_export
        choose = functools.partial(choose_backend, platform, portable=portable)
        ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
        return mlir.lower_fun(lambda *args: compute(choose, *args, **params))(ctx, *values)

    for platform in PLATFORMS:
        mlir.register_lowering(primitive, functools.partial(lower, platform), platform)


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


def _split(tree: Any, args: Sequence[Any]) -> tuple[SparseIndex, Sequence[Any]]:
    return jax.tree.unflatten(tree, args[: tree.num_leaves]), args[tree.num_leaves :]


def vary_together(args: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, marks every operand as varying over the axes that any one does.

    The cast's transpose is the sum over devices that the gradient of a replicated operand needs.
    """
    varying = [jax.typeof(arg).manual_axis_type.varying for arg in args]
    union = frozenset().union(*varying)
    return [
        arg if own == union else jax.lax.pcast(arg, tuple(sorted(union - own)), to="varying")
        for arg, own in zip(args, varying, strict=True)
    ]
