"""`harden`: rehearses a shift, picks the repair that serves it best, and fits that."""

from jax_filler.methods.harden.call import checked_shifts, harden, repeat
from jax_filler.methods.harden.report import Estimate, HardeningReport

__all__ = ["Estimate", "HardeningReport", "checked_shifts", "harden", "repeat"]
