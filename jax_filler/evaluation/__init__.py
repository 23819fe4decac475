"""Scores under edge shifts: scenarios, node groups and statistics."""

from jax_filler.evaluation.evaluator import evaluate
from jax_filler.evaluation.groups import GROUPS
from jax_filler.evaluation.scenarios import LEVELS, Stage, stage

__all__ = ["GROUPS", "LEVELS", "Stage", "evaluate", "stage"]
