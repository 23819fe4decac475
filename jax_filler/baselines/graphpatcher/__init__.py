"""GraphPatcher (Ju et al., 2023), which generates virtual neighbours for a frozen model.

A *patch* is a generated node with a single edge, into the *anchor* node whose prediction it is to
improve. `model.py` has the generator, and `fit.py` trains it on the corrupted ego graphs of
`ego.py`. `anchors.py` runs a model with patches, and `rows.py` avoids repeated matrix products.
"""

from jax_filler.baselines.graphpatcher.fit import fit_graphpatcher

__all__ = ["fit_graphpatcher"]
