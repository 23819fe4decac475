"""The back ends of the sparse primitives, and the rule that picks one (see docs/kernels.md)."""

import jax

from jax_filler.ops import library
from jax_filler.ops.backends.bucketed import Bucketed
from jax_filler.ops.backends.csr import Csr
from jax_filler.ops.backends.dense import Dense
from jax_filler.ops.backends.native import Native
from jax_filler.ops.backends.segment import Segment
from jax_filler.ops.index import SparseIndex

_MAX_DENSE_CELLS = 1 << 24
_MAX_CELLS_PER_ENTRY = 64


def choose_backend(index: SparseIndex | None, on_cpu: bool, heads: int = 1) -> Segment:
    """The back end that `index` names if that can run, or else the one that `auto` picks."""
    name = "auto" if index is None else index.backend
    has_buckets = index is not None and index.buckets is not None
    if name == "segment":
        return Segment(on_cpu)
    if name == "dense":
        return Dense(on_cpu)
    if name == "bucketed" and has_buckets:
        return Bucketed(on_cpu)
    if on_cpu:
        lanes = 0 if name == "csr" else library.load().lanes
        return Native(on_cpu, lanes) if lanes else Csr(on_cpu)
    if index is not None and fits_dense(index, heads) and _is_well_filled(index):
        return Dense()
    return Bucketed() if has_buckets else Segment()


def describe_backend(index: SparseIndex | None = None) -> str:
    """A short phrase for what runs `index`, or a large graph, on JAX's default device."""
    platform = jax.default_backend()
    if index is None and platform == "tpu":
        return Bucketed().description
    backend = choose_backend(index, platform == "cpu")
    if backend.name == "csr" and (index is None or index.backend != "csr"):
        return f"{backend.description} (native kernel {library.load().problem})"
    return backend.description


def fits_dense(index: SparseIndex, heads: int = 1) -> bool:
    """Whether the matrix is small enough to write out."""
    return index.shape[0] * index.shape[1] * heads <= _MAX_DENSE_CELLS


def _is_well_filled(index: SparseIndex) -> bool:
    return index.shape[0] * index.shape[1] <= _MAX_CELLS_PER_ENTRY * index.nnz
