"""Backfill, which falls back on a node's own features where the node has few edges.

A *student*, which is a ridge regression, learns the model's predictions from the features alone. It
is then mixed into the model's output, with a weight that falls as the degree grows. Start reading
at `student`. `features` and `ranges` prepare the student's input, and `fit` and `regressions` fit
it.
"""

from jax_filler.methods.backfill.fit import BackfillReport, factorise_backfill, fit_backfill
from jax_filler.methods.backfill.student import Backfill

__all__ = ["Backfill", "BackfillReport", "factorise_backfill", "fit_backfill"]
