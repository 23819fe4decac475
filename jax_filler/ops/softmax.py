"""GAT's attention coefficients, with a backward pass that a back end can fuse.

There are three primitives. The first computes the coefficients `alpha`, a softmax over the entries
of each row. The second is their derivative, which is linear in the tangents of the scores. The
third is the transpose of that derivative, and so the backward pass.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.ops.backends.segment import Segment
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.primitive import SparsePrimitive, fold_into_heads, unfold_heads
from jax_filler.unstable import (
    ArrayType,
    BatchAxes,
    BatchedResults,
    Cotangents,
    JvpResults,
    ResultTypes,
    Tangent,
)


def attention(
    index: SparseIndex,
    weights: ArrayLike,
    row_scores: ArrayLike,
    col_scores: ArrayLike,
    *,
    negative_slope: float = 0.2,
) -> jax.Array:
    """Normalises `weights[e] * exp(leaky_relu(row_scores[i] + col_scores[j]))` over each row `i`.

    Args:
      index: The pattern, `[n_rows, n_cols]`.
      weights: `[nnz]`, at least 0. A weight of 0 masks its entry, whatever the scores. Weights get
        no gradient.
      row_scores: `[n_rows, H]`, a score for each row in each of `H` heads.
      col_scores: `[n_cols, H]`, a score for each column in each head.
      negative_slope: The slope of the leaky ReLU below 0.

    Returns:
      `[nnz, H]`, in float32 or better. A row that is wholly masked gets zeros.

    Example:
        >>> index, _ = jf.ops.SparseIndex.from_coordinates([0, 0], [0, 1], shape=(1, 2))
        >>> jf.ops.attention(index, np.ones(2), np.zeros((1, 1)), np.zeros((2, 1))).tolist()
        [[0.5], [0.5]]
    """
    dtype = jnp.promote_types(jnp.result_type(row_scores, col_scores), jnp.float32)
    weights, row_scores, col_scores = (
        jnp.asarray(array, dtype) for array in (weights, row_scores, col_scores)
    )
    n_rows, n_cols = index.shape
    heads = row_scores.shape[-1:]
    shapes = (weights.shape, row_scores.shape, col_scores.shape)
    if not heads or shapes != ((index.nnz,), (n_rows, *heads), (n_cols, *heads)):
        raise InputError(
            f"Attention needs weights [{index.nnz}] and scores [{n_rows}, H] and [{n_cols}, H], "
            f"but got {shapes[0]}, {shapes[1]} and {shapes[2]}."
        )
    weights = jnp.expand_dims(jax.lax.stop_gradient(weights), 1)
    return checked_attention(index, weights, row_scores, col_scores, float(negative_slope))


@functools.singledispatch
def checked_attention(
    index: SparseIndex, weights: jax.Array, by_row: jax.Array, by_col: jax.Array, slope: float
) -> jax.Array:
    """Computes `attention` on checked arguments. Another class of index registers its own way."""
    return _attention(index, weights, by_row, by_col, slope=slope)[0]


def _one_an_entry(
    index: SparseIndex, _: ArrayType, scores: ArrayType, *rest: ArrayType, slope: float
) -> ResultTypes:
    """Gives the type of a result that has a value for each entry and head."""
    return [((index.nnz, scores.shape[1]), scores.dtype)]


def _one_a_score(
    index: SparseIndex, _: ArrayType, *operands: ArrayType, slope: float
) -> ResultTypes:
    """Gives the types of two results that are shaped like the row and the column scores."""
    return [(scores.shape, scores.dtype) for scores in operands[:2]]


# (weights [nnz, 1 or H], row_scores, col_scores) -> alpha
_attention = SparsePrimitive("attention", _one_an_entry)
# (alpha, row_scores, col_scores, d_row_scores, d_col_scores) -> d_alpha
_tangent = SparsePrimitive("attention_tangent", _one_an_entry)
# (alpha, row_scores, col_scores, d_alpha) -> (d_row_scores, d_col_scores)
_cotangent = SparsePrimitive("attention_cotangent", _one_a_score)


@_attention.def_jvp
def _attention_jvp(
    index: SparseIndex, primals: Sequence[jax.Array], tangents: Sequence[Tangent], slope: float
) -> JvpResults:
    (alpha,) = _attention(index, *primals, slope=slope)
    d_scores = map(unstable.as_array, tangents[1:])
    return [alpha], _tangent(index, alpha, *primals[1:], *d_scores, slope=slope)


@_tangent.def_transpose
def _tangent_transpose(
    index: SparseIndex, cotangents: Sequence[jax.Array], *operands: jax.Array, slope: float
) -> Cotangents:
    d_scores = _cotangent(index, *operands[:3], *cotangents, slope=slope)
    wanted = map(unstable.is_linear, operands[3:])
    return None, None, None, *(d if w else None for d, w in zip(d_scores, wanted, strict=True))


@_cotangent.def_transpose
def _cotangent_transpose(
    index: SparseIndex, cotangents: Sequence[jax.Array], *operands: jax.Array, slope: float
) -> Cotangents:
    return None, None, None, *_tangent(index, *operands[:3], *cotangents, slope=slope)


def _portable_jvp(
    method: str,
    index: SparseIndex,
    primals: Sequence[jax.Array],
    tangents: Sequence[Tangent],
    slope: float,
) -> JvpResults:
    """Differentiates a derivative primitive through the plain JAX of `Segment`'s `method`.

    Second derivatives are rare, so they have no kernels of their own.
    """

    def compute(*operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(getattr(Segment(), method)(index, *operands, slope=slope))

    return jax.jvp(compute, tuple(primals), tuple(map(unstable.as_array, tangents)))


_tangent.def_jvp(functools.partial(_portable_jvp, "attention_tangent"))
_cotangent.def_jvp(functools.partial(_portable_jvp, "attention_cotangent"))


@_attention.def_batching
def _attention_batch(
    index: SparseIndex, size: int, operands: Sequence[jax.Array], axes: BatchAxes, slope: float
) -> BatchedResults:
    """Folds a batch into the heads. Weights that all members and heads share stay one column."""
    weights = operands[0]
    scores = [fold_into_heads(*pair, size) for pair in zip(operands[1:], axes[1:], strict=True)]
    if axes[0] is not None or weights.shape[1] > 1:
        weights = fold_into_heads(weights, axes[0], size)
        weights = jnp.repeat(weights, scores[0].shape[1] // max(weights.shape[1], 1), axis=1)
    return [unfold_heads(_attention(index, weights, *scores, slope=slope)[0], size)], [1]


def _batch_as_heads(
    primitive: SparsePrimitive,
    index: SparseIndex,
    size: int,
    arrays: Sequence[jax.Array],
    axes: BatchAxes,
    slope: float,
) -> BatchedResults:
    folded = (fold_into_heads(*pair, size) for pair in zip(arrays, axes, strict=True))
    results = primitive(index, *folded, slope=slope)
    return [unfold_heads(result, size) for result in results], [1] * len(results)


_tangent.def_batching(functools.partial(_batch_as_heads, _tangent))
_cotangent.def_batching(functools.partial(_batch_as_heads, _cotangent))
