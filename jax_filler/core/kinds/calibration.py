"""The calibration that `harden` added to models in files up to version 3. Nothing fits it now.

logits = exp(a + b w) logits + c + d w        w = k / (k + degree)
"""

import jax
import jax.numpy as jnp

from jax_filler.core.contract import Kind, Site, SiteShape
from jax_filler.params import Arrays


class Calibration(Kind):
    """`half_degree` is `k`, `log_scale` is `[a, b]`, and `bias` is `[c, d]`.

    With `keeps_level`, as for a softmax, outputs that were log-probabilities stay so.
    """

    name = "calibration"
    at_output = is_fitted_last = True
    settings = ("half_degree", "keeps_level")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        arrays = jax.lax.stop_gradient(arrays)
        half, (a, b), (c, d) = arrays["half_degree"], arrays["log_scale"], arrays["bias"]
        share = (half / (half + site.graph.own(site.graph.degree)))[:, None]
        moved = jnp.exp(a + b * share) * value + (c + d * share)
        before, after = (jax.nn.logsumexp(logits, 1, keepdims=True) for logits in (value, moved))
        moved += arrays["keeps_level"] * (before - after)
        return jnp.where(site.graph.node_mask[:, None], moved, value)

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        shapes = {name: jnp.shape(array) for name, array in arrays.items()}
        return shapes == dict.fromkeys(self.settings, ()) | {
            "log_scale": (2,),
            "bias": (2, site.width),
        }

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, **{name: strength * arrays[name] for name in ("log_scale", "bias")}}
