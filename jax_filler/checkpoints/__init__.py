"""Checkpoints, from which an interrupted training run resumes.

`store` has the public `Checkpoints` and the files on disk. `resuming` decides when a run saves and
restores its state. `record` describes a run, so that another run's checkpoint is refused, and
`older` converts the descriptions of earlier formats.
"""

from jax_filler.checkpoints.resuming import OtherRunError
from jax_filler.checkpoints.store import FORMAT, Checkpoints

__all__ = ["FORMAT", "Checkpoints", "OtherRunError"]
