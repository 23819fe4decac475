"""The least-squares solvers that FILLER adds to those of `jax_filler.linalg`.

A `Factor` is a layer's input `H`, prepared so that `H W = targets` can be solved for any targets.
`FeaturesFactor` wraps one for the first layer, whose input is the same in every iteration.
`_GradientFactor` solves by gradient descent, as the paper does for comparison.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jax_filler import linalg
from jax_filler.core import Site
from jax_filler.errors import InputError, check_choice
from jax_filler.graph import Features, Graph
from jax_filler.graph.features import column_squares, identity, keep_rows
from jax_filler.linalg import Factor, Solution
from jax_filler.linalg.factor import Ridge
from jax_filler.linalg.units import column_scales, scale_columns
from jax_filler.training import Metrics, Objective, Schedule, loop

SOLVERS = (*linalg.SOLVERS, "gradient")
OTHER_FEATURES = "`factor` must come from `factorise_features`, for these very nodes and features."
# The learning rate and the patience are the paper's. Early stopping watches the training loss.
_RATE, _PATIENCE, _MAX_EPOCHS = 0.01, 10, 1000


def factorise(h: Features, solver: str) -> Factor:
    """Prepares `h [nodes, width]` for least squares with one of the `SOLVERS`."""
    check_choice("solver", solver, SOLVERS)
    return _GradientFactor(h) if solver == "gradient" else linalg.factorise(h, solver)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FeaturesFactor(Factor):
    """The factorisation of a graph's node features, whose columns may be in very different units.

    Columns of an unusual magnitude are rescaled before they are factorised. Solutions are scaled
    back, so they apply to the features as they were given.

    Attributes:
        inner: the factor of the rescaled features.
        scales: `[features]`, what each column was multiplied by.
        identity: the features' shape and checksum, by which a fit detects a factor of other
            features.
        shape: the features' shape again, as a static value that can be checked while tracing.
    """

    inner: Factor
    scales: jax.Array
    identity: jax.Array
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, graph: Graph, solver: str) -> Self:
        h = keep_rows(graph.nodes, graph.node_mask)
        scales = column_scales(h)
        return cls(
            factorise(scale_columns(h, scales), solver),
            scales,
            identity(graph.nodes, graph.node_mask),
            h.shape,
        )

    def is_for(self, graph: Graph) -> jax.Array:
        """Returns whether the factor was made from this graph's nodes and features."""
        return (self.identity == identity(graph.nodes, graph.node_mask)).all()

    @property
    def solver(self) -> str:  # type: ignore[override]
        return self.inner.solver

    @property
    def rank(self) -> jax.Array | None:
        return self.inner.rank

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        scales = self.scales[:, None]
        found = self.inner.attempt(targets, ridge, None if guess is None else guess / scales)
        return found._replace(weights=scales * found.weights)


def checked_factor(factor: Factor | None, graph: Graph) -> FeaturesFactor | None:
    """Returns `factor`, or raises if it is not a `FeaturesFactor` of the features' shape."""
    if factor is None or (isinstance(factor, FeaturesFactor) and factor.shape == graph.nodes.shape):
        return factor
    raise InputError(OTHER_FEATURES)


def for_solver(site: Site) -> Site:
    """Returns the site as the fit runs it, and as `factorise_input` takes it.

    A divided graph always has padding. Zeroing those rows of a hidden input before the layer runs
    lets the layer and the solver share one array.
    """
    if not site.graph.is_divided or site.h is site.graph.nodes:
        return site
    return site._replace(inputs=(*site.inputs[:-1], keep_rows(site.h, site.graph.node_mask)))


def factorise_input(site: Site, solver: str, features: FeaturesFactor | None) -> Factor:
    """Factorises the rows of a layer's input that belong to nodes, or reuses `features`."""
    graph, h = site.graph, site.h
    if h is graph.nodes:
        return features or FeaturesFactor.of(graph, solver)
    return factorise(h if graph.is_divided else keep_rows(h, graph.node_mask), solver)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _GradientFactor(Factor):
    """Solves least squares with Adam, as in the paper's Appendix C. It factorises nothing.

    A solution counts as converged if early stopping ended it before the last epoch.
    """

    solver = "gradient"

    h: Features

    def attempt(self, targets: jax.Array, ridge: Ridge, guess: jax.Array | None) -> Solution:
        problem = _Problem(self.h, targets, ridge * column_squares(self.h).mean())
        schedule = Schedule(loop.adam(_RATE), _MAX_EPOCHS, _PATIENCE)
        run = _SquaredError(), schedule, problem, jax.random.key(0)  # nothing is drawn
        end = loop.advance(*run, loop.start(*run), _MAX_EPOCHS)
        return Solution(end.best_weights, end.epoch < _MAX_EPOCHS)


class _Problem(NamedTuple):
    """The ridge regression that minimises `|h W - targets|² + damping |W|²`."""

    h: Features
    targets: jax.Array
    damping: jax.Array


@dataclasses.dataclass(frozen=True)
class _SquaredError(Objective):
    """A `_Problem`'s error for each target entry, as an objective that starts from `W = 0`."""

    stop_on = "error"

    def init(self, data: _Problem, key: jax.Array) -> jax.Array:
        return jnp.zeros((data.h.shape[1], data.targets.shape[1]), data.targets.dtype)

    def loss(
        self, weights: jax.Array, data: _Problem, key: jax.Array | None
    ) -> tuple[jax.Array, Metrics]:
        error = ((data.h @ weights - data.targets) ** 2).sum() + data.damping * (weights**2).sum()
        return error / data.targets.size, {}

    def validate(self, weights: jax.Array, data: _Problem) -> Metrics:
        return {"error": self.loss(weights, data, None)[0]}
