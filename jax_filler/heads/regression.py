"""The head for regression, in which each node has one number to predict, or several."""

import dataclasses
from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.heads.head import Head, as_table, masked_mean
from jax_filler.ops.host import Array
from jax_filler.params import with_settings
from jax_filler.params.layout import UNITS
from jax_filler.support import sets

# Larger labels could overflow, since a score squares them in float32.
_LARGEST = 1e15
# The `offset` and the `scale` of the training labels, each `[targets]`.
Units = Mapping[str, ArrayLike]


@dataclasses.dataclass(frozen=True)
class Regression(Head):
    """Outputs are in the labels' units. Labels are `[nodes, targets]`, and NaN if unknown.

    The loss is the mean squared error, after each target is divided by its standard deviation on
    the training nodes.
    """

    name = "regression"
    metrics = ("r2", "rmse", "mae")
    forms = ("values",)

    def checked(self, labels: ArrayLike, num_nodes: int) -> np.ndarray:
        table = as_table(labels, num_nodes, "a number, or a row of them,")
        if (wrong := abs(table) > _LARGEST).any():
            node, column = np.argwhere(wrong)[0]
            raise InputError(
                f"Target {column} of node {node} is {table[node, column]:g}, beyond {_LARGEST:g}. "
                "Use a larger unit, and NaN for what is unknown."
            )
        return table

    def statistics(self, targets: np.ndarray, train: np.ndarray, graph: Graph, width: int) -> Units:
        """Returns each target's training mean as `offset`, and standard deviation as `scale`."""
        if (missing := np.isnan(targets[train]).all(axis=0)).any():
            raise InputError(f"No training node has a value for target {missing.argmax()}.")
        spread = np.nanstd(targets[train], axis=0, dtype=np.float64)
        offset = self.constant(targets[train], width)
        return {"offset": np.float32(offset), "scale": np.float32(np.where(spread > 0, spread, 1))}

    def units(self, statistics: object) -> dict[str, object]:
        return {UNITS: with_settings(cast(Units, statistics))}

    def sameness(self, targets: np.ndarray) -> str | None:
        for column, values in enumerate(targets.T):
            if len(sets.distinct(values[~np.isnan(values)])) == 1:
                return f"has one value only for target {column}"
        return None

    def ideal(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.nan_to_num(targets)

    def constant(self, targets: np.ndarray, width: int) -> np.ndarray:
        return np.asarray(np.nanmean(targets, axis=0, dtype=np.float64))

    def loss(self, outputs: Array, targets: Array, mask: Array, statistics: Units) -> jax.Array:
        errors = (outputs - jnp.nan_to_num(targets)) / statistics["scale"]
        return masked_mean(errors**2, mask[:, None] & ~jnp.isnan(targets))

    def divergence(
        self, first: Array, second: Array, mask: Array, statistics: Units | None = None
    ) -> jax.Array:
        scale = 1 if statistics is None else jax.lax.stop_gradient(statistics["scale"])
        return super().divergence(first / scale, second / scale, mask)

    def for_users(self, outputs: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (targets[:, 0], outputs[:, 0]) if targets.shape[1] == 1 else (targets, outputs)
