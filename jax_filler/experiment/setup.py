"""From settings to the model, the graph and each seed's split and shift."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import datasets, models
from jax_filler.datasets import Dataset, FeatureTransform
from jax_filler.errors import InputError
from jax_filler.evaluation import Stage, stage
from jax_filler.evaluation.groups import NodeTraits
from jax_filler.experiment.settings import Settings
from jax_filler.graph import Graph, Split, prepare
from jax_filler.ops import SparseMatrix

# The buffer's authors define these backbones differently from the FILLER paper.
_BUFFER_FORMS: dict[str, dict[str, Any]] = {
    "sage": {"include_self": True},
    "gin": {"mlp_depth": 1, "epsilon": 1.0, "train_epsilon": False},
    "sgc": {"separate_linear": True},
}
_KEY_USES = ("shift", "train", "method")


class Trial(NamedTuple):
    """What all methods of one seed share."""

    seed: int
    split: Split
    stage: Stage
    transform: FeatureTransform


def build_model(settings: Settings, num_classes: int, architecture: str) -> models.GNN:
    """The architecture, with each of its fields that is also a setting."""
    kind = models.ARCHITECTURES[architecture]
    names = {field.name for field in dataclasses.fields(kind)}
    fields = {name: value for name, value in vars(settings).items() if name in names}
    form = _BUFFER_FORMS.get(architecture, {}) if settings.protocol == "buffer" else {}
    return kind(num_classes=num_classes, **fields, **form)


def seed_key(seeds: int | Sequence[int], use: str) -> jax.Array:
    """A key for each seed that depends on it alone, not on which other seeds or methods run."""
    words = [
        np.random.SeedSequence([seed, _KEY_USES.index(use)]).generate_state(2)
        for seed in np.ravel(seeds)
    ]
    data = jnp.asarray(np.reshape(words, (*np.shape(seeds), 2)))
    return jax.random.wrap_key_data(data, impl="threefry2x32")


class Setup:
    """A dataset under a protocol."""

    def __init__(self, settings: Settings, dataset: Dataset, backend: str = "auto") -> None:
        self.settings, self.backend = settings, backend
        self.kept_backends: dict[str, str] = {}  # of the run that this one resumes
        self.dataset = (
            datasets.largest_component(dataset) if settings.largest_component else dataset
        )
        self.labels = self.dataset.labels
        self.model = build_model(settings, dataset.num_classes, settings.model)
        if settings.split == "own" and not dataset.own_splits:
            raise InputError(f"{dataset.name} has no split of its own. Use --split stratified.")

    @property
    def name(self) -> str:
        """As the results name the dataset. Made-up features never pass for the real ones."""
        name = self.settings.preset or self.dataset.name
        return f"{name}-stand-in" if self.dataset.stand_in else name

    @functools.cached_property
    def transform(self) -> FeatureTransform:
        return FeatureTransform.fit(self.settings.features, np.asarray(self.dataset.graph.nodes))

    @functools.cached_property
    def graph(self) -> Graph:
        graph = self.dataset.graph
        graph = graph._replace(nodes=self.transform(np.asarray(graph.nodes)))
        if not (kept := self.kept_backends):
            return prepare(graph, backend=self.backend)
        prepared = prepare(graph, backend="segment")
        if isinstance(nodes := prepared.nodes, SparseMatrix):
            nodes = SparseMatrix(nodes.index.with_backend(kept["features"]), nodes.values)
        index = prepared.index.with_backend(kept["edges"])
        return dataclasses.replace(prepared, nodes=nodes, index=index)

    @property
    def backends(self) -> dict[str, str]:
        """What `auto` chose, for the graph and for sparse features."""
        nodes, chosen = self.graph.nodes, {"edges": self.graph.index.backend}
        return chosen | (
            {"features": nodes.index.backend} if isinstance(nodes, SparseMatrix) else {}
        )

    @functools.cached_property
    def traits(self) -> NodeTraits:
        return NodeTraits.of(self.graph, self.labels)

    def trial(self, seed: int) -> Trial:
        split, transform = self._split(seed), self.transform
        draw = functools.partial(
            stage, self.settings.scenario, test=np.asarray(split.test), key=seed_key(seed, "shift")
        )
        drawn = draw(self.graph)
        if self.settings.scenario == "new-nodes" and transform.mean is not None:
            # Not even the features' statistics may know of the new nodes.
            features = np.asarray(self.dataset.graph.nodes)
            transform = FeatureTransform.fit(transform.kind, features, rows=~drawn.scored)
            drawn = draw(dataclasses.replace(self.graph, nodes=jnp.asarray(transform(features))))
        return Trial(seed, split, drawn, transform)

    def _split(self, seed: int) -> Split:
        kind = self.settings.split
        if kind == "own":
            splits = self.dataset.own_splits[: self.settings.own_splits]
            return splits[seed % len(splits)]
        if kind == "citation":
            return datasets.per_class_split(self.labels, seed, validation=500, test=1000)
        if kind == "per-class":
            return datasets.per_class_split(self.labels, seed)
        return datasets.stratified_split(self.labels, seed)
