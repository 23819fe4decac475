"""The built-in models, as Flax Linen modules, and the classes from which to make your own.

`base.py` has what they all share, `architectures.py` the models, and `layers.py` their layers.
`stored.py` has the model that stands for a table of another system's outputs.
"""

from jax_filler.models.architectures import (
    ARCHITECTURES,
    GAT,
    GCN,
    GIN,
    MLP,
    SAGE,
    SGC,
    register_model,
)
from jax_filler.models.base import GNN
from jax_filler.models.layers import GraphLayer

__all__ = [
    "ARCHITECTURES",
    "GAT",
    "GCN",
    "GIN",
    "GNN",
    "MLP",
    "SAGE",
    "SGC",
    "GraphLayer",
    "register_model",
]
