"""`harden`, in four steps: state the problem, rehearse the shift, fit the blend, and report."""

from jax_filler.methods.harden.call import harden, repeat
from jax_filler.methods.harden.problem import checked_shifts
from jax_filler.methods.harden.report import HardeningReport, HeldBack
from jax_filler.methods.harden.scores import Estimate

__all__ = [
    "Estimate",
    "HardeningReport",
    "HeldBack",
    "checked_shifts",
    "harden",
    "repeat",
]
