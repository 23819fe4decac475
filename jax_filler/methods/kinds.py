"""The built-in kinds of correction. Importing this module registers them all."""

from jax_filler.methods import backfill, blend, buffer, calibration, filler, length, screen

__all__ = ["backfill", "blend", "buffer", "calibration", "filler", "length", "screen"]
