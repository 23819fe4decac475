"""The dense product of a tall matrix and a small one: node features times a layer's weights.

XLA's CPU products are tuned for squarer shapes, and the one that gives the weights' gradient is
several times slower than it need be. The primitive in this module runs both products on the native
kernels, and is an ordinary `dot_general` wherever those do not apply.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_filler import unstable
from jax_filler.ops.backends import Segment
from jax_filler.ops.primitive import bilinear_jvp, dense_primitive
from jax_filler.ops.rows import map_rows, mesh_of_rows, sum_rows
from jax_filler.unstable import (
    ArrayType,
    BatchAxes,
    BatchedResults,
    Cotangents,
    JvpResults,
    ResultTypes,
    Tangent,
)

_MIN_ROWS = 512
# A larger weight matrix does not fit in the nearest caches, and XLA's blocked product is faster.
_MAX_KERNEL_SIZE = 1 << 19
_STRIP, _MOST_STRIPS = 384, 4

_by_xla = Segment().tall_product


def matmul(x: jax.Array, y: jax.Array, *, transpose: bool = False) -> jax.Array:
    """Returns `x @ y` for `x [rows, depth]` and `y [depth, width]`.

    With `transpose` it returns `x.T @ y`, for `y [rows, width]`. The rows may be sharded.
    """
    return (_local if mesh_of_rows(x) is None else _sharded)(x, y, transpose)


@jax.jit(static_argnums=2)
def _sharded(x: jax.Array, y: jax.Array, transpose: bool) -> jax.Array:
    local = functools.partial(_local, transpose=transpose)
    return sum_rows(local, x, y) if transpose else map_rows(local, x, shared=(y,))


def _local(x: jax.Array, y: jax.Array, transpose: bool) -> jax.Array:
    """Multiplies by the primitive where the factors suit it, and by XLA's product otherwise."""
    # The precision is read now, since the lowering runs outside the caller's context.
    precision = unstable.setting("jax_default_matmul_precision")
    if _is_tall(x, y, transpose):
        return _product(x, y, transpose=transpose, precision=precision)[0]
    return _by_xla(x, y, transpose=transpose, precision=precision)


def gram(x: jax.Array) -> jax.Array:
    """Returns the Gram matrix `x.T @ x`.

    If `x` has many columns and at least twice as many rows, only strips that cover the upper
    triangle are computed, and the rest is filled in by symmetry.
    """
    rows, width = x.shape
    if width <= 2 * _STRIP or rows < 2 * width:
        return matmul(x, x, transpose=True)
    strip = max(_STRIP, -(-width // _MOST_STRIPS))
    done: list[jax.Array] = []
    for at in range(0, width, strip):
        # Mirrored by copying: jaxlib 0.10 crashes on a CPU if asked to choose from `a` and `a.T`.
        left = [above[:, at : at + strip].T for above in done]
        right = matmul(x[:, at : at + strip], x[:, at:], transpose=True)
        done.append(jnp.concatenate([*left, right], axis=1))
    return jnp.concatenate(done)


def _is_tall(x: jax.Array, y: jax.Array, transpose: bool) -> bool:
    """Whether the native kernels can multiply these factors, and are worth using at their size."""
    meshes = [unstable.mesh_of(factor) for factor in (x, y)]
    return (
        x.ndim == y.ndim == 2
        and x.dtype == y.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(x.shape[0])
        and len(x) >= _MIN_ROWS
        and x.shape[int(not transpose)] == len(y)
        and 0 < x.shape[1] * y.shape[1] <= _MAX_KERNEL_SIZE
        # XLA cannot shard a custom call.
        and not any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)
    )


def _shape(factors: Sequence[ArrayType], *, transpose: bool, precision: str | None) -> ResultTypes:
    x, y = factors
    return [((x.shape[int(transpose)], y.shape[1]), y.dtype)]


def _jvp(factors: Sequence[jax.Array], tangents: Sequence[Tangent], **params: object) -> JvpResults:
    return bilinear_jvp(functools.partial(_product, **params), factors, tangents)


def _transpose(
    factors: Sequence[jax.Array],
    cotangents: Sequence[jax.Array],
    *,
    transpose: bool,
    **rest: object,
) -> Cotangents:
    (x, y), (cotangent,) = factors, cotangents
    if unstable.is_linear(y):
        return None, *_product(x, cotangent, transpose=not transpose, **rest)
    left, right = (y, cotangent) if transpose else (cotangent, y)
    return *_product(left, right.T, transpose=False, **rest), None


def _batch(
    factors: Sequence[jax.Array], axes: BatchAxes, transpose: bool, precision: str | None
) -> BatchedResults:
    # The batch lands between rows and columns, where the sparse product wants it.
    return [
        jax.vmap(
            functools.partial(_by_xla, transpose=transpose, precision=precision), tuple(axes), 1
        )(*factors)
    ], [1]


_product = dense_primitive("tall_product", _shape)
_product.def_jvp(_jvp)
_product.def_transpose(_transpose)
_product.def_batching(_batch)
