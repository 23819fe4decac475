"""Trains GraphPatcher's generator of virtual neighbours, while the model stays frozen.

Each step deletes direct neighbours from a batch of ego graphs, and then adds patches one by one.
After each patch, the model should predict what it does on a less corrupted ego graph.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.typing import ArrayLike

from jax_filler.baselines.graphpatcher.anchors import Anchors
from jax_filler.baselines.graphpatcher.ego import Capacity, EgoGraphs
from jax_filler.baselines.graphpatcher.model import PatchedModel
from jax_filler.core import LayeredModel, Params, list_sites
from jax_filler.errors import InputError, check_positive, check_rate
from jax_filler.graph import Graph, GraphLike, Split, prepare, sees_only_the_past, thin_edges
from jax_filler.heads.classes import for_classes
from jax_filler.ops.bits import as_key, named_key
from jax_filler.ops.hoist import hoist_invariants
from jax_filler.training import History, LoopOptions, Metrics, TrainingData
from jax_filler.training.data import check_seed_axis
from jax_filler.training.seeds import take_seeds
from jax_filler.training.supervised import ModelObjective

PATCHER_OPTIONS = LoopOptions(learning_rate=1e-4, weight_decay=5e-4, max_epochs=40, patience=20)
STEPS_PER_EPOCH = 10

# Beyond this, a single array of the generator's activations, or of a batch's slots, takes 1 GiB.
_MAX_ENTRIES = 2**28


@sees_only_the_past
def fit_graphpatcher(
    model: LayeredModel,
    params: Params,
    graph: GraphLike,
    labels: ArrayLike,
    split: Split,
    *,
    key: jax.Array,
    width: int = 1024,
    rates: Sequence[float] = (0.9, 0.6, 0.3),
    draws: int = 10,
    batch_size: int = 64,
    max_patches: int = 5,
    **options: Unpack[LoopOptions],
) -> tuple[PatchedModel, Params, History]:
    """Trains GraphPatcher (Ju et al., 2023), a generator of virtual neighbours, on a frozen model.

    Each generated neighbour is called a patch. The labels serve only to stop early and to choose
    the number of patches, both by the validation metric.

    Args:
        model: a built-in model that reads the graph.
        params: its trained weights, without corrections.
        graph: the training graph.
        labels: `[nodes]`, integer classes.
        split: boolean masks `[nodes]`, or `[seeds, nodes]`.
        key: one key, or a batch of them for `params` with a leading seed axis.
        width: the width of the generator's hidden layers.
        rates: the probabilities with which direct neighbours are deleted, in falling order.
            Patching starts from an ego graph corrupted at the first rate. Each patch aims at the
            model's predictions under the next rate, and the last at those on the intact graph.
        draws: how many corrupted ego graphs are drawn as targets for each patch but the last.
        batch_size: the number of ego graphs in a step.
        max_patches: the largest number of patches that a node may get.
        **options: see `LoopOptions`. An epoch is 10 steps. The default is AdamW with a learning
            rate of 0.0001 and a weight decay of 0.0005, for at most 40 epochs, with a patience of
            20.

    Returns:
        A model and its params, for `patched_model.apply(patched_params, graph)`, and a history that
            also has `patches`, the best number of patches in each epoch.

    Example:
        >>> small = dict(width=8, rates=[0.5], max_patches=1, max_epochs=1)
        >>> patched, weights, _ = jf.baselines.fit_graphpatcher(
        ...     model, params, graph, data.labels, data.split, key=key, **small
        ... )
    """
    graph, rates = prepare(graph), tuple(map(float, rates))
    if graph.is_divided:
        raise InputError(
            "GraphPatcher needs the whole graph, but this one is divided among devices."
        )
    _check_settings(rates, width=width, draws=draws, batch_size=batch_size, max_patches=max_patches)
    check_seed_axis(params, as_key(key).shape)
    _check_model(model, take_seeds(params, 0) if as_key(key).shape else params, graph)
    patched = PatchedModel(model, width, max_patches)
    objective = _Patching(
        model,
        patched,
        rates,
        draws,
        batch_size,
        _checked_capacity(graph, width, batch_size),
        int((np.asarray(split.validation) & np.asarray(graph.node_mask)).sum(axis=-1).max()),
    )
    options = PATCHER_OPTIONS | options
    if options.get("optimizer") is None:
        options["optimizer"] = _adamw(options["learning_rate"], options["weight_decay"])
    fitted, history = objective.fit(params, graph, labels, split, key, options)
    best = np.take_along_axis(history["patches"], history.best_epoch[..., None] - 1, axis=-1)
    return patched, {**fitted, "patches": jnp.asarray(best[..., 0])}, history


@dataclasses.dataclass(frozen=True)
class _Patching(ModelObjective):
    """GraphPatcher's objective. The weights are the generator's, and `data.params` stay frozen."""

    name = "graphpatcher"

    patched: PatchedModel
    rates: tuple[float, ...]
    draws: int
    batch_size: int
    capacity: Capacity
    validation_size: int

    def init(self, data: TrainingData, key: jax.Array) -> Params:
        for_classes(self.head, "GraphPatcher")
        return self.patched.init_generator(key, data.graph)

    def merge(self, weights: Params, params: Params | None) -> Params:
        return {"frozen": params, "generator": weights}

    def batches(self, data: TrainingData, key: jax.Array) -> jax.Array:
        """Draws an epoch's anchors, `[steps, batch_size]`, from the nodes that have a neighbour."""
        eligible = data.graph.degree > 0
        drawn = jax.random.randint(key, (STEPS_PER_EPOCH, self.batch_size), 0, eligible.sum())
        return jnp.flatnonzero(eligible, size=len(eligible))[drawn]

    def batch_loss(
        self, weights: Params, data: TrainingData, batch: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, Metrics]:
        """Returns the sum over patches of the mean divergence from that patch's targets."""
        egos = EgoGraphs.around(data.graph, batch, self.capacity)
        frozen, encoder = self.patched.activations(self.merge(weights, data.params), data.graph)

        def target(drawn: tuple[jax.Array, jax.Array]) -> jax.Array:
            return Anchors(egos.activations(frozen, egos.survivors(*drawn)), egos.anchors).output()

        # One entry for each target: the stage that aims at it, and its share of that stage's loss.
        counts = [self.draws] * (len(self.rates) - 1) + [1]
        stages = np.repeat(np.arange(len(counts)), counts)
        rates = jnp.asarray([*self.rates[1:], 0.0])[stages]
        keys = jax.random.split(named_key(key, "targets"), len(stages))
        targets = lax.map(hoist_invariants(target, (rates[0], keys[0])), (rates, keys))

        kept = egos.survivors(self.rates[0], named_key(key, "start"))
        start = egos.activations(frozen, kept), egos.activations(encoder, kept)
        logits = self.patched.patch(weights, *start, egos.anchors, len(self.rates))
        losses = jax.vmap(self.head.divergence, (0, 0, None))(
            targets, logits[stages], egos.complete
        )
        return (losses / np.asarray(counts)[stages]).sum(), {}

    def validate(self, weights: Params, data: TrainingData) -> Metrics:
        """Scores each number of patches on the validation nodes, and reports the best."""
        params = self.merge(weights, data.params)
        head, rows = self.head, data.validation_rows[: self.validation_size]
        nodes = jnp.maximum(rows, 0)
        labels, real = data.labels[nodes], rows >= 0
        by_count = self.patched.logits_by_count(params, data.graph, nodes)
        scores = jax.vmap(head.score, (0, None, None))(by_count, labels, real)
        best = (head.metric.sign * scores).argmax()
        metrics = {
            "validation_loss": head.loss(by_count[best], labels, real, data.statistics),
            head.metric.key: scores[best],
            "patches": best + 1.0,
        }
        if self.track_robustness is not None:
            thinned = thin_edges(data.graph, self.track_robustness, jax.random.key(0))
            shifted = self.patched.logits_by_count(params, thinned, nodes)[best]
            metrics["validation_robustness"] = head.divergence(by_count[best], shifted, real)
        return metrics


