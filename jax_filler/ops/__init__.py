"""Sparse products and attention, as JAX primitives with one back end for each kind of device."""

from jax_filler.ops.index import BACKENDS, SparseIndex
from jax_filler.ops.matrix import SparseMatrix
from jax_filler.ops.product import row_sum, sddmm, spmm
from jax_filler.ops.softmax import attention

__all__ = [
    "BACKENDS",
    "SparseIndex",
    "SparseMatrix",
    "attention",
    "row_sum",
    "sddmm",
    "spmm",
]
