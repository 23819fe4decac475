"""Where the code of the buffer's authors trains otherwise than their paper says."""

from typing import Any

import jax
import jax.numpy as jnp

from jax_filler.core import Params
from jax_filler.graph import Graph
from jax_filler.ops import bits


def thin_each_slot(graph: Graph, rate: float, key: jax.Array) -> Graph:
    """DropEdge over directed edges and loops alike, after which every node gets one more loop.

    So a loop that survives counts twice, which it does here by being a link as well.
    """
    slots = jnp.arange(graph.index.nnz) if graph.slot_ids is None else graph.slot_ids
    survives = bits.survives(bits.position_bits(key, slots), rate)
    return graph.with_links((graph.links | graph.loops) & survives)


def layer_norms(params: Params) -> dict[str, Any]:
    """Those of a built-in model, by layer. They train along with the buffer."""
    return {name: layer["norm"] for name, layer in params["params"].items() if "norm" in layer}


def with_layer_norms(params: Params, norms: dict[str, Any]) -> Params:
    layers = {name: {**params["params"][name], "norm": norm} for name, norm in norms.items()}
    return {**params, "params": {**params["params"], **layers}}
