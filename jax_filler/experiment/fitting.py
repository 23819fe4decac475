"""Fits any method of the registry for a group of seeds."""

import shutil
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_filler.checkpoints import Checkpoints, OtherRunError
from jax_filler.core import Model, Params
from jax_filler.experiment.keys import seed_key
from jax_filler.experiment.machine import Machine
from jax_filler.experiment.rows import method_named
from jax_filler.experiment.setup import Seen, Setup, Trial
from jax_filler.graph import Graph
from jax_filler.methods.method import SHIFTS, Fitted, Job, Method
from jax_filler.progress import working
from jax_filler.training import NeighborSampling
from jax_filler.training.seeds import stack_seeds, take_seeds

# With both in a run, each tracks its robustness for `terms.png`.
_COMPARED = {"buffer", "dropedge"}


class Fitter:
    """It keeps the factorisations that all seeds and methods with the same features share."""

    def __init__(self, setup: Setup, machine: Machine) -> None:
        self.setup, self.machine = setup, machine
        self._factors: dict[Callable[..., Any], tuple[Any, Any]] = {}
        self._lock = threading.Lock()

    def fit_rows(
        self, names: Sequence[str], trials: Sequence[Trial], checkpoints: Path
    ) -> dict[str, list[Fitted]]:
        """The base model of each trial, and these methods."""
        fitted = {"base": self.fit("base", trials, (), checkpoints)}
        for name in (name for name in names if name != "base"):
            fitted[name] = self.fit(name, trials, fitted["base"], checkpoints)
        return fitted

    def fit(
        self,
        name: str,
        trials: Sequence[Trial],
        bases: Sequence[Fitted],
        checkpoints: Path,
        **settled: Any,
    ) -> list[Fitted]:
        """One result for each trial. The `settled` options replace those from the flags."""
        settings = self.setup.settings
        method = method_named(name, tune=settings.tune)
        options = {option: getattr(settings, flag) for option, flag in method.flags.items()}
        options |= settled
        with working(name):
            if not method.trains:
                pairs = zip(trials, bases, strict=True)
                fits = [self._solve(method, trial, base, options) for trial, base in pairs]
            elif method.takes_rate and "rate" not in settled:
                runs = {
                    rate: self.fit(name, trials, bases, checkpoints, rate=rate)
                    for rate in settings.baseline_rates
                }
                fits = [self._best_rate(runs, position) for position in range(len(trials))]
            else:
                run = f"{name}-{settled['rate']:g}" if "rate" in settled else name
                fits = self._train(method, trials, bases, checkpoints / run, options)
        return [fit._replace(model=fit.model or self.setup.model) for fit in fits]

    def job(self, trial: Trial, fitted: Fitted) -> Job:
        """For a fit that builds on one seed's model."""
        assert fitted.model is not None
        key = seed_key(trial.seed, "method")
        return self._job(fitted.model, fitted.params, key, trial.seen)

    def _solve(self, method: Method, trial: Trial, base: Fitted, options: dict[str, Any]) -> Fitted:
        job = self.job(trial, base)
        if method.kind is not None or method.name == "auto":
            model = self.machine.for_inference(self.setup.settings, job.model, job.graph)
            job = job._replace(model=model)
        if method.factorise is not None:
            solver = {name: value for name, value in options.items() if name == "solver"}
            options = options | {"factor": self._factor(method.factorise, job.graph, solver)}
        return method.fit(job, **options)

    def _train(
        self,
        method: Method,
        trials: Sequence[Trial],
        bases: Sequence[Fitted],
        checkpoints: Path,
        options: dict[str, Any],
    ) -> list[Fitted]:
        """All seeds as one program."""
        settings, is_batch = self.setup.settings, len(trials) > 1
        listed: Any = list if is_batch else lambda items: items[0]
        stacked: Any = stack_seeds if is_batch else listed
        job = self._job(
            self.setup.model,
            {} if method.from_scratch else stacked([base.params for base in bases]),
            seed_key(
                listed([t.seed for t in trials]), "train" if method.from_scratch else "method"
            ),
            trials[0].seen._replace(
                graph=listed([trial.seen.graph for trial in trials]),
                split=stacked([trial.seen.split for trial in trials]),
            ),
        )
        if method.kind is not None:  # it stops on its loss, unless the user named a metric
            job = job._replace(metric=settings.metric)
        if method.name in _COMPARED and _COMPARED.issubset(settings.methods):
            options = options | {"track_robustness": settings.edge_rate}
        sampling = NeighborSampling(settings.fanout, settings.batch_size)
        options = options | {
            "class_weights": self.setup.head.class_weights,
            "batching": sampling if settings.batching == "neighbor" else None,
            "devices": self.machine.devices,
            "parallel_seeds": self.machine.parallel_seeds,
            "checkpoint": Checkpoints(checkpoints, self.machine.checkpoint_seconds),
        }
        try:
            fitted = method.fit(job, **options)
        except OtherRunError:  # the folder is this experiment's, so it ran on another machine
            shutil.rmtree(checkpoints, ignore_errors=True)
            fitted = method.fit(job, **options)
        if not is_batch:
            return [fitted]
        parts = (take_seeds((fitted.params, fitted.history), i) for i in range(len(trials)))
        return [fitted._replace(params=params, history=history) for params, history in parts]

    def _job(self, model: Model, params: Params, key: jax.Array, seen: Seen) -> Job:
        head, (graph, labels, split) = self.setup.head, seen
        scenario = self.setup.settings.scenario
        expect = scenario if scenario in SHIFTS else "removal"
        return Job(model, params, graph, head.name, key, expect, labels, split, head.metric.name)

    def _best_rate(self, runs: dict[float, list[Fitted]], position: int) -> Fitted:
        """Each seed picks on its validation nodes, so that it depends on no other seed."""
        metric = self.setup.head.metric

        def best_score(rate: float) -> float:
            history = runs[rate][position].history
            assert history is not None
            return np.nanmax(metric.sign * history[metric.key])

        rate = max(runs, key=best_score)
        return runs[rate][position]._replace(choices={"rate": rate})

    def _factor(self, factorise: Callable[..., Any], graph: Graph, options: dict[str, Any]) -> Any:
        with self._lock:
            if self._factors.get(factorise, (None,))[0] is not graph.parts.nodes:
                self._factors.pop(factorise, None)  # frees the last one first
                self._factors[factorise] = graph.parts.nodes, factorise(graph, **options)
            return self._factors[factorise][1]
