"""FILLER's correction: a linear term in each aggregation, which grows as edges go missing.

`jax_filler.methods.filler` fits its kernel by least squares.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.graph import Graph
from jax_filler.params import Arrays

_OPTIONAL = {"degree_weight", "mean_degree"}


class Filler(Kind):
    """The correction that adds `scale(A) H W` to an aggregation: the paper's ER-Advanced layer.

    The paper writes it as `z = AGG(H, A) + h_D(H W, A)`, where `h_D` multiplies by the scale. The
    arrays are `kernel [width, outputs]`, which is `W`, and the scalar `exponent`. The local version
    also has a `degree_weight`, and `pin_mean_degree` adds a `mean_degree`.
    """

    name = "filler"
    settings = ("exponent", "degree_weight", "mean_degree")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        return value + scale(arrays, site.graph) * site.graph.receiver_linear(
            site.h, arrays["kernel"]
        )

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        shapes = {name: jnp.shape(arrays[name]) for name in arrays.keys() - _OPTIONAL}
        return shapes == {"kernel": (site.input_widths[-1], site.width), "exponent": ()}

    def describe(self, arrays: Arrays) -> str:
        return "filler-local" if "degree_weight" in arrays else "filler"

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, "kernel": strength * arrays["kernel"]}

    def as_kernel(self, arrays: Arrays, graph: Graph) -> jax.Array | None:
        factor = scale(arrays, graph)
        return None if factor.ndim else factor * arrays["kernel"]


def scale(arrays: Arrays, graph: Graph) -> jax.Array:
    """Returns the factor on `H W`: a scalar, or `[receivers, 1]` for the local version.

        the paper's:  (1 + mean_degree)^-exponent, which is (|V| / sum of (A + I))^exponent
        local:        (1 + degree_weight mean_degree degree)^-exponent

    `mean_degree` is the graph's, unless the arrays hold a pinned one.
    """
    degree = lax.stop_gradient(arrays.get("mean_degree", graph.mean_degree))
    if "degree_weight" in arrays:
        degree = lax.stop_gradient(arrays["degree_weight"]) * degree * graph.degree
    factor = (1 + degree) ** -lax.stop_gradient(arrays["exponent"])
    return factor if factor.ndim == 0 else graph.own(factor)[:, None]
