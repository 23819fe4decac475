"""Backfill, which falls back on a node's own features where the node has few edges.

A *student*, which is a ridge regression, learns the model's predictions from the features alone. It
is then mixed into the model's output, with a weight that falls as the degree grows. Its equations
are in `core.kinds.backfill`. Here `fit` and `regressions` fit it.
"""

from jax_filler.core.kinds.backfill import Backfill
from jax_filler.methods.backfill.fit import BackfillReport, factorise_backfill, fit_backfill

__all__ = ["Backfill", "BackfillReport", "factorise_backfill", "fit_backfill"]
