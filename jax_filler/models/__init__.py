"""The built-in models, as Flax Linen modules."""

from jax_filler.models.architectures import ARCHITECTURES, GAT, GCN, GIN, MLP, SAGE, SGC
from jax_filler.models.base import GNN

__all__ = ["ARCHITECTURES", "GAT", "GCN", "GIN", "GNN", "MLP", "SAGE", "SGC"]
