"""Dividing one graph among devices, so that none has to hold all of it.

`cutting` plans which device gets which nodes, and `layout` turns the plan into arrays on the host.
`parts` puts those on the devices, as the graph that compiled code computes on, and `index` gives it
sparse operations that exchange rows. `partitioned` has `partition` and the graph that it returns.

Other code needs none of this. It calls the methods of `Graph`, which the classes here override, and
decorates its computations with `takes_graphs`.
"""

from jax_filler.graph.partitioning.layout import CutOptions, Description, cut
from jax_filler.graph.partitioning.partitioned import Partitioned, partition

__all__ = ["CutOptions", "Description", "Partitioned", "cut", "partition"]
