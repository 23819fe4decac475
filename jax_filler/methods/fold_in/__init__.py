"""The fitted fold-in, by which `harden` gives embeddings to new users, items and other nodes.

Its equations are in `core.kinds.fold_in`. Here `side` describes one kind of node and fits its
regression, `validation` holds nodes out and scores them, `fit` chooses the weights, and `report`
prints what to expect. But for the students, it all runs in NumPy.
"""

from jax_filler.methods.fold_in.fit import fit_fold_in, repeat_fold_in
from jax_filler.methods.fold_in.report import FoldInReport

__all__ = ["FoldInReport", "fit_fold_in", "repeat_fold_in"]
