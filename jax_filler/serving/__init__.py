"""Scoring nodes of a graph that keeps changing, and telling when it has changed too much."""

from jax_filler.serving.drifting import Drift, drift
from jax_filler.serving.predictor import Predictor

__all__ = ["Drift", "Predictor", "drift"]
