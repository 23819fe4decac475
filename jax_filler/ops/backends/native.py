"""The preferred CPU back end, which calls the C++ kernels of `csrc/` as XLA custom calls."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler.ops import library
from jax_filler.ops.backends.csr import Csr
from jax_filler.ops.backends.segment import has_kernel_dtype
from jax_filler.ops.library import kernel
from jax_filler.ops.pattern import Pattern, Transposed

# The transposed tall product sums groups of rows separately, so that threads can share the work.
_MAX_GROUPS, _MIN_GROUP_ROWS, _WIDEST_VECTOR = 32, 512, 16


@dataclasses.dataclass(frozen=True)
class Native(Csr):
    """Runs float32 and bfloat16 on the C++ kernels, and leaves other dtypes to `Csr`.

    Attributes:
        lanes: The most floats that the kernels may put in one SIMD vector.
    """

    name = "native"
    is_ours = True

    lanes: int = _WIDEST_VECTOR

    @property
    def description(self) -> str:
        names = {16: "AVX-512", 8: "AVX2", 4: "128-bit vectors"}
        return f"native CPU kernel ({names[min(self.lanes, library.load().lanes)]})"

    def absence(self) -> str | None:
        return library.load().problem or None

    def build(self) -> str | None:
        return f"{library.load().checksum} {self.description}"

    def spmm(
        self, index: Pattern, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        if not has_kernel_dtype(x):
            return super().spmm(index, values, x, transpose=transpose)
        as_stored = jnp.zeros(0, jnp.int32)
        pattern = _transposed(index) if transpose else (index.indptr, index.cols, as_stored)
        out = jax.ShapeDtypeStruct((index.shape[int(transpose)], *x.shape[1:]), x.dtype)
        return kernel("spmm", out)(*pattern, values, x, lanes=np.int32(self.lanes))

    def sddmm(self, index: Pattern, a: jax.Array, b: jax.Array) -> jax.Array:
        if not has_kernel_dtype(a):
            return super().sddmm(index, a, b)
        call = kernel("sddmm", _table(index.nnz, a.shape[1]))
        return call(index.indptr, index.rows, index.cols, a, b, lanes=np.int32(self.lanes))

    def attention(
        self,
        index: Pattern,
        weights: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        *,
        slope: float,
    ) -> jax.Array:
        operands = (weights, row_scores, col_scores)
        if not has_kernel_dtype(row_scores):
            return super().attention(index, *operands, slope=slope)
        return kernel("attention", _table(index.nnz, row_scores.shape[1]))(
            index.indptr, index.cols, *operands, lanes=np.int32(self.lanes), slope=np.float32(slope)
        )

    def attention_cotangent(
        self,
        index: Pattern,
        alpha: jax.Array,
        row_scores: jax.Array,
        col_scores: jax.Array,
        d_alpha: jax.Array,
        *,
        slope: float,
    ) -> tuple[jax.Array, jax.Array]:
        operands = (alpha, row_scores, col_scores, d_alpha)
        if not has_kernel_dtype(alpha):
            return super().attention_cotangent(index, *operands, slope=slope)
        call = kernel("attention_gradient", (_table(*alpha.shape), _table(*row_scores.shape)))
        d_entries, d_rows = call(
            index.indptr, index.cols, *operands, lanes=np.int32(self.lanes), slope=np.float32(slope)
        )
        return d_rows, self.sum_cols(index, d_entries)

    def sum_cols(self, index: Pattern, values: jax.Array) -> jax.Array:
        if not has_kernel_dtype(values):
            return super().sum_cols(index, values)
        indptr, _, order = _transposed(index)
        call = kernel("row_sums", _table(index.shape[1], values.shape[1]))
        return call(indptr, order, values, lanes=np.int32(self.lanes))

    def tall_product(
        self, x: jax.Array, y: jax.Array, *, transpose: bool, precision: str | None
    ) -> jax.Array:
        (rows, depth), width, lanes = x.shape, y.shape[1], np.int32(self.lanes)
        if not transpose:
            return kernel("tall_product", _table(rows, width))(x, y, lanes=lanes)
        groups = min(1 << max((rows // _MIN_GROUP_ROWS).bit_length() - 1, 1), _MAX_GROUPS)
        out = _table(groups, depth, width + -width % _WIDEST_VECTOR)
        sums = kernel("transposed_product", out)(x, y, lanes=lanes)
        # The groups are added one by one, since XLA's reduction over a short first axis takes as
        # long as the product.
        return functools.reduce(jnp.add, (sums[group, :, :width] for group in range(groups)))

    def stored(self, mask: jax.Array) -> jax.Array:
        return kernel("store", mask, aliases={0: 0})(mask)


def _table(*shape: int) -> jax.ShapeDtypeStruct:
    """Describes a float32 result of this shape."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _transposed(index: Pattern) -> Transposed:
    """Returns the entries sorted by column, from the index or else by a native kernel.

    If one program transposes the same pattern several times, XLA does the work once.
    """
    if index.transposed is not None:
        return index.transposed
    sizes = (index.shape[1] + 1, index.nnz, index.nnz)
    call = kernel("transpose", [jax.ShapeDtypeStruct((size,), jnp.int32) for size in sizes])
    return Transposed(*call(index.indptr, index.cols))
