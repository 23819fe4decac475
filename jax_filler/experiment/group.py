"""A group of seeds, and the ways in which a method is fitted for all of them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_filler.core import Params
from jax_filler.experiment.execution import Execution
from jax_filler.experiment.keys import seed_key
from jax_filler.experiment.methods import METHODS
from jax_filler.experiment.setup import Setup, Trial
from jax_filler.training import History, train
from jax_filler.training.seeds import stack_seeds, take_seeds

Fit = Callable[..., Any]


class Fitted(NamedTuple):
    """A method's model for one seed, with what it chose without test nodes."""

    model: Any
    params: Params
    history: History | None = None
    choices: Mapping[str, float] = {}
    estimates: Sequence[Any] = ()


class SeedGroup:
    """Seeds that train as one program. It begins with their base models."""

    def __init__(self, setup: Setup, trials: Sequence[Trial], execution: Execution) -> None:
        self.setup, self.settings, self.trials = setup, setup.settings, trials
        self.execution, self._method = execution, "base"
        self.base = self.train(train)

    def fit(self, method: str) -> list[Fitted]:
        self._method = method
        return self.base if method == "base" else METHODS[method].fit(self)

    def settings_of(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self.settings, name) for name in names}

    def train(
        self, fit: Fit, from_base: bool = False, model: Any = None, **own: Any
    ) -> list[Fitted]:
        """Calls a function with `train`'s signature, or with `fit_buffer`'s if `from_base`."""
        seeds, model = [trial.seed for trial in self.trials], model or self.setup.model
        run = self._method + (f"-{own['rate']:g}" if "rate" in own else "")
        options = self.settings_of("learning_rate", "weight_decay", "max_epochs", "patience")
        options |= self.setup.task_options | self.execution.loop_options(seeds, run) | own
        if run != "base" and METHODS[self._method].compared_with in self.settings.methods:
            options["track_robustness"] = self.settings.edge_rate
        join: Any = stack_seeds if seeds[1:] else lambda trees: trees[0]
        graphs = [trial.stage.training_graph for trial in self.trials]
        result = fit(
            model,
            *([join([base.params for base in self.base])] if from_base else []),
            graphs if seeds[1:] else graphs[0],
            self.setup.labels,
            join([trial.split for trial in self.trials]),
            key=seed_key(seeds if seeds[1:] else seeds[0], "method" if from_base else "train"),
            **options,
        )
        return [
            Fitted(model, *(take_seeds(result, i) if seeds[1:] else result))
            for i in range(len(seeds))
        ]

    def best_rate(self, fit: Fit, from_base: bool = False) -> list[Fitted]:
        """Each seed picks on its own validation nodes, so that it depends on no other seed."""
        rates, metric, chosen = self.settings.baseline_rates, self.setup.head.metric, []
        for runs in zip(*(self.train(fit, from_base, rate=rate) for rate in rates), strict=True):
            best = int(
                np.argmax([np.nanmax(metric.sign * run.history[metric.key]) for run in runs])
            )
            chosen.append(runs[best]._replace(choices={"rate": rates[best]}))
        return chosen

    def each(self, fit: Fit, **options: Any) -> list[Fitted]:
        """Seed by seed, a function like `fit_buffer` that returns a model of its own too."""
        setup, fitted = self.setup, []
        for base, trial in zip(self.base, self.trials, strict=True):
            progress = self.execution.reporter.epochs(f"seed {trial.seed}, {self._method}")
            problem = base.params, trial.stage.training_graph, setup.labels, trial.split
            own = {
                "key": seed_key(trial.seed, "method"),
                "progress": progress,
                **setup.task_options,
            }
            fitted.append(Fitted(*fit(setup.model, *problem, **own, **options)))
        return fitted

    def solve(self, fit: Fit) -> list[Fitted]:
        """Seed by seed, a closed form `(model, params, graph, trial) -> (params, choices, ...)`."""
        model, fitted = self.setup.model, []
        for base, trial in zip(self.base, self.trials, strict=True):
            self.execution.reporter.doing(f"seed {trial.seed}, {self._method}: fitting")
            placed, graph = self.execution.for_inference(model, trial.stage.training_graph)
            params, *found = fit(placed, base.params, graph, trial)
            fitted.append(Fitted(model, params, None, *found))
        return fitted

    def tuning_options(self, trial: Trial) -> dict[str, Any]:
        own = {"task": self.setup.task_options["task"], "key": seed_key(trial.seed, "method")}
        return self.settings_of("max_loss_points", "metric") | own
