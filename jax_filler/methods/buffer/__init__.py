"""The Aggregation Buffer (Lee et al., 2025): a block at each aggregation, trained under DropEdge.

Start reading at `loss`, which has the buffer's loss. `fit` trains it, and `authors` has the
pieces that reproduce the authors' own code.
"""

from jax_filler.methods.buffer.fit import fit_buffer, train_with_buffer
from jax_filler.methods.buffer.loss import buffer_loss, with_zero_buffer

__all__ = ["buffer_loss", "fit_buffer", "train_with_buffer", "with_zero_buffer"]
