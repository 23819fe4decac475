"""GraphPatcher (Ju et al., 2023): generated neighbours for a frozen model."""

from jax_filler.baselines.graphpatcher.fit import fit_graphpatcher

__all__ = ["fit_graphpatcher"]
