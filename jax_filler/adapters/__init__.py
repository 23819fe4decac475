"""Adapters for a model, weights, predictions or a graph that you already have.

The `from_*` functions return `(model, params)`, which the methods accept in place of a built-in
model, and the `graph_from_*` functions return a `jraph.GraphsTuple`. A framework is imported only
when its adapter is called. See `docs/reference/adapters.md`.

A *site* is a layer that aggregates over neighbours. Naming sites, through `sites` or `site`, is
needed only for FILLER and the Aggregation Buffer, which correct their outputs. A model without any
site also attaches, and `harden` and `fit_backfill` need none.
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
