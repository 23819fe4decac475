"""Mini-batch training with neighbour sampling.

Users pass a `NeighborSampling` as the option `batching`. `optimise` then wraps the objective in
`Batched`, which shuffles the nodes, draws each batch's neighbourhood and computes the original loss
on it, all inside the compiled loop. The sampling itself is in `jax_filler.graph.sampling`.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, Literal, Protocol, Self, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh

from jax_filler.core import LayeredModel, Params
from jax_filler.core.blocks import check_layered, in_blocks
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.graph.sampling import Neighbours, Sample, Sampler
from jax_filler.graph.sharding import SPLIT, WHOLE, sum_over_devices
from jax_filler.heads import Head
from jax_filler.ops.bits import named_key
from jax_filler.params import base_weights
from jax_filler.training.data import TrainingData
from jax_filler.training.loop import Gradient, Metrics, Objective
from jax_filler.training.placement import Placement
from jax_filler.training.seeds import take_training_data

# A second, smaller shape is compiled only where it leaves out this many rows of padding.
_WORTH_A_SHAPE = 8192
_TRIAL_BATCHES, _SPARE_ROOM = 3, 1.05


class _AnyDepth(tuple[int, ...]):
    """Marks the default fan-out, which is cut short or repeats its last number to suit a model."""


@dataclasses.dataclass(frozen=True)
class NeighborSampling:
    """Trains on batches of nodes, each with a random part of its neighbourhood.

    Neighbours are drawn uniformly and without replacement, anew for each layer and step. Each drawn
    neighbour is weighted by `degree / drawn`, to make up for those that were left out. Validation
    uses all edges.

    Attributes:
        fanout: the most neighbours that a node draws, for each layer that reads the graph. The
            first number is for the nodes of the batch, the second for their neighbours, and so on.
            The default, 15, 10 and then 5, suits any number of layers.
        batch_size: the most nodes in a batch. An epoch's nodes are spread evenly over its batches.

    Example:
        >>> sampling = jf.NeighborSampling(fanout=(10, 5), batch_size=64)
        >>> problem = graph, data.labels, data.split
        >>> params, _ = jf.train(model, *problem, key=key, batching=sampling, max_epochs=2)
    """

    fanout: Sequence[int] = _AnyDepth((15, 10, 5))
    batch_size: int = 1024

    def __post_init__(self) -> None:
        if not (isinstance(self.fanout, Sequence) and all(map(_is_count, self.fanout))):
            raise InputError(
                "fanout must list a whole number of 1 or more for each layer, as in (15, 10, 5), "
                f"but is {self.fanout!r}."
            )
        if not _is_count(self.batch_size):
            raise InputError(
                f"batch_size must be a whole number of 1 or more, but is {self.batch_size!r}."
            )
        if not isinstance(self.fanout, _AnyDepth):
            object.__setattr__(self, "fanout", tuple(int(links) for links in self.fanout))
        object.__setattr__(self, "batch_size", int(self.batch_size))

    def by_hop(self, reads_graph: Sequence[bool]) -> tuple[int, ...]:
        """Returns each layer's fan-out, last layer first. A layer that reads no graph gets 0."""
        depth = sum(reads_graph)
        if depth not in (0, len(self.fanout)) and not isinstance(self.fanout, _AnyDepth):
            raise InputError(
                f"The model has {depth} layers that read the graph, but the fan-out "
                f"{self.fanout} has {len(self.fanout)} numbers. Give one for each."
            )
        numbers = itertools.chain(self.fanout, itertools.cycle(self.fanout[-1:]))
        return tuple(next(numbers) if reads else 0 for reads in reversed(reads_graph))


@runtime_checkable
class Batchable(Protocol):
    """What sampling reads of a `ModelObjective`, whose module imports this one."""

    @property
    def batches_over(self) -> Literal["train", "all"] | None: ...
    @property
    def model(self) -> LayeredModel: ...
    @property
    def head(self) -> Head: ...

    def init(self, data: TrainingData, key: jax.Array) -> optax.Params: ...

    def merge(self, weights: optax.Params, params: Params) -> Params: ...


