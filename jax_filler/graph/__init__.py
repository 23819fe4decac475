"""The graph that models run on, and the functions that check, change, sample and partition it.

Start at `graph.py`, which defines `Graph` and the words that the other files use. `prepare` makes a
`Graph` from a `jraph.GraphsTuple`, `drop_edges` and `add_edges` change its edges, and `partition`
divides it among devices.
"""

from jax_filler.graph.block import Block
from jax_filler.graph.features import Features
from jax_filler.graph.graph import Graph, GraphLike
from jax_filler.graph.marks import with_schema
from jax_filler.graph.partitioning import Partitioned, partition
from jax_filler.graph.past import past_only, sees_only_the_past
from jax_filler.graph.preparation import prepare
from jax_filler.graph.programs import takes_graphs
from jax_filler.graph.sharding import replicate
from jax_filler.graph.shifts import drop_edges, thin_edges
from jax_filler.graph.split import Split
from jax_filler.graph.stream import StreamLike, samples_streams
from jax_filler.graph.wrong_edges import add_edges

__all__ = [
    "Block",
    "Features",
    "Graph",
    "GraphLike",
    "Partitioned",
    "Split",
    "StreamLike",
    "add_edges",
    "drop_edges",
    "partition",
    "past_only",
    "prepare",
    "replicate",
    "samples_streams",
    "sees_only_the_past",
    "takes_graphs",
    "thin_edges",
    "with_schema",
]
