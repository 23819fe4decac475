"""The back end for NVIDIA GPUs from the T4 on, which launches the kernels of `cuda/kernels.cu`.

Long rows are cut into chunks that are summed in a fixed order, so every run gives the same bits.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_filler.ops import cuda
from jax_filler.ops.backends.segment import Segment, has_kernel_dtype, is_real, leaky, take
from jax_filler.ops.pattern import Pattern

# Short chunks spread a long row over more threads, but each chunk takes two rows of scratch.
_SHORTEST_CHUNK, _MOST_CHUNKS = 32, 1 << 15
_WARP = 32


@dataclasses.dataclass(frozen=True)
class Cuda(Segment):
    """Runs every sum over a row or a column, and the dot products, on the CUDA kernels.

    The remaining work is gathers and elementwise operations, which XLA fuses.
    """

    name = "cuda"
    is_portable = False
    is_ours = True
    # These widths make the self-test load one column and four at a time. For the dot products, it
    # does each with groups of 1 to 32 threads.
    product_widths = (3, 12)
    dot_widths = tuple(pack * packs for pack in (1, 4) for packs in (1, 3, 7, 9, 17, 35))

    @property
    def description(self) -> str:
        return "CUDA kernels"

    def spmm(
        self, index: Pattern, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        if not has_kernel_dtype(x):
            return super().spmm(index, values, x, transpose=transpose)
        indptr, cols, order = _pattern(index, transpose)
        (_, heads, features), pack = x.shape, _pack(x)
        sizes = _Sizes.of(index, transpose, heads, heads * features // pack, variant=transpose)
        operands = indptr, cols, order, values, x
        out = _reduce(f"product_{x.dtype}_{pack}", sizes, pack, x.dtype, *operands)
        return out.reshape(len(out), heads, features)

    def sddmm(self, index: Pattern, a: jax.Array, b: jax.Array) -> jax.Array:
        if not has_kernel_dtype(a):
            return super().sddmm(index, a, b)
        (_, heads, features), pack = a.shape, _pack(a)
        group = min(1 << (features // pack).bit_length() - 1, _WARP)
        sizes = _Sizes(*index.shape, index.nnz, heads, features // pack, chunk=group)
        out = jax.ShapeDtypeStruct((index.nnz, heads), jnp.float32)
        operands = sizes.operand(), index.indptr, index.rows, index.cols, a, b
        return cuda.launch(f"dots_{a.dtype}_{pack}", out.size * group, out, *operands)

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
        heads = row_scores.shape[1]
        sizes = _Sizes.of(index, False, heads, heads, variant=weights.shape[1] > 1, slope=slope)
        by_row = _reduce("softmax", sizes, 2, jnp.float32, index.indptr, index.cols, *operands)
        # The rest is plain XLA, so that it fuses with the dropout that follows.
        peaks, totals = jnp.unstack(take(by_row.reshape(-1, heads, 2), index.rows), axis=2)
        logits = leaky(self.add_ends(index, row_scores, col_scores), slope)
        live = (weights > 0) & is_real(index)[:, None]
        return jnp.where(live, weights * jnp.exp(logits - peaks) / totals, 0)

    def sum_rows(self, index: Pattern, values: jax.Array) -> jax.Array:
        if values.dtype != jnp.float32:
            return super().sum_rows(index, values)
        return _total(index, values, transpose=False)

    def sum_cols(self, index: Pattern, values: jax.Array) -> jax.Array:
        if values.dtype != jnp.float32:
            return super().sum_cols(index, values)
        return _total(index, values, transpose=True)


@dataclasses.dataclass(frozen=True)
class _Sizes:
    """The struct `Sizes` of `kernels.cu`, field for field. That file explains the fields."""

    n_rows: int
    n_cols: int
    nnz: int
    heads: int
    width: int
    chunk: int
    variant: bool = False
    slope: float = 0.0

    @classmethod
    def of(cls, index: Pattern, transpose: bool, heads: int, width: int, **rest: Any) -> Self:
        """Returns the sizes for a reduction over each row, or with `transpose` each column."""
        chunk = max(-(-index.nnz // _MOST_CHUNKS), _SHORTEST_CHUNK)
        n_rows, n_cols = reversed(index.shape) if transpose else index.shape
        return cls(n_rows, n_cols, index.nnz, heads, width, chunk, **rest)

    def operand(self) -> np.ndarray:
        """Returns the struct as int32 words, the last of which holds the bits of `slope`."""
        *integers, slope = dataclasses.astuple(self)
        return np.array([*integers, np.float32(slope).view(np.int32)], np.int32)


def _reduce(
    name: str, sizes: _Sizes, floats: int, dtype: DTypeLike, *operands: jax.Array
) -> jax.Array:
    """Runs the reduction `name` over each row, which gives `[n_rows, width * floats]`.

    It takes two launches. The first reduces the chunks of long rows, and the second finishes all
    rows. Each thread produces `floats` numbers.
    """
    given: tuple[np.ndarray | jax.Array, ...]
    chunks, given = -(-sizes.nnz // sizes.chunk), (sizes.operand(), *operands)
    scratch = jax.ShapeDtypeStruct((2 * chunks, sizes.width * floats), jnp.float32)
    parts = cuda.launch(f"{name}_parts", chunks * sizes.width, scratch, *given)
    out = jax.ShapeDtypeStruct((sizes.n_rows, sizes.width * floats), dtype)
    return cuda.launch(f"{name}_rows", sizes.n_rows * sizes.width, out, *given, parts)


def _total(index: Pattern, values: jax.Array, *, transpose: bool) -> jax.Array:
    """Sums `values [nnz, H]` over each row, or with `transpose` over each column."""
    indptr, _, order = _pattern(index, transpose)
    sizes = _Sizes.of(index, transpose, values.shape[1], values.shape[1], variant=transpose)
    return _reduce("total", sizes, 1, jnp.float32, indptr, order, values)


def _pattern(index: Pattern, transpose: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the row starts, the columns and the values' order, of the matrix or its transpose.

    The kernels read the order only for the transpose. Otherwise `index.rows` fills its place.
    """
    return index.by_column() if transpose else (index.indptr, index.cols, index.rows)


def _pack(features: jax.Array) -> int:
    """Returns how many neighbouring columns of `features` a thread loads in one instruction."""
    return 1 if features.shape[2] % 4 else 4
