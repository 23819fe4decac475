"""Scoring a few nodes of a graph that grows, from their neighbourhoods alone."""

from jax_filler.serving.predictor import Predictor

__all__ = ["Predictor"]
