"""Builds what an experiment runs on: the model, the prepared graph, and each seed's trial.

A `Setup` holds what all seeds share. A `Trial` holds one seed's split and its draw of the shift.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_filler import datasets, models
from jax_filler.cli.experiment.fingerprints import fingerprint
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.rows import code_of_methods, method_named
from jax_filler.cli.experiment.settings import Settings
from jax_filler.datasets import Dataset, FeatureTransform
from jax_filler.datasets.protocol import fit_preprocessing
from jax_filler.errors import InputError
from jax_filler.evaluation import Stage, stage
from jax_filler.evaluation.groups import NodeTraits
from jax_filler.evaluation.scenarios import as_arrived
from jax_filler.graph import Graph, Split, past_only, prepare
from jax_filler.heads import Multiclass, choose_head
from jax_filler.heads.classes import for_classes
from jax_filler.heads.masks import nodes_owning
from jax_filler.methods.harden.reference import FEWEST_ROWS

# The buffer's authors define these backbones differently from the FILLER paper.
_BUFFER_FORMS: dict[str, dict[str, bool | float]] = {
    "sage": {"include_self": True},
    "gin": {"mlp_depth": 1, "epsilon": 1.0, "train_epsilon": False},
    "sgc": {"separate_linear": True},
}
_EMBEDDING_WIDTH = 64  # for links, where no hidden layer gives one
_KEY_USES = ("shift", "train", "method")


class Seen(NamedTuple):
    """All the data that training and fitting may see.

    In a split by time, it has fewer nodes than the dataset, because the later ones are left out.
    """

    graph: Graph
    labels: np.ndarray
    split: Split


class Trial(NamedTuple):
    """What all methods of one seed share, so that their scores can be compared in pairs.

    Attributes:
        seed: the seed's number.
        split: the training, validation and test rows of the whole dataset.
        stage: this seed's draw of the scenario, which gives the test graph at each level.
        transform: the preprocessing of the features, which is saved with the models.
        seen: the graph, labels and split that training and fitting get.
    """

    seed: int
    split: Split
    stage: Stage
    transform: FeatureTransform
    seen: Seen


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


def build_model(settings: Settings, num_classes: int, architecture: str) -> models.GNN:
    """Builds the named architecture, and sets each of its fields that is also a setting."""
    kind = models.ARCHITECTURES[architecture]
    names = {field.name for field in dataclasses.fields(kind)}
    fields = {name: value for name, value in vars(settings).items() if name in names}
    if settings.protocol == "buffer":
        fields |= _BUFFER_FORMS.get(architecture, {})
    return kind(num_classes=num_classes, **fields)


def _class_weights(text: str | None) -> str | list[float] | None:
    """Parses `--class-weights` into None, `"balanced"`, or a list with a weight for each class."""
    try:
        return (
            text if text in (None, "balanced") else [float(part) for part in str(text).split(",")]
        )
    except ValueError:
        raise InputError(
            f"--class-weights must be balanced, or numbers as in 1,4; not {text!r}."
        ) from None


class Setup:
    """A dataset prepared under an experiment's settings, with the model and the task's head.

    Attributes:
        settings: the experiment's settings.
        loaded: the dataset as it was read, whose checksums the manifest records.
        dataset: the dataset to run on, cut to its largest component if the settings say so.
        notes: sentences to print before the run starts.
        prepare: the function that puts the graph on the devices, with the arguments of `prepare`.
            To replace it, do so before `graph` is first read.
        head: the task's head, with its loss and metric.
        labels: the labels, in the form that the head takes.
        model: the base model's architecture.
    """

    def __init__(self, settings: Settings, dataset: Dataset) -> None:
        self.settings, self.loaded = settings, dataset
        self.notes: list[str] = []
        self.prepare: Callable[..., Graph] = prepare
        self.dataset = (
            datasets.largest_component(dataset) if settings.largest_component else dataset
        )
        labels, width = self.dataset.labels, dataset.num_classes
        if dataset.task == "link":
            labels = datasets.link_split(self.dataset.graph, 0)[0]
            width = settings.hidden[-1] if settings.hidden else _EMBEDDING_WIDTH
        if settings.split == "own" and not dataset.own_splits and dataset.task != "link":
            raise InputError(f"{dataset.name} has no split of its own. Use --split 60-20-20.")
        metric, weights = settings.metric, _class_weights(settings.class_weights)
        if settings.protocol != "deploy" and labels.ndim == 1 and settings.task != "binary":
            metric = metric or "accuracy"  # as both papers report it
        self.head, self.labels = choose_head(
            labels, len(self.dataset.labels), width, dataset.task, metric, weights, self.split(0)
        )
        self.model = build_model(settings, width, settings.model)
        if settings.weight_column and not self.model.uses_weights:
            raise InputError(
                f"--model {settings.model} cannot use weights. Leave out --weight-column."
            )
        for name in settings.methods:
            if method_named(name).needs_classes:
                for_classes(self.head, name)
        if settings.wrong_edges == "aimed":
            for_classes(self.head, "--wrong-edges aimed")

    @functools.cached_property
    def too_few_for_auto(self) -> str | None:
        """A message if there are too few validation nodes for the method `auto`, and else None."""
        if (count := np.count_nonzero(self.split(0).validation)) >= FEWEST_ROWS:
            return None
        return f"The method auto needs {FEWEST_ROWS} validation nodes, but there are {count}."

    @property
    def name(self) -> str:
        """The dataset's name in the results, with `-stand-in` if the features are made up."""
        name = self.settings.preset or self.dataset.name
        return f"{name}-stand-in" if self.dataset.stand_in else name

    @functools.cached_property
    def transform(self) -> FeatureTransform:
        return fit_preprocessing(self.dataset, self.settings.features)

    @functools.cached_property
    def graph(self) -> Graph:
        """The whole graph with preprocessed features, prepared for the devices."""
        graph = self.dataset.graph
        graph = graph._replace(nodes=self.transform(graph.nodes))
        return self.prepare(graph, weights=graph.edges is not None)

    @functools.cached_property
    def code(self) -> dict[str, str]:
        """The fingerprint of the user's code behind each row; for `base`, of the architecture."""
        kind = models.ARCHITECTURES[self.settings.model]
        is_built_in = kind is getattr(models, self.settings.model.upper(), None)
        return {"base": "" if is_built_in else fingerprint(kind), **code_of_methods()}

    @functools.cached_property
    def traits(self) -> NodeTraits:
        """The properties of the nodes by which the test nodes are sorted into groups."""
        return NodeTraits.of(self.graph, self.labels if isinstance(self.head, Multiclass) else None)

    def trial(self, seed: int) -> Trial:
        """Draws a seed's split and shift, and works out what its training may see."""
        split, transform, key = self.split(seed), self.transform, seed_key(seed, "shift")
        arrival = self.dataset.arrival
        if arrival is not None and (drawn := as_arrived(self.graph, arrival > 0, key=key)):
            return Trial(seed, split, drawn, transform, self._past)
        graph = self.head.messages(self.graph, self.labels, ~split.train)
        test = nodes_owning(self.head, self.labels, split.test, graph.num_nodes)
        drawn = stage(self.settings.scenario, graph, test, key=key)
        if drawn.name == "new-nodes":  # Even the features' scales must not depend on the new nodes.
            transform = fit_preprocessing(self.dataset, self.settings.features, ~drawn.scored)
            if transform != self.transform:
                graph = graph.with_features(transform(self.dataset.graph.nodes))
                drawn = stage(drawn.name, graph, test, key=key)
        return Trial(seed, split, drawn, transform, Seen(drawn.training_graph, self.labels, split))

    @functools.cached_property
    def _past(self) -> Seen:
        """What training may see in a split by time, which is the same for every seed."""
        return Seen(*past_only(self.graph, self.labels, self.dataset.split))

    def split(self, seed: int) -> Split:
        """Returns a seed's split. The seeds take turns among a dataset's own splits."""
        kind, labels = self.settings.split, self.dataset.labels
        if self.dataset.task == "link":
            return datasets.link_split(self.dataset.graph, seed)[1]
        if kind == "own":
            splits = self.dataset.own_splits[: self.settings.own_splits]
            return splits[seed % len(splits)]
        if kind == "60-20-20":
            return datasets.stratified_split(labels, seed, train=0.6, validation=0.2)
        if kind == "citation":
            return datasets.per_class_split(labels, seed, validation=500, test=1000)
        if kind == "per-class":
            return datasets.per_class_split(labels, seed)
        return datasets.stratified_split(labels, seed)


def set_up(given: Mapping[str, object], dataset: Dataset) -> Setup:
    """Sets up the dataset under the `given` flags, with the protocol's settings for the rest.

    With too few validation nodes, the method `auto` is left out, or refused if it was asked for.
    """
    setup = Setup(resolve(given, dataset), dataset)
    if "auto" in setup.settings.methods and (too_few := setup.too_few_for_auto):
        if "methods" in given:
            raise InputError(too_few)
        methods = tuple(name for name in setup.settings.methods if name != "auto")
        setup.settings = dataclasses.replace(setup.settings, methods=methods)
        setup.notes.append(f"{too_few} It is left out.")
    return setup
