"""The sparse-dense product `spmm`, and `sddmm`, which takes one dot product for each entry.

`sddmm` is the gradient of `spmm` for the matrix's values. Both are bilinear, and the transposes of
each are again one of the two, so derivatives of any order run on the same kernels.

In shapes, `nnz` is the number of entries, `H` the number of heads and `F` the number of features.
The primitives always have a head axis, which the public functions add where it is missing.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.primitive import SparsePrimitive, bilinear_jvp, fold_into_heads, unfold_heads
from jax_filler.unstable import BatchAxes, BatchedResults, Cotangents, JvpResults, Tangent


def spmm(
    index: SparseIndex, values: ArrayLike, x: ArrayLike, *, transpose: bool = False
) -> jax.Array:
    """Multiplies a sparse matrix by a dense one: `out[i] = sum of values[e] * x[j], e = (i, j)`.

    Args:
      index: The pattern, `[n_rows, n_cols]`.
      values: `[nnz]`, or `[nnz, H]` for a separate matrix in each head.
      x: `[n_cols, F]`, or `[n_cols, H, F]`.
      transpose: Multiply by the transposed matrix, so that `x` has `n_rows` rows.

    Returns:
      `[n_rows, F]` or `[n_rows, H, F]` in the dtype of `x`, summed in float32 or better.

    Example:
        >>> index, _ = jf.ops.SparseIndex.from_coordinates([0, 0], [0, 1], shape=(1, 2))
        >>> jf.ops.spmm(index, [2.0, 3.0], [[1.0], [10.0]]).tolist()
        [[32.0]]
    """
    x = _floating(x)
    values = jnp.asarray(values, _sum_dtype(x.dtype))
    n_in = index.shape[0 if transpose else 1]
    if x.ndim not in (2, 3) or x.shape[0] != n_in or values.shape != (index.nnz, *x.shape[1:-1]):
        raise InputError(
            f"The product needs values [{index.nnz}] with x [{n_in}, F], or values "
            f"[{index.nnz}, H] with x [{n_in}, H, F], but got {values.shape} and {x.shape}."
        )
    return checked_spmm(index, values, x, transpose)


def sddmm(index: SparseIndex, a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Takes a dot product for each entry: `out[e] = a[i] . b[j]` for `e = (i, j)`.

    This is the sampled dense-dense matrix product. Entries that are padding get 0.

    Args:
      index: The pattern, `[n_rows, n_cols]`.
      a: `[n_rows, F]`, or `[n_rows, H, F]`.
      b: `[n_cols, F]`, or `[n_cols, H, F]`.

    Returns:
      `[nnz]` or `[nnz, H]`, in float32 or better.

    Example:
        >>> index, _ = jf.ops.SparseIndex.from_coordinates([0, 0], [0, 1], shape=(1, 2))
        >>> jf.ops.sddmm(index, [[2.0]], [[1.0], [10.0]]).tolist()
        [2.0, 20.0]
    """
    a, b = _floating(a), _floating(b)
    n_rows, n_cols = index.shape
    if a.ndim not in (2, 3) or a.shape[0] != n_rows or b.shape != (n_cols, *a.shape[1:]):
        raise InputError(
            f"The dot products need a [{n_rows}, ...] and b [{n_cols}, ...] that end alike in "
            f"[F] or [H, F], but got {a.shape} and {b.shape}."
        )
    dtype = jnp.promote_types(a.dtype, b.dtype)
    return checked_sddmm(index, a.astype(dtype), b.astype(dtype))


def row_sum(index: SparseIndex, values: ArrayLike) -> jax.Array:
    """Sums `values [nnz]` or `[nnz, H]` over each row, in float32 or better.

    Example:
        >>> index, _ = jf.ops.SparseIndex.from_coordinates([0, 0], [0, 1], shape=(1, 2))
        >>> jf.ops.row_sum(index, [2.0, 3.0]).tolist()
        [5.0]
    """
    values = _floating(values)
    ones = jnp.ones((index.shape[1], *values.shape[1:], 1), _sum_dtype(values.dtype))
    return spmm(index, values, ones).squeeze(-1)