def with_neighbours(data: TrainingData, objective: Objective, batching: object) -> TrainingData:
    """Returns `data` with the neighbour lists to sample from, or raises if it cannot be sampled.

    Sampling needs a `ModelObjective` that sets `batches_over`, a task on nodes, a model that is a
    stack of layers, and one graph for all seeds.
    """
    if not isinstance(batching, NeighborSampling):
        raise InputError(f"batching must be a NeighborSampling or None, but is {batching!r}.")
    if not (
        isinstance(objective, Batchable) and objective.batches_over and objective.head.is_by_node
    ):
        raise InputError(
            f"This loss of {type(objective).__name__.lstrip('_')} needs the whole graph, so it "
            "cannot train on sampled batches. Train it without batching."
        )
    if data.variation is not None:
        raise InputError("Sampled batches need one graph for all seeds. Train them in turn.")
    check_layered(objective.model, "Neighbour sampling")
    return data._replace(neighbours=Neighbours.of(data.graph))


@dataclasses.dataclass(frozen=True)
class Batched(Objective[TrainingData]):
    """Wraps a `ModelObjective`, so that its loss sees a sampled subgraph in place of the graph.

    Compiled shapes are fixed, so a sample is padded to a number of nodes for each hop, which is the
    sampler's `room`. The worst case can be far above the usual one. The step may therefore be
    compiled for two sizes, and then takes the smaller whenever the sample fits into it.

    Attributes:
        objective: the original objective. Its model is wrapped by `in_blocks`, so that validation
            on the whole graph computes a block of nodes at a time.
        steps: the number of batches in an epoch.
        batch_size: the length of a batch, padding included.
        sampler: a sampler with room for any batch, or for any device's part of one.
        snug: a sampler with room for most batches and far less padding, if that is worth having.
        mesh: the devices that share each batch, or None.
    """

    objective: Objective
    steps: int
    batch_size: int
    sampler: Sampler
    snug: Sampler | None
    mesh: Mesh | None

    @classmethod
    def of(
        cls,
        objective: Any,
        sampling: NeighborSampling,
        data: TrainingData,
        key: jax.Array,
        placement: Placement,
    ) -> Self:
        """Wraps `objective` with shapes that suit one seed, or a group that runs at once.

        The shapes are chosen on the host, for the seed that has the most nodes to train on.
        """
        mesh, vmapped = placement.batches, key.size > placement.lanes
        fanout = sampling.by_hop(
            _reads_graph(objective, take_training_data(data, 0) if key.ndim else data)
        )
        members = max(map(np.flatnonzero, np.atleast_2d(_members(objective, data))), key=len)
        count, parts = len(members), 1 if mesh is None else mesh.size
        steps = math.ceil(count / sampling.batch_size)
        part = math.ceil(count / (steps * parts))
        sampler = Sampler.of(data.graph, data.neighbours, fanout, part)
        # Under `vmap`, a choice between two shapes would compute both.
        snug = None if vmapped else _snug(sampler, data, members, part)
        objective = dataclasses.replace(objective, model=in_blocks(objective.model, data.graph))
        return cls(objective, steps, part * parts, sampler, snug, mesh)

    @property
    def stop_on(self) -> str:  # type: ignore[override]
        return self.objective.stop_on

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self.objective.higher_is_better

    def init(self, data: TrainingData, key: jax.Array) -> optax.Params:
        return self.objective.init(data, key)

    def validate(self, weights: optax.Params, data: TrainingData) -> Metrics:
        return self.objective.validate(weights, data)

    def batches(self, data: TrainingData, key: jax.Array) -> jax.Array:
        """Returns the shuffled nodes as `[steps, batch_size]`. A short batch ends in -1."""
        members = _members(cast(Batchable, self.objective), data)
        nodes = jnp.where(members, jnp.arange(len(members), dtype=jnp.int32), -1)
        *_, nodes = lax.sort((~members, jax.random.bits(key, nodes.shape), nodes), num_keys=2)
        size = self.steps * self.batch_size
        nodes = jnp.pad(nodes, (0, max(size - len(nodes), 0)), constant_values=-1)[:size]
        return nodes.reshape(self.batch_size, self.steps).T

    def batch_loss(
        self, weights: optax.Params, data: TrainingData, batch: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        sample, _ = _draw(self.sampler, data, batch, key)
        return self._loss_on(weights, data, batch, key, sample)

    def batch_gradient(
        self, weights: optax.Params, data: TrainingData, batch: jax.Array, key: jax.Array
    ) -> Gradient:
        """Returns a batch's loss and gradient. On a mesh, each device samples a part of it."""
        gradient: Callable[..., Gradient] = self._gradient_on_device
        if self.mesh is not None:
            specs = (WHOLE, WHOLE, SPLIT, WHOLE)
            gradient = jax.shard_map(gradient, mesh=self.mesh, in_specs=specs, out_specs=WHOLE)
        return gradient(weights, data, batch, key)

    def _gradient_on_device(
        self, weights: optax.Params, data: TrainingData, batch: jax.Array, key: jax.Array
    ) -> Gradient:
        """Differentiates on the smaller sample, unless that overflows on any of the devices."""
        with_full_room = functools.partial(super().batch_gradient, weights, data, batch, key)
        if self.snug is None:
            return with_full_room()
        sample, reached = _draw(self.snug, data, batch, key)
        overflows = sum_over_devices((reached > np.array(self.snug.room)).sum())
        gradient = jax.value_and_grad(self._loss_on, has_aux=True)
        # Both shapes hold the same draws, so the choice changes only the rounding.
        return lax.cond(
            overflows > 0, with_full_room, lambda: gradient(weights, data, batch, key, sample)
        )

    def _loss_on(
        self,
        weights: optax.Params,
        data: TrainingData,
        batch: jax.Array,
        key: jax.Array,
        sample: Sample,
    ) -> tuple[jax.Array, Metrics]:
        """Computes the original loss on the `sample`, with the labels and mask of the batch."""
        part = data._replace(
            graph=sample,
            labels=data.labels[batch],
            train=data.train[batch] & sample.node_mask,
        )
        return self.objective.loss(weights, part, key)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def _members(objective: Batchable, data: TrainingData) -> jax.Array:
    """Returns the mask of the nodes that an epoch's batches cover: the training nodes, or all."""
    return data.train if objective.batches_over == "train" else data.graph.node_mask


def _reads_graph(objective: Batchable, data: TrainingData) -> list[bool]:
    """Returns whether each of the model's layers reads the graph. The model is only traced."""
    reads: list[bool] = []

    def list_layers(data: TrainingData) -> None:
        params = objective.merge(objective.init(data, jax.random.key(0)), data.params)
        reads.extend(layer.reads_graph for layer in objective.model.layers(base_weights(params)))

    jax.eval_shape(list_layers, data)
    return reads


def _draw(
    sampler: Sampler, data: TrainingData, batch: jax.Array, key: jax.Array
) -> tuple[Sample, jax.Array]:
    """Returns the batch's sampled subgraph, and the number of nodes that each hop reached."""
    return sampler.sample(data.graph, data.neighbours, batch, named_key(key, "neighbours"))


def _snug(sampler: Sampler, data: TrainingData, nodes: np.ndarray, size: int) -> Sampler | None:
    """Returns a sampler sized by a few trial batches, or None if it would save little padding."""
    if sum(sampler.room) < _WORTH_A_SHAPE:
        return None
    rng = np.random.default_rng(0)
    trials = [rng.choice(nodes, size, replace=False) for _ in range(_TRIAL_BATCHES)]
    reached = np.max(
        [_reach(sampler, data.graph, data.neighbours, np.int32(batch)) for batch in trials], axis=0
    )
    # Sizes are rounded up coarsely, so that other splits of the graph mostly share the program.
    coarse = np.ceil(2 ** (np.ceil(8 * np.log2(_SPARE_ROOM * reached)) / 8))
    room = tuple(int(rows) for rows in np.minimum(coarse, sampler.room))
    saved = sum(sampler.room) - sum(room)
    return dataclasses.replace(sampler, room=room) if saved >= _WORTH_A_SHAPE else None


@functools.partial(jax.jit, static_argnums=0)
def _reach(sampler: Sampler, graph: Graph, neighbours: Neighbours, batch: jax.Array) -> jax.Array:
    """Returns the number of nodes that each hop reaches in one trial sample of `batch`."""
    return sampler.sample(graph, neighbours, batch, jax.random.key(0))[1]
