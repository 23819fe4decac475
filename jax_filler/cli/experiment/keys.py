"""Derives an experiment's random keys from its seed numbers."""

from collections.abc import Sequence

import jax
import numpy as np

_KEY_USES = ("shift", "train", "method")


def seed_key(seeds: int | Sequence[int], use: str) -> jax.Array:
    """Returns the key of a seed, or a batch of keys for several seeds.

    `use` is `"shift"`, `"train"` or `"method"`. A key depends only on its seed and its use, so a
    result does not depend on which other seeds or methods run.
    """
    words = [
        np.random.SeedSequence([seed, _KEY_USES.index(use)]).generate_state(2)
        for seed in np.ravel(seeds)
    ]
    data = jax.device_put(np.reshape(words, (*np.shape(seeds), 2)))
    return jax.random.wrap_key_data(data, impl="threefry2x32")
