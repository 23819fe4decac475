"""Fits the base model and any registered method for a group of seeds.

It turns the experiment's settings into the `Job` and the options that a `Method` takes. A method
that trains does so for all seeds of the group in one program. The others are called for each seed.
"""

import functools
import shutil
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np

from jax_filler.checkpoints import Checkpoints, OtherRunError
from jax_filler.cli.experiment.machine import Machine
from jax_filler.cli.experiment.rows import method_named
from jax_filler.cli.experiment.setup import Seen, Setup, Trial, seed_key
from jax_filler.core import Model, Params
from jax_filler.graph import Graph
from jax_filler.methods.method import SHIFTS, Fitted, Job, Method
from jax_filler.support.progress import working
from jax_filler.training import NeighborSampling
from jax_filler.training.seeds import stack_seeds, take_seeds

# If a run has both of these methods, each tracks its robustness term for `terms.png`.
_COMPARED = {"buffer", "dropedge"}


class Fitter:
    """Fits the methods of one experiment. Several threads may share it.

    It caches matrix factorisations, which all seeds and methods with the same features can share.
    """

    def __init__(self, setup: Setup, machine: Machine) -> None:
        self.setup, self.machine = setup, machine
        self._factors: dict[Callable[..., object], tuple[Graph, object]] = {}
        self._lock = threading.Lock()

    def fit_rows(
        self,
        names: Sequence[str],
        trials: Sequence[Trial],
        checkpoints: Path,
        bases: Sequence[Fitted] = (),
    ) -> dict[str, list[Fitted]]:
        """Fits the named methods for each trial, and returns the fits by name, `base` among them.

        The base models are trained first, unless they are given.
        """
        fitted = {"base": list(bases) or self.fit("base", trials, (), checkpoints)}
        for name in (name for name in names if name != "base"):
            fitted[name] = self.fit(name, trials, fitted["base"], checkpoints)
        return fitted

    def fit(
        self,
        name: str,
        trials: Sequence[Trial],
        bases: Sequence[Fitted],
        checkpoints: Path,
        **settled: object,
    ) -> list[Fitted]:
        """Fits the method `name`, and returns one result for each trial.

        `bases` has each trial's base model, and `checkpoints` is the folder for training to resume
        from. The `settled` options override those from the flags. A method that takes a drop rate
        is trained at each of `baseline_rates`, unless its `rate` is settled.
        """
        settings, code = self.setup.settings, self.setup.code
        method = method_named(name, tune=settings.tune)
        options = {option: getattr(settings, flag) for option, flag in method.flags.items()}
        options |= settled
        with working(name):
            if not method.trains:
                solve = functools.partial(self._solve, method, options=options)
                fits = self.machine.for_each(solve, trials, bases)
            elif method.takes_rate and "rate" not in settled:
                runs = {
                    rate: self.fit(name, trials, bases, checkpoints, rate=rate)
                    for rate in settings.baseline_rates
                }
                fits = [self._best_rate(runs, position) for position in range(len(trials))]
            else:
                # With the fingerprints in its folder's name, edited code finds no old checkpoint.
                suffix = f"{settled['rate']:g}" if "rate" in settled else ""
                run = "-".join(filter(None, (name, suffix, code["base"], code[name])))
                fits = self._train(method, trials, bases, checkpoints / run, options)
        return [fit._replace(model=fit.model or self.setup.model) for fit in fits]

    def job(self, trial: Trial, fitted: Fitted) -> Job:
        """Returns the job for a method that builds on the model `fitted` of one seed."""
        assert fitted.model is not None
        key = seed_key(trial.seed, "method")
        return self._job(fitted.model, fitted.params, key, trial.seen)

    def _solve(
        self, method: Method, trial: Trial, base: Fitted, options: dict[str, object]
    ) -> Fitted:
        """Fits a method that does not train, for one seed."""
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
        options: dict[str, object],
    ) -> list[Fitted]:
        """Fits a method that trains, for all the trials in one call with their seeds batched."""
        settings, is_batch = self.setup.settings, len(trials) > 1
        use, first = "train" if method.from_scratch else "method", trials[0]
        starts = [] if method.from_scratch else [base.params for base in bases]
        if is_batch:
            job = self._job(
                self.setup.model,
                stack_seeds(starts) if starts else {},
                seed_key([trial.seed for trial in trials], use),
                first.seen._replace(
                    graph=cast(Graph, [trial.seen.graph for trial in trials]),
                    split=stack_seeds([trial.seen.split for trial in trials]),
                ),
            )
        else:
            params = starts[0] if starts else {}
            job = self._job(self.setup.model, params, seed_key(first.seed, use), first.seen)
        if method.kind is not None:  # A correction stops on its loss unless a metric was named.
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
        except OtherRunError:  # They are from another machine, or a method's earlier settings.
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
        """Returns the fit with the best validation score for the trial at `position`.

        Each seed picks its own rate, so that its result depends on no other seed.
        """
        metric = self.setup.head.metric

        def best_score(rate: float) -> float:
            history = runs[rate][position].history
            assert history is not None
            return np.nanmax(metric.sign * history[metric.key])

        rate = max(runs, key=best_score)
        return runs[rate][position]._replace(choices={"rate": rate})

    def _factor(
        self, factorise: Callable[..., object], graph: Graph, options: Mapping[str, object]
    ) -> object:
        """Returns `factorise(graph, **options)`, cached while the features stay the same."""
        with self._lock:
            kept = self._factors.pop(factorise, None)
            if kept is None or not graph.has_features_of(kept[0]):
                del kept  # This frees the last factor before the next one is made.
                kept = graph, factorise(graph, **options)
            self._factors[factorise] = kept
            return kept[1]
