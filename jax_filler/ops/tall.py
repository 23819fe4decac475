"""The dense product of a tall matrix and a small one: node features times a layer's weights.

XLA's CPU products are tuned for squarer shapes, and the one that gives the weights' gradient is
several times slower than it need be. This primitive runs both on the native kernels, and is an
ordinary `dot_general` wherever those do not apply.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_filler.ops import library
from jax_filler.ops.primitive import lower_with, vary_together

_MIN_ROWS = 512
# A larger kernel leaves the near caches, and XLA's blocking wins.
_MAX_KERNEL_SIZE = 1 << 19
# The transposed product sums groups of rows apart, for the threads to share.
_MAX_GROUPS, _MIN_GROUP_ROWS, _WIDEST_VECTOR = 32, 512, 16


def matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, for `x [rows, depth]` and `kernel [depth, width]`."""
    if _is_tall(x, kernel) and jax.default_backend() == "cpu" and library.native_available():
        return _product(x, kernel, transpose=False)
    return x @ kernel


def _is_tall(x: jax.Array, kernel: jax.Array) -> bool:
    meshes = [jax.typeof(factor).sharding.mesh for factor in (x, kernel)]
    return (
        x.ndim == kernel.ndim == 2
        and x.dtype == kernel.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(x.shape[0])
        and len(x) >= _MIN_ROWS
        and x.shape[1] == len(kernel)
        and 0 < kernel.size <= _MAX_KERNEL_SIZE
        # XLA cannot partition a custom call.
        and not any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)
    )


def _product(x: jax.Array, y: jax.Array, *, transpose: bool) -> jax.Array:
    """`x @ y`, or `x.T @ y`."""
    return _primitive.bind(*vary_together([x, y]), transpose=transpose)


def _by_xla(x: jax.Array, y: jax.Array, *, transpose: bool) -> jax.Array:
    # As exact as the native kernels, also in a program exported for an accelerator.
    return jnp.matmul(x.T if transpose else x, y, precision="highest")


def _natively(x: jax.Array, y: jax.Array, *, transpose: bool) -> jax.Array:
    (rows, depth), width, lanes = x.shape, y.shape[1], np.int32(library.load().lanes)
    if not transpose:
        out = jax.ShapeDtypeStruct((rows, width), x.dtype)
        return library.kernel("tall_product", out)(x, y, lanes=lanes)
    groups = min(1 << max((rows // _MIN_GROUP_ROWS).bit_length() - 1, 1), _MAX_GROUPS)
    out = jax.ShapeDtypeStruct((groups, depth, width + -width % _WIDEST_VECTOR), x.dtype)
    sums = library.kernel("transposed_product", out)(x, y, lanes=lanes)
    # Spelled out, since XLA's reduction over a short first axis takes as long as the product.
    return functools.reduce(jnp.add, (sums[group, :, :width] for group in range(groups)))


def _abstract_eval(x: Any, y: Any, *, transpose: bool) -> Any:
    whole = y.sharding.update(spec=jax.sharding.PartitionSpec())
    return y.update(shape=(x.shape[int(transpose)], y.shape[1]), weak_type=False, sharding=whole)


@jax.jit(static_argnames="transpose")
def _compiled(x: jax.Array, y: jax.Array, *, transpose: bool) -> jax.Array:
    return _primitive.bind(x, y, transpose=transpose)


def _run_eagerly(x: jax.Array, y: jax.Array, *, transpose: bool) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(x, y, transpose=transpose)


def _transpose(cotangent: Any, x: Any, y: Any, *, transpose: bool) -> Sequence[Any]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    if ad.is_undefined_primal(y):
        return None, _product(x, cotangent, transpose=not transpose)
    left, right = (y, cotangent) if transpose else (cotangent, y)
    return _product(left, right.T, transpose=False), None


def _batch(operands: Any, axes: Any, *, transpose: bool) -> tuple[jax.Array, int]:
    return jax.vmap(functools.partial(_by_xla, transpose=transpose), tuple(axes))(*operands), 0


def _lower(on_cpu: bool, ctx: Any, *values: Any, transpose: bool) -> Any:
    compute = _natively if on_cpu and library.can_lower(ctx) else _by_xla
    return lower_with(lambda x, y: [compute(x, y, transpose=transpose)], ctx, values)


_primitive = Primitive("tall_product")
_primitive.def_abstract_eval(_abstract_eval)
_primitive.def_impl(_run_eagerly)
ad.defjvp(
    _primitive,
    lambda d_x, x, y, transpose: _product(d_x, y, transpose=transpose),
    lambda d_y, x, y, transpose: _product(x, d_y, transpose=transpose),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, functools.partial(_lower, False))
mlir.register_lowering(_primitive, functools.partial(_lower, True), "cpu")
