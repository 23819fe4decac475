"""Measures how a model's test score changes as the graph's edges shift.

`scenarios.py` draws the shifted graphs, `groups.py` selects the nodes to score, and `scoring.py`
runs the predictors. `evaluate` combines them into a table.
"""

from jax_filler.evaluation.evaluator import evaluate
from jax_filler.evaluation.groups import GROUPS
from jax_filler.evaluation.scenarios import LEVELS, Stage, stage

__all__ = ["GROUPS", "LEVELS", "Stage", "evaluate", "stage"]
