"""Makes JAX's CPU compute as an accelerator does. It reaches into the internals of jax 0.10."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax._src.lax.lax import _dot_general_lower

from jax_filler.ops import tall

# TF32 is the default on an A100, L4 or H100, and bfloat16 on a TPU.
MANTISSA_BITS = {"float32": 23, "tf32": 10, "bfloat16": 7}


@contextlib.contextmanager
def rounded(to: str) -> Iterator[None]:
    """Float32 products at the default precision round their factors. `highest` stays exact."""

    def cut(*factors: jax.Array) -> list[jax.Array]:
        return [lax.reduce_precision(factor, 8, MANTISSA_BITS[to]) for factor in factors]

    def lower(context: Any, a: Any, b: Any, *, precision: Any, **rest: Any) -> Any:
        is_default = precision is None or all(p == lax.Precision.DEFAULT for p in precision)
        if is_default and all(factor.dtype == jnp.float32 for factor in context.avals_in):
            factors = context.replace(avals_out=context.avals_in, primitive=None)
            a, b = mlir.lower_fun(cut)(factors, a, b)
        return _dot_general_lower(context, a, b, precision=precision, platform="cpu", **rest)

    # The native dense kernels would not round. The sparse ones do not on an accelerator either.
    with (
        mock.patch.object(tall, "_is_tall", return_value=False),
        _lowered(lax.dot_general_p, lower),
    ):
        yield


@contextlib.contextmanager
def tpu_linalg() -> Iterator[None]:
    """`eigh` and `svd` run by JAX's algorithms for a TPU, in place of LAPACK's.

    An `eigh` of over 1,500 columns stays LAPACK's, since a CPU takes minutes for the other.
    """
    from jax._src.tpu.linalg import eigh, svd

    usual = mlir._platform_specific_lowerings["cpu"][linalg.eigh_p].rule

    def by_size(context: Any, *args: Any, **options: Any) -> Any:
        is_wide = context.avals_in[0].shape[-1] > 1500
        return (usual if is_wide else eigh._eigh_tpu_lowering)(context, *args, **options)

    with (
        _lowered(linalg.eigh_p, by_size),
        _lowered(linalg.svd_p, svd._svd_tpu_lowering_rule),
    ):
        yield


@contextlib.contextmanager
def _lowered(primitive: Any, rule: Callable[..., Any]) -> Iterator[None]:
    # Only this entry is put back, since an import inside the context may register others.
    rules = mlir._platform_specific_lowerings["cpu"]
    before = rules.get(primitive)
    mlir.register_lowering(primitive, rule, platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        del rules[primitive]
        if before is not None:
            rules[primitive] = before
        jax.clear_caches()
