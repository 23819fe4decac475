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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

from jax_filler.ops.backends import Segment
from jax_filler.ops.primitive import lower_by_platform, vary_together

_MIN_ROWS = 512
# A larger kernel leaves the near caches, and XLA's blocking wins.
_MAX_KERNEL_SIZE = 1 << 19

_by_xla = Segment().tall_product


def matmul(x: jax.Array, y: jax.Array, *, transpose: bool = False) -> jax.Array:
    """`x @ y` for `x [rows, depth]` and `y [depth, width]`, or `x.T @ y` for `y [rows, width]`."""
    # Read now, since the lowering runs outside the caller's context.
    precision = jax.config.values["jax_default_matmul_precision"]
    multiply = _product if _is_tall(x, y, transpose) else _by_xla
    return multiply(x, y, transpose=transpose, precision=precision)


def _is_tall(x: jax.Array, y: jax.Array, transpose: bool) -> bool:
    meshes = [jax.typeof(factor).sharding.mesh for factor in (x, y)]
    return (
        x.ndim == y.ndim == 2
        and x.dtype == y.dtype == jnp.float32
        and not jax.export.is_symbolic_dim(x.shape[0])
        and len(x) >= _MIN_ROWS
        and x.shape[int(not transpose)] == len(y)
        and 0 < x.shape[1] * y.shape[1] <= _MAX_KERNEL_SIZE
        # XLA cannot partition a custom call.
        and not any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)
    )


def _product(x: jax.Array, y: jax.Array, **params: Any) -> jax.Array:
    return _primitive.bind(*vary_together([x, y]), **params)


def _abstract_eval(x: Any, y: Any, *, transpose: bool, precision: str | None) -> Any:
    whole = y.sharding.update(spec=jax.sharding.PartitionSpec())
    return y.update(shape=(x.shape[int(transpose)], y.shape[1]), weak_type=False, sharding=whole)


@jax.jit(static_argnames=("transpose", "precision"))
def _compiled(x: jax.Array, y: jax.Array, *, transpose: bool, precision: str | None) -> jax.Array:
    return _primitive.bind(x, y, transpose=transpose, precision=precision)


def _run_eagerly(x: jax.Array, y: jax.Array, **params: Any) -> jax.Array:
    with jax.disable_jit(False):
        return _compiled(x, y, **params)


def _transpose(cotangent: Any, x: Any, y: Any, *, transpose: bool, **rest: Any) -> Sequence[Any]:
    if isinstance(cotangent, ad.Zero):
        return None, None
    if ad.is_undefined_primal(y):
        return None, _product(x, cotangent, transpose=not transpose, **rest)
    left, right = (y, cotangent) if transpose else (cotangent, y)
    return _product(left, right.T, transpose=False, **rest), None


def _batch(operands: Any, axes: Any, **params: Any) -> tuple[jax.Array, int]:
    # The batch lands between rows and columns, where the sparse product wants it.
    return jax.vmap(functools.partial(_by_xla, **params), tuple(axes), 1)(*operands), 1


_primitive = Primitive("tall_product")
_primitive.def_abstract_eval(_abstract_eval)
_primitive.def_impl(_run_eagerly)
ad.defjvp(
    _primitive,
    lambda d_x, x, y, **params: _product(d_x, y, **params),
    lambda d_y, x, y, **params: _product(x, d_y, **params),
)
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
lower_by_platform(
    _primitive, lambda choose, x, y, **params: [choose().tall_product(x, y, **params)]
)