# These two take checked arguments. Another class of index, such as one that is sharded over
# devices, registers its own way to compute them.
@functools.singledispatch
def checked_spmm(index: SparseIndex, values: jax.Array, x: jax.Array, transpose: bool) -> jax.Array:
    if x.ndim == 3:
        return _spmm(index, values, x, transpose=transpose)[0]
    out = _spmm(index, jnp.expand_dims(values, 1), jnp.expand_dims(x, 1), transpose=transpose)[0]
    return out.squeeze(1)


@functools.singledispatch
def checked_sddmm(index: SparseIndex, a: jax.Array, b: jax.Array) -> jax.Array:
    if a.ndim == 3:
        return _sddmm(index, a, b)[0]
    return _sddmm(index, jnp.expand_dims(a, 1), jnp.expand_dims(b, 1))[0].squeeze(1)


def _floating(array: ArrayLike) -> jax.Array:
    array = jnp.asarray(array)
    return array if jnp.issubdtype(array.dtype, jnp.inexact) else array.astype(jnp.float32)


def _sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    return jnp.promote_types(dtype, jnp.float32)


_spmm = SparsePrimitive(
    "spmm",
    lambda index, values, x, transpose: [((index.shape[int(transpose)], *x.shape[1:]), x.dtype)],
)
_sddmm = SparsePrimitive(
    "sddmm", lambda index, a, b: [((index.nnz, a.shape[1]), _sum_dtype(a.dtype))]
)


def _def_bilinear_jvp(primitive: SparsePrimitive) -> None:
    @primitive.def_jvp
    def jvp(
        index: SparseIndex,
        primals: Sequence[jax.Array],
        tangents: Sequence[Tangent],
        **params: object,
    ) -> JvpResults:
        return bilinear_jvp(functools.partial(primitive, index, **params), primals, tangents)


_def_bilinear_jvp(_spmm)
_def_bilinear_jvp(_sddmm)


@_spmm.def_transpose
def _spmm_transpose(
    index: SparseIndex,
    cotangents: Sequence[jax.Array],
    values: jax.Array,
    x: jax.Array,
    *,
    transpose: bool,
) -> Cotangents:
    (d_out,) = cotangents
    if unstable.is_linear(x):
        return None, _spmm(index, values, d_out, transpose=not transpose)[0]
    return _sddmm(index, *((x, d_out) if transpose else (d_out, x)))[0], None


@_sddmm.def_transpose
def _sddmm_transpose(
    index: SparseIndex, cotangents: Sequence[jax.Array], a: jax.Array, b: jax.Array
) -> Cotangents:
    (d_out,) = cotangents
    if unstable.is_linear(a):
        return _spmm(index, d_out, b, transpose=False)[0], None
    return None, _spmm(index, d_out, a, transpose=True)[0]


@_spmm.def_batching
def _spmm_batch(
    index: SparseIndex,
    size: int,
    operands: Sequence[jax.Array],
    axes: BatchAxes,
    *,
    transpose: bool,
) -> BatchedResults:
    """Folds a batch into the features if its members share the values, and else into the heads."""
    (values, x), (values_axis, x_axis) = operands, axes
    if values_axis is None:
        assert x_axis is not None  # one of the two is batched
        x = jnp.moveaxis(x, x_axis, 2)
        (out,) = _spmm(index, values, jax.lax.collapse(x, 2), transpose=transpose)
        return [out.reshape(len(out), *x.shape[1:])], [2]
    values, x = fold_into_heads(values, values_axis, size), fold_into_heads(x, x_axis, size)
    return [unfold_heads(_spmm(index, values, x, transpose=transpose)[0], size)], [1]


@_sddmm.def_batching
def _sddmm_batch(
    index: SparseIndex, size: int, operands: Sequence[jax.Array], axes: BatchAxes
) -> BatchedResults:
    a, b = (fold_into_heads(array, axis, size) for array, axis in zip(operands, axes, strict=True))
    return [unfold_heads(_sddmm(index, a, b)[0], size)], [1]
