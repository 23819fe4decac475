"""Each row of the results, made for a group of seeds."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_filler import baselines
from jax_filler.baselines.graphpatcher.fit import PATCHER_OPTIONS
from jax_filler.core import Model, Params
from jax_filler.experiment.execution import Execution
from jax_filler.experiment.setup import Setup, Trial, build_model, seed_key
from jax_filler.methods.buffer import fit_buffer, train_with_buffer
from jax_filler.methods.filler import fit_filler
from jax_filler.methods.tuning import tune_filler
from jax_filler.training import History, train
from jax_filler.training.seeds import stack_seeds, take_seeds

_DROPPING = {
    "dropedge": baselines.train_dropedge,
    "dropnode": baselines.train_dropnode,
    "dropmessage": baselines.train_dropmessage,
}


@dataclasses.dataclass(frozen=True)
class Fitted:
    """A method's model for one seed, with what it chose without test nodes."""

    model: Any  # GraphPatcher's can only be applied
    params: Params
    history: History | None = None
    choices: Mapping[str, float] = dataclasses.field(default_factory=dict)


class SeedGroup:
    """Seeds that train as one program."""

    def __init__(self, setup: Setup, trials: Sequence[Trial], execution: Execution) -> None:
        self.setup, self.settings = setup, setup.settings
        self.trials, self.execution = trials, execution
        self.seeds = [trial.seed for trial in trials]

    @functools.cached_property
    def base(self) -> list[Fitted]:
        return self._train("base", train, self.setup.model, self._base_options())

    def fit(self, method: str) -> list[Fitted]:
        """One `Fitted` for each seed."""
        settings, model, options = self.settings, self.setup.model, self._base_options()
        if method == "base":
            return self.base
        if method in ("filler", "filler-local"):
            return [self._filler(method, *row) for row in self._with_bases()]
        if method in ("buffer", "dropedge") and {"buffer", "dropedge"} <= set(settings.methods):
            options["track_robustness"] = settings.edge_rate
        if method in _DROPPING:
            return self._best_rate(method, _DROPPING[method], options, from_base=False)
        if method == "tuneup":
            return self._best_rate(method, baselines.train_tuneup, options, from_base=True)
        if method == "graphpatcher":
            return [self._graphpatcher(*row) for row in self._with_bases()]
        if method in ("mlp", "glnn"):
            mlp = build_model(settings, self.setup.dataset.num_classes, "mlp")
            options.pop("batching", None)  # an MLP has no neighbours to sample
            if method == "mlp":
                return self._train(method, train, mlp, options)
            options["student"] = mlp
            taught = self._train(method, baselines.train_glnn, model, options, from_base=True)
            return [dataclasses.replace(fitted, model=mlp) for fitted in taught]
        options |= {
            "edge_rate": settings.edge_rate,
            "dropout": settings.buffer_dropout,
            "balance": settings.balance,
        }
        if method == "buffer-joint":
            return self._train(method, train_with_buffer, model, options)
        options |= {"learning_rate": settings.buffer_learning_rate, "weight_decay": 0.0}
        return self._train(method, fit_buffer, model, options, from_base=True)

    def _with_bases(self) -> list[tuple[Params, Trial]]:
        return [(base.params, trial) for base, trial in zip(self.base, self.trials, strict=True)]

    def _base_options(self) -> dict[str, Any]:
        names = ("learning_rate", "weight_decay", "max_epochs", "patience")
        return {name: getattr(self.settings, name) for name in names} | self.execution.batching()

    def _train(
        self,
        run: str,
        function: Callable[..., tuple[Params, History]],
        model: Model,
        options: Mapping[str, Any],
        from_base: bool = False,
    ) -> list[Fitted]:
        """Calls a function with `train`'s signature, or with `fit_buffer`'s if `from_base`."""
        single = len(self.seeds) == 1
        join: Any = (lambda trees: trees[0]) if single else stack_seeds
        start = [join([base.params for base in self.base])] if from_base else []
        graphs = [trial.stage.training_graph for trial in self.trials]
        params, history = function(
            model,
            *start,
            graphs[0] if single else graphs,
            self.setup.labels,
            join([trial.split for trial in self.trials]),
            key=seed_key(
                self.seeds[0] if single else self.seeds, "method" if from_base else "train"
            ),
            **options,
            **self.execution.loop_options(self.seeds, run),
        )
        if single:
            return [Fitted(model, params, history)]
        return [Fitted(model, *take_seeds((params, history), i)) for i in range(len(self.seeds))]

    def _best_rate(
        self, method: str, function: Any, options: Mapping[str, Any], from_base: bool
    ) -> list[Fitted]:
        """Each seed picks on its own validation nodes, so that it depends on no other seed."""
        model, rates = self.setup.model, self.settings.baseline_rates
        candidates = [
            self._train(f"{method}-{rate:g}", function, model, {**options, "rate": rate}, from_base)
            for rate in rates
        ]
        chosen = []
        for runs in zip(*candidates, strict=True):
            best = int(np.argmax([np.nanmax(run.history["validation_accuracy"]) for run in runs]))
            chosen.append(dataclasses.replace(runs[best], choices={"rate": rates[best]}))
        return chosen

    def _filler(self, method: str, params: Params, trial: Trial) -> Fitted:
        settings, seed = self.settings, trial.seed
        self.execution.reporter.doing(f"seed {seed}, {method}: fitting")
        names = ["ridge", "solver"]
        if method == "filler":
            names += ["step_size", "iterations", "exponent", "perturbation", "draws"]
        options: dict[str, Any] = {name: getattr(settings, name) for name in names}
        options |= {
            "local": method == "filler-local",
            "key": seed_key(seed, "method"),
            "factor": self.execution.features_factor(trial.stage.training_graph),
        }
        if options["local"] and settings.scenario == "new-nodes":
            options["expect"] = "new-nodes"
        model, graph = self.execution.for_inference(self.setup.model, trial.stage.training_graph)
        choices = {}
        if settings.tune:
            arguments = model, params, graph, self.setup.labels, trial.split
            params, tuning = tune_filler(
                *arguments, max_loss_points=settings.max_loss_points, **options
            )
            report, choices["strength"] = tuning.fit, tuning.strength
        else:
            params, report = fit_filler(model, params, graph, **options)
        if "expect" in options and settings.ridge is None:
            choices["ridge"] = next(iter(report.layers.values())).ridge
        return Fitted(self.setup.model, params, choices=choices)

    def _graphpatcher(self, params: Params, trial: Trial) -> Fitted:
        seed, most = trial.seed, self.settings.max_epochs
        short: dict[str, Any] = {"max_epochs": most} if most < PATCHER_OPTIONS["max_epochs"] else {}
        arguments = (
            self.setup.model,
            params,
            trial.stage.training_graph,
            self.setup.labels,
            trial.split,
        )
        return Fitted(
            *baselines.fit_graphpatcher(
                *arguments,
                key=seed_key(seed, "method"),
                **short,
                progress=self.execution.reporter.epochs(f"seed {seed}, graphpatcher"),
            )
        )
