"""The built-in kinds of correction: what each repair computes when the model runs.

How their arrays are fitted is in `jax_filler.methods`. Serving a repaired model needs only this.
"""

from jax_filler.core.kinds.backfill import Backfill
from jax_filler.core.kinds.blend import Blend
from jax_filler.core.kinds.buffer import Buffer
from jax_filler.core.kinds.calibration import Calibration
from jax_filler.core.kinds.filler import Filler
from jax_filler.core.kinds.fold_in import FoldIn
from jax_filler.core.kinds.length import Length
from jax_filler.core.kinds.screen import Screen

BUILT_IN = (Backfill, Blend, Buffer, Calibration, Filler, FoldIn, Length, Screen)

__all__ = [
    "BUILT_IN",
    "Backfill",
    "Blend",
    "Buffer",
    "Calibration",
    "Filler",
    "FoldIn",
    "Length",
    "Screen",
]
