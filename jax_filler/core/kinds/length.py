"""What `harden` added for users and items in files up to version 3. Nothing fits it now.

`FoldIn` has taken its place.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.graph import Graph
from jax_filler.params import Arrays


class Length(Kind):
    """The correction that rescales an item's embedding towards the norm `length`.

        rescaled = (1 - w) embedding + w length embedding / |embedding|
        w = half_degree / (half_degree + degree)

    An item without edges thus gets exactly that norm. With a table, `w` is 1 for every item that
    the table lacks. Users are never changed, and a `length` of 0 changes nothing.
    """

    name, at_output, is_fitted_last = "length", True, True
    settings = ("length", "half_degree")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        graph, (length, half) = site.graph, lax.stop_gradient([arrays[s] for s in self.settings])
        share = half / (half + graph.own(graph.degree)) if site.unread is None else 1
        share = jnp.where(graph.own(graph.kinds(self.name)) & (length > 0), share, 0)
        squares = (value**2).sum(axis=1)
        stretch = length * lax.rsqrt(jnp.where(squares > 0, squares, 1))
        return value * (1 - share + share * stretch)[:, None]

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        return arrays.keys() == set(self.settings)

    def describe(self, arrays: Arrays) -> str:
        return f"cold items at length {', '.join(f'{v:.3g}' for v in np.unique(arrays['length']))}"


def student_offsets(arrays: Arrays, graph: Graph) -> jax.Array:
    """Returns `[senders, width]`: what such a file's backfill adds to its student, for items."""
    if "item_bias" not in arrays:
        return jnp.zeros((graph.degree.shape[0], 1))
    return graph.kinds("backfill")[:, None] * arrays["item_bias"]
