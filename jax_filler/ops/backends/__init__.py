"""The back ends of the sparse primitives, and the rule that picks one."""

from jax_filler.ops.backends.csr import Csr
from jax_filler.ops.backends.segment import Segment
from jax_filler.ops.index import SparseIndex


def choose_backend(index: SparseIndex, on_cpu: bool) -> Segment:
    """The back end that runs `index`."""
    return Csr(on_cpu) if on_cpu and index.backend != "segment" else Segment(on_cpu)
