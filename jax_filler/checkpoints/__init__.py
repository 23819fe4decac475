"""Checkpoints of a training run: on disk, whose they are, and when they are written."""

from jax_filler.checkpoints.resuming import OtherRunError
from jax_filler.checkpoints.store import FORMAT, Checkpoints

__all__ = ["FORMAT", "Checkpoints", "OtherRunError"]
