"""The runs. Each study gives, for one seed, a list of numbers for each of its curves."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jax_filler as jf
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.setup import Setup, seed_key
from jax_filler.core import Params, predict
from jax_filler.datasets import Dataset

Curves = dict[str, list[float]]

ITERATIONS = range(1, 6)
VERSIONS = {"ER-Basic": 0.0, "ER-Advanced": 1.0}
PERTURBATIONS = (0.25, 0.5, 0.75)
SOLVERS = ("svd", "iterative", "gradient")
ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "Layers": {str(depth): {"hidden": (64,) * (depth - 1)} for depth in (2, 3, 4)},
    "Hidden width": {str(width): {"hidden": (width,)} for width in (8, 64, 256)},
    "Activation": {name: {"activation": name} for name in ("relu", "gelu", "sigmoid")},
}


class Lab:
    """Trains each base model once, and factorises the features once."""

    def __init__(self, dataset: Dataset, given: dict[str, Any]) -> None:
        self._dataset, self._given = dataset, {"model": "sage", **given}
        self._trained: dict[object, Trained] = {}

    @functools.cached_property
    def factor(self) -> Any:
        return jf.factorise_features(self._setup().graph)

    def trained(self, seed: int, **changes: Any) -> "Trained":
        setup = self._setup(**changes)
        if (seed, setup.settings) not in self._trained:
            self._trained[seed, setup.settings] = Trained(self, setup, seed)
        return self._trained[seed, setup.settings]

    def _setup(self, **changes: Any) -> Setup:
        return Setup(resolve(self._given | changes, self._dataset), self._dataset)


class Trained:
    """A base model, with its seed's split and shifted graphs."""

    def __init__(self, lab: Lab, setup: Setup, seed: int) -> None:
        self._lab, self._model, self._labels, self._seed = lab, setup.model, setup.labels, seed
        trial, settings = setup.trial(seed), setup.settings
        self._graph, self._scored = trial.stage.training_graph, trial.stage.scored
        self._shifted = [trial.stage.graph_at(level) for level in settings.levels]
        self.params, _ = jf.train(
            setup.model,
            self._graph,
            setup.labels,
            trial.split,
            key=seed_key(seed, "train"),
            max_epochs=settings.max_epochs,
        )

    def fit(self, **options: Any) -> tuple[Params, jf.FillerReport]:
        factor = None if "solver" in options else self._lab.factor
        key = seed_key(self._seed, "method")
        return jf.fit_filler(
            self._model, self.params, self._graph, factor=factor, key=key, **options
        )

    def accuracy(self, params: Params) -> list[float]:
        classes = [
            np.asarray(predict(self._model, params, g)).argmax(axis=1) for g in self._shifted
        ]
        return [100 * float((found == self._labels)[self._scored].mean()) for found in classes]

    def with_filler(self, **options: Any) -> list[float]:
        return self.accuracy(self.fit(**options)[0])


def iterations(lab: Lab, seed: int) -> Curves:
    """Figures 1, 3 and 4."""
    curves = {}
    for scenario, versions in {"removal": list(VERSIONS), "restoration": ["ER-Advanced"]}.items():
        base = lab.trained(seed, scenario=scenario)
        for version in versions:
            curves[f"{scenario} {version} 0"] = base.accuracy(base.params)
            for count in ITERATIONS:
                params, report = base.fit(iterations=count, exponent=VERSIONS[version])
                curves[f"{scenario} {version} {count}"] = base.accuracy(params)
            for measure in ("stability", "robustness"):
                layers = [getattr(layer, measure) for layer in report.layers.values()]
                curves[f"{scenario} {version} {measure}"] = np.mean(layers, axis=0).tolist()
    return curves


def ablations(lab: Lab, seed: int) -> Curves:
    """Tables 4 and 5."""
    base = lab.trained(seed)
    curves = {"base": base.accuracy(base.params), "default": base.with_filler()}
    curves |= {f"perturbation {p}": base.with_filler(perturbation=p) for p in PERTURBATIONS}
    return curves | {solver: base.with_filler(solver=solver) for solver in SOLVERS[1:]}


def architectures(lab: Lab, seed: int) -> Curves:
    """Figure 5."""
    curves = {}
    for panel, choices in ARCHITECTURES.items():
        for label, changes in choices.items():
            base = lab.trained(seed, **changes)
            curves[f"{panel} {label} base"] = base.accuracy(base.params)
            curves[f"{panel} {label} filler"] = base.with_filler()
    return curves


def timings(lab: Lab, seed: int) -> Curves:
    """Table 6: the seconds of a fit of one iteration and of five, once compiled."""
    base, curves = lab.trained(seed), {}
    for solver in SOLVERS:
        curves[solver] = []
        for count in (1, 1, 5):
            began = time.perf_counter()
            jax.block_until_ready(base.fit(solver=solver, iterations=count)[0])
            curves[solver].append(time.perf_counter() - began)
        del curves[solver][0]
    return curves


STUDIES: dict[str, tuple[Callable[[Lab, int], Curves], int]] = {
    "iterations": (iterations, 10),
    "ablations": (ablations, 10),
    "architectures": (architectures, 5),
    "timings": (timings, 3),
}
