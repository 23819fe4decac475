"""The Aggregation Buffer: a block at each aggregation, trained under DropEdge. Start at `loss`."""

from jax_filler.methods.buffer.fit import fit_buffer, train_with_buffer
from jax_filler.methods.buffer.loss import buffer_loss, with_zero_buffer

__all__ = ["buffer_loss", "fit_buffer", "train_with_buffer", "with_zero_buffer"]
