"""The Aggregation Buffer's block (Lee et al., 2025), which the authors call `g_B`.

`jax_filler.methods.buffer` trains it under DropEdge.
"""

import jax
import jax.numpy as jnp

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.params import Arrays


class Buffer(Kind):
    """The correction that adds a linear map of all layer inputs so far to an aggregation.

        z_l = AGG(H_l, A) + (D + I)^-1 ([H_0, ..., H_l] W_l + b_l)

    `D` holds the degrees, so the term is largest for nodes with few edges. The arrays are `bias`,
    and `kernel_0` to `kernel_l`, which are the blocks of `W_l` that multiply `H_0` to `H_l`.
    """

    name = "buffer"

    def apply(
        self, arrays: Arrays, site: Site, value: jax.Array, first: jax.Array | None = None
    ) -> jax.Array:
        """Adds the block to `value`. `first` is `of_first_input`'s result, if already computed."""
        graph, term = site.graph, of_first_input(arrays, site) if first is None else first
        # A sum of products is the product of the concatenation, without building it.
        for position, h in enumerate(site.inputs[1:], 1):
            term = term + graph.receiver_linear(h, arrays[f"kernel_{position}"])
        return value + (1 / (1 + graph.own(graph.degree)))[:, None] * term

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        return {name: jnp.shape(array) for name, array in arrays.items()} == block_shapes(site)

    def describe(self, arrays: Arrays) -> str:
        return "Aggregation Buffer"


def of_first_input(arrays: Arrays, site: Site) -> jax.Array:
    """Returns `H_0 W + b`, the part of a layer's block that reads the first layer's input."""
    return site.graph.receiver_linear(site.inputs[0], arrays["kernel_0"]) + arrays["bias"]


def block_shapes(site: SiteShape) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of the block's arrays at this site."""
    kernels = {f"kernel_{k}": (width, site.width) for k, width in enumerate(site.input_widths)}
    return {"bias": (site.width,), **kernels}
