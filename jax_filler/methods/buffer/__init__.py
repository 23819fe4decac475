"""The Aggregation Buffer (Lee et al., 2025): a block at each aggregation, trained under DropEdge.

Start reading at `loss`, which has the buffer's loss. `transform` offers it as pure functions, `fit`
trains it, and `authors` has the pieces that reproduce the authors' own code.
"""

from jax_filler.methods.buffer.fit import fit_buffer, train_with_buffer
from jax_filler.methods.buffer.transform import (
    BufferTransform,
    buffer,
    buffer_loss,
    with_zero_buffer,
)

__all__ = [
    "BufferTransform",
    "buffer",
    "buffer_loss",
    "fit_buffer",
    "train_with_buffer",
    "with_zero_buffer",
]
