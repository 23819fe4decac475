"""The methods that the Aggregation Buffer's paper compares with.

DropEdge, DropNode and DropMessage train a model from fresh weights. TUNEUP, GLNN and GraphPatcher
start from a trained one. All use the same training loop as `train`, and take its options. See
`docs/reference/baselines.md`.
"""

from jax_filler.baselines.dropping import train_dropedge, train_dropmessage, train_dropnode
from jax_filler.baselines.glnn import train_glnn
from jax_filler.baselines.graphpatcher import fit_graphpatcher
from jax_filler.baselines.tuneup import train_tuneup

__all__ = [
    "fit_graphpatcher",
    "train_dropedge",
    "train_dropmessage",
    "train_dropnode",
    "train_glnn",
    "train_tuneup",
]
