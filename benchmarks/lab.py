"""Trains base models exactly as the command does, for studies that try many repairs on each."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

import jax_filler as jf
from jax_filler.cli.experiment.fitting import Fitter
from jax_filler.cli.experiment.flags import build_parser, given_settings
from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.settings import METHOD_FIELDS, Settings, load_dataset
from jax_filler.cli.experiment.setup import Setup, seed_key
from jax_filler.core import Params, predict
from jax_filler.methods.method import Fitted


def settings_in(flags: Sequence[str]) -> dict[str, Any]:
    """Parses and checks flags of the command, and returns the settings that they give."""
    given = given_settings(build_parser().parse_args(flags))
    Settings(**given)
    return given


class Lab:
    """One dataset under the command's `flags`. It trains each base model only once."""

    def __init__(self, flags: Sequence[str], data_dir: Path | None) -> None:
        self._given = settings_in(flags)
        self._dataset = load_dataset(Settings(**self._given), data_dir)
        self._setups: dict[Settings, Setup] = {}
        self._trained: dict[tuple[int, Settings], Trained] = {}
        self._factors: dict[str, Any] = {}

    def setup(self, **changes: object) -> Setup:
        """Returns the dataset prepared under the flags, with these settings changed."""
        settings = resolve(self._given | changes, self._dataset)
        if settings not in self._setups:
            self._setups[settings] = Setup(settings, self._dataset)
        return self._setups[settings]

    def trained(self, seed: int, **changes: object) -> "Trained":
        """Returns a seed's base model. Changes that concern only a method make no new one."""
        setup = self.setup(**{k: v for k, v in changes.items() if k not in METHOD_FIELDS})
        if (seed, setup.settings) not in self._trained:
            self._trained[seed, setup.settings] = Trained(self, setup, seed)
        return self._trained[seed, setup.settings]

    def factor(self, solver: str) -> Any:
        """Returns FILLER's factorisation of the features, which all its fits can share."""
        if solver not in self._factors:
            self._factors[solver] = jf.factorise_features(self.setup().graph, solver=solver)
        return self._factors[solver]

    def forget(self) -> None:
        """Frees the models, the prepared graphs and the compiled programs."""
        self._setups, self._trained = {}, {}
        jax.clear_caches()


class Trained:
    """A base model, with its seed's split and shifted graphs."""

    def __init__(self, lab: Lab, setup: Setup, seed: int) -> None:
        self._lab, self._setup, self._trial = lab, setup, setup.trial(seed)
        self._base = self._fit(setup, "base", ())
        self.params = self._base.params

    def with_method(self, name: str, **changes: object) -> Params:
        """Fits one of the command's methods on this model, under the lab's flags and `changes`."""
        return self._fit(self._lab.setup(**changes), name, [self._base]).params

    def with_filler(self, *, shares_factor: bool = True, **options: Any) -> tuple[Params, Any]:
        """Calls `fit_filler`. Without `shares_factor` it also factorises the features anew."""
        factor = self._lab.factor(options.get("solver", "auto")) if shares_factor else None
        problem = self._setup.model, self.params, self._trial.seen.graph
        key = seed_key(self._trial.seed, "method")
        return jf.fit_filler(*problem, factor=factor, key=key, **options)

    def scores(self, params: Params, nodes: Literal["validation", "test"] = "test") -> list[float]:
        """Returns the score at each level of the shift, in percent if it is a share."""
        setup, mask = self._setup, np.asarray(getattr(self._trial.split, nodes))
        targets = setup.head.targets(setup.labels, mask, setup.graph)
        outputs = (np.asarray(predict(setup.model, params, graph)) for graph in self._shifted)
        scale = 100 if setup.head.metric.is_share else 1
        return [scale * setup.head.measure(out, targets, np.flatnonzero(mask)) for out in outputs]

    @functools.cached_property
    def _shifted(self) -> list[jf.Graph]:
        return [self._trial.stage.graph_at(level) for level in self._setup.settings.levels]

    def _fit(self, setup: Setup, name: str, bases: Sequence[Fitted]) -> Fitted:
        fitter = Fitter(setup, Machine(jax.devices()[:1], None, checkpoint_seconds=3600))
        with tempfile.TemporaryDirectory() as checkpoints:
            return fitter.fit(name, [self._trial], bases, Path(checkpoints))[0]