@functools.lru_cache(maxsize=16)
def _adamw(learning_rate: float, weight_decay: float) -> optax.GradientTransformation:
    """Returns the same optimiser object for the same settings, so `jit` does not compile again."""
    return optax.adamw(learning_rate, weight_decay=weight_decay)


def _check_settings(rates: tuple[float, ...], **sizes: int) -> None:
    for name, size in sizes.items():
        check_positive(name, size)
    check_rate("rates", np.asarray(rates))
    if not rates or any(milder >= rate for rate, milder in itertools.pairwise(rates)):
        raise InputError(f"rates must fall from the strongest to the mildest, but is {rates}.")


def _check_model(model: LayeredModel, params: Params, graph: Graph) -> None:
    if not hasattr(model, "layers"):
        raise InputError(
            "GraphPatcher runs a model layer by layer on ego graphs, so it needs a built-in one."
        )
    if params.get("corrections"):
        raise InputError("GraphPatcher patches a base model: pass `without_correction(params)`.")
    list_sites(model, params, graph)


def _checked_capacity(graph: Graph, width: int, batch_size: int) -> Capacity:
    """Returns the size of a batch, and refuses a graph that is weighted, edgeless or too large."""
    if graph.weights is not None:
        raise InputError("GraphPatcher's virtual neighbours have no weights. Leave the edges' out.")
    if not np.any(graph.links):
        raise InputError("GraphPatcher learns by deleting neighbours, but the graph has no edges.")
    capacity = Capacity.for_batches(graph, batch_size)
    entries = (graph.num_nodes + capacity.nodes) * max(width, batch_size)
    if max(entries, capacity.slots) > _MAX_ENTRIES:
        raise InputError(
            f"This graph is too large for GraphPatcher: it has {graph.num_nodes:,} nodes, and "
            f"{batch_size} ego graphs take up to {capacity.slots:,} edges. Lower width ({width}) "
            "or batch_size, or use a part of the graph."
        )
    return capacity
