"""Sparse products and attention, as JAX primitives with back ends for each kind of device.

Every built-in model aggregates its neighbours through these operations. A `SparseIndex` says where
a matrix has entries, and the values are passed beside it, so that they can be differentiated.
"""

from jax_filler.ops.backends import describe_backend, native_available
from jax_filler.ops.choice import BACKENDS, time_backends
from jax_filler.ops.index import SparseIndex
from jax_filler.ops.matrix import SparseMatrix
from jax_filler.ops.product import row_sum, sddmm, spmm
from jax_filler.ops.softmax import attention

__all__ = [
    "BACKENDS",
    "SparseIndex",
    "SparseMatrix",
    "attention",
    "describe_backend",
    "native_available",
    "row_sum",
    "sddmm",
    "spmm",
    "time_backends",
]
