"""From settings to the model, the graph and each seed's split and shift."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_filler import datasets, models
from jax_filler.datasets import Dataset, FeatureTransform
from jax_filler.datasets.protocol import fit_preprocessing
from jax_filler.errors import InputError
from jax_filler.evaluation import Stage, stage
from jax_filler.evaluation.groups import NodeTraits
from jax_filler.evaluation.scenarios import arrivals
from jax_filler.experiment.keys import seed_key
from jax_filler.experiment.methods import METHODS
from jax_filler.experiment.settings import Settings
from jax_filler.graph import Graph, Split, prepare
from jax_filler.heads import Multiclass, choose_head
from jax_filler.heads.classes import for_classes
from jax_filler.heads.masks import nodes_owning
from jax_filler.ops import SparseMatrix
from jax_filler.training import make_task

# The buffer's authors define these backbones differently from the FILLER paper.
_BUFFER_FORMS: dict[str, dict[str, Any]] = {
    "sage": {"include_self": True},
    "gin": {"mlp_depth": 1, "epsilon": 1.0, "train_epsilon": False},
    "sgc": {"separate_linear": True},
}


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


def _class_weights(text: str | None) -> Any:
    try:
        return (
            text if text in (None, "balanced") else [float(part) for part in str(text).split(",")]
        )
    except ValueError:
        raise InputError(
            f"--class-weights must be balanced, or numbers as in 1,4; not {text!r}."
        ) from None


class Setup:
    """A dataset under a protocol."""

    def __init__(self, settings: Settings, dataset: Dataset, backend: str = "auto") -> None:
        self.settings, self.backend = settings, backend
        self.kept_backends: dict[str, str] = {}  # of the run that this one resumes
        self.dataset = (
            datasets.largest_component(dataset) if settings.largest_component else dataset
        )
        labels, self._width = self.dataset.labels, dataset.num_classes
        if dataset.task == "link":
            labels, self._width = (
                datasets.link_split(self.dataset.graph, 0)[0],
                (64, *settings.hidden)[-1],
            )
        self.task_options: dict[str, Any] = {
            "task": settings.task
            if dataset.labels.ndim == 1 and dataset.task != "link"
            else dataset.task,
            "metric": settings.metric,
            "class_weights": _class_weights(settings.class_weights),
        }
        self.head, self.labels = choose_head(
            labels, len(self.dataset.labels), self._width, **self.task_options
        )
        self.model = self.model_of(settings.model)
        if settings.weight_column and not self.model.uses_weights:
            raise InputError(
                f"--model {settings.model} cannot use weights. Leave out --weight-column."
            )
        for name in settings.methods:
            if METHODS[name].needs_classes:
                for_classes(self.head, name)
        if settings.split == "own" and not dataset.own_splits and self.head.is_by_node:
            raise InputError(f"{dataset.name} has no split of its own. Use --split stratified.")

    def model_of(self, architecture: str) -> models.GNN:
        return build_model(self.settings, self._width, architecture)

    @property
    def name(self) -> str:
        """As the results name the dataset. Made-up features never pass for the real ones."""
        name = self.settings.preset or self.dataset.name
        return f"{name}-stand-in" if self.dataset.stand_in else name

    @functools.cached_property
    def transform(self) -> FeatureTransform:
        dataset = self.dataset
        past = None if dataset.arrival is None else dataset.split.train
        return FeatureTransform.fit(self.settings.features, np.asarray(dataset.graph.nodes), past)

    @functools.cached_property
    def graph(self) -> Graph:
        graph = self.dataset.graph
        graph = graph._replace(nodes=self.transform(np.asarray(graph.nodes)))
        kept, weighted = self.kept_backends, graph.edges is not None
        prepared = prepare(graph, backend="segment" if kept else self.backend, weights=weighted)
        if not kept:
            return prepared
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
        return NodeTraits.of(self.graph, self.labels if isinstance(self.head, Multiclass) else None)

    def trial(self, seed: int) -> Trial:
        split, transform = self.split(seed), self.transform
        graph = self.head.messages(self.graph, self.labels, ~split.train)
        if self.dataset.arrival is not None:
            drawn = arrivals(graph, self.dataset.arrival, key=seed_key(seed, "shift"))
            return Trial(seed, split, drawn, transform)
        test = nodes_owning(self.head, self.labels, split.test, graph.num_nodes)
        draw = functools.partial(
            stage, self.settings.scenario, test=test, key=seed_key(seed, "shift")
        )
        drawn = draw(graph)
        if self.settings.scenario == "new-nodes" and (refit := self._refitted(~drawn.scored)):
            transform, features = refit, np.asarray(self.dataset.graph.nodes)
            drawn = draw(dataclasses.replace(graph, nodes=jnp.asarray(transform(features))))
        return Trial(seed, split, drawn, transform)

    def _refitted(self, seen: np.ndarray) -> FeatureTransform | None:
        """Not even the features' scales may know of the new nodes. None if they have none."""
        refitted = fit_preprocessing(self.dataset, self.settings.features, seen)
        return refitted if refitted.kind == "standardise" else None

    def check(self) -> None:
        """Raises for what the first seed's training would."""
        trial = self.trial(0)
        make_task(
            trial.stage.training_graph, self.labels, trial.split, (), None, self.head, self._width
        )

    def split(self, seed: int) -> Split:
        kind, labels = self.settings.split, self.dataset.labels
        if not self.head.is_by_node:
            return datasets.link_split(self.dataset.graph, seed)[1]
        if kind == "own":
            splits = self.dataset.own_splits[: self.settings.own_splits]
            return splits[seed % len(splits)]
        if kind == "citation":
            return datasets.per_class_split(labels, seed, validation=500, test=1000)
        if kind == "per-class":
            return datasets.per_class_split(labels, seed)
        return datasets.stratified_split(labels, seed)
