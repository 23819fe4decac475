"""Backfill: the model's own predictions, learnt from the features and blended in by degree."""

from jax_filler.methods.backfill.fit import BackfillReport, factorise_backfill, fit_backfill
from jax_filler.methods.backfill.student import Backfill

__all__ = ["Backfill", "BackfillReport", "factorise_backfill", "fit_backfill"]
