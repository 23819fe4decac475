"""The ways in which the code of the buffer's authors trains differently from their paper.

`fit_buffer` uses these pieces only with `recipe="authors"`.
"""

import jax
import jax.numpy as jnp

from jax_filler.core import Arrays, Params
from jax_filler.graph import Graph
from jax_filler.ops import bits


def thin_each_slot(graph: Graph, rate: float, key: jax.Array) -> Graph:
    """Applies DropEdge to each directed edge and self loop on its own, as the authors' code does.

    Their code then adds a self loop to every node again, so a loop that survived counts twice. Here
    such a loop is also marked as an ordinary edge, which has the same effect.
    """
    slots = jnp.arange(graph.index.nnz) if graph.slot_ids is None else graph.slot_ids
    survives = bits.survives(bits.position_bits(key, slots), rate)
    return graph.with_links((graph.links | graph.loops) & survives)


def layer_norms(params: Params) -> dict[str, Arrays]:
    """Returns a built-in model's LayerNorm weights by layer, to train along with the buffer."""
    return {name: layer["norm"] for name, layer in params["params"].items() if "norm" in layer}


def with_layer_norms(params: Params, norms: dict[str, Arrays]) -> Params:
    """Returns `params` with the LayerNorm weights of the layers in `norms` replaced."""
    layers = {name: {**params["params"][name], "norm": norm} for name, norm in norms.items()}
    return {**params, "params": {**params["params"], **layers}}
