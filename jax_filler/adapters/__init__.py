"""Hardening a model, weights or a graph that you already have. See `docs/own-models.md`.

A framework is imported only when its adapter is called.
"""

from jax_filler.adapters.attached import AttachedModel
from jax_filler.adapters.equinox import from_equinox
from jax_filler.adapters.functions import from_apply, from_layers
from jax_filler.adapters.graphs import graph_from_networkx, graph_from_pyg, graph_from_scipy
from jax_filler.adapters.haiku import from_haiku
from jax_filler.adapters.linen import from_linen
from jax_filler.adapters.marks import site
from jax_filler.adapters.nnx import from_nnx
from jax_filler.adapters.outputs import from_lightgcn, from_outputs
from jax_filler.adapters.pyg import from_pyg

__all__ = [
    "AttachedModel",
    "from_apply",
    "from_equinox",
    "from_haiku",
    "from_layers",
    "from_lightgcn",
    "from_linen",
    "from_nnx",
    "from_outputs",
    "from_pyg",
    "graph_from_networkx",
    "graph_from_pyg",
    "graph_from_scipy",
    "site",
]
