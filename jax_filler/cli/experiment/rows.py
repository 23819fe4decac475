"""Says which method stands behind each row of the result tables.

The repairs come from `methods.registry`. This module registers the rows that only the command runs
by name: `auto`, which calls `harden`, and the baselines.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Unpack, cast

from jax_filler import baselines
from jax_filler.cli.experiment.fingerprints import fingerprint
from jax_filler.core import Model, Params
from jax_filler.methods.buffer import train_with_buffer
from jax_filler.methods.harden import HardeningReport, harden
from jax_filler.methods.method import SHIFTS, Fitted, Job, Method, same_names
from jax_filler.methods.registry import METHODS, default_repairs, register_method
from jax_filler.methods.tuning import TuningReport, tune_filler
from jax_filler.models import GNN, MLP
from jax_filler.training import History, train
from jax_filler.training.options import LoopOptions

Trainer = Callable[..., tuple[Params, History]]

FEATURES_ALONE = "mlp"
_TRAINING_FLAGS = same_names("learning_rate", "weight_decay", "max_epochs", "patience")
_TUNABLE = ("filler", "filler-local")


def known_rows() -> tuple[str, ...]:
    """Returns the names of all rows that this process can run, with `base` first."""
    return ("base", *METHODS)


def method_named(name: str, *, tune: bool = False) -> Method:
    """Returns a row's method. With `tune`, FILLER's strength is chosen on validation nodes."""
    method = _BASE if name == "base" else METHODS[name]
    if not (tune and name in _TUNABLE):
        return method
    fit = functools.partial(_tuned_filler, local=name == "filler-local")
    return dataclasses.replace(
        method, fit=fit, flags=same_names("max_loss_points") | {**method.flags}
    )


def title_of(name: str) -> str:
    """Returns a row's description, or nothing if its method is not registered in this process."""
    return method_named(name).title if name in known_rows() else ""


def settings_read_by(name: str) -> set[str]:
    """Returns the names of the settings that the command passes to a row's method."""
    method = method_named(name, tune=True)
    return {
        *method.flags.values(),
        *(["baseline_rates"] if method.takes_rate else []),
        *(["tune"] if name in _TUNABLE else []),
    }


def code_of_methods() -> dict[str, str]:
    """Returns a fingerprint of the user's code behind each registered method, by its name.

    It is empty for a built-in method, so that a run can resume in a later release. `auto` depends
    on the user's repairs that `harden` tries by default.
    """
    code = dict.fromkeys(BUILT_IN, "")
    for name, method in METHODS.items():
        if name not in BUILT_IN:
            kind = method.correction if method.kind else None
            code[name] = fingerprint(method.fit, kind, dataclasses.replace(method, title=""))
    if tried := [code[name] for name in sorted(default_repairs(SHIFTS)) if code[name]]:
        code["auto"] = fingerprint(*tried)
    return code


def _trained(function: Trainer, *start: object, job: Job, **options: object) -> Fitted:
    """Calls a function that trains as `train` does. `start` are its arguments before the graph."""
    options |= {"key": job.key, "task": job.task, "metric": job.metric}
    params, history = function(*start, job.graph, job.labels, job.split, **options)
    return Fitted(params, history=history)


def _from_scratch(name: str, title: str, function: Trainer, takes_rate: bool = False) -> Method:
    """Returns the method that trains fresh weights of the job's model with `function`."""

    def fit(job: Job, **options: object) -> Fitted:
        return _trained(function, job.model, job=job, **options)

    return Method(
        name,
        fit,
        title=title,
        trains=True,
        flags=_TRAINING_FLAGS,
        from_scratch=True,
        takes_rate=takes_rate,
    )


def _auto(job: Job, *, max_loss_points: float) -> Fitted:
    """Hardens the job's model, and lists the strength that each repair got as its choices."""
    params, report = harden(
        job.model,
        job.params,
        job.graph,
        job.labels,
        job.split,
        expect=job.expect,
        key=job.key,
        task=job.task,
        metric=job.metric,
        max_loss_points=max_loss_points,
    )
    assert isinstance(report, HardeningReport)
    tried = default_repairs([job.expect])
    choices = {f"{name} strength": report.chosen.get(name, 0.0) for name in tried}
    return Fitted(params, choices, report=report)


def _tuned_filler(job: Job, *, local: bool, **options: Any) -> Fitted:
    """Fits FILLER, and scales it to the strength that does best on validation nodes."""
    assert job.labels is not None
    assert job.split is not None
    expect = "new-nodes" if local and job.expect == "new-nodes" else "removal"
    options |= {"local": local, "expect": expect, "key": job.key}
    options |= {"task": job.task, "metric": job.metric}
    params, report = tune_filler(job.model, job.params, job.graph, job.labels, job.split, **options)
    assert isinstance(report, TuningReport)
    return Fitted(params, {"strength": report.strength}, report=report)


def _mlp_like(model: Model) -> MLP:
    """Returns an MLP with the widths, activation and dropout of `model`."""
    shared = (field.name for field in dataclasses.fields(GNN))
    return MLP(**{name: getattr(model, name) for name in shared if name not in ("parent", "name")})


def _mlp(job: Job, **options: Unpack[LoopOptions]) -> Fitted:
    """Trains an MLP on the features alone. It has no neighbours to sample, so it never batches."""
    mlp, options["batching"] = _mlp_like(job.model), None
    return _trained(train, mlp, job=job, **options)._replace(model=mlp)


def _glnn(job: Job, **options: Unpack[LoopOptions]) -> Fitted:
    """Trains an MLP to give the predictions of the job's model."""
    mlp, options["batching"] = _mlp_like(job.model), None
    taught = _trained(baselines.train_glnn, job.model, job.params, job=job, student=mlp, **options)
    return taught._replace(model=mlp)


def _tuneup(job: Job, **options: object) -> Fitted:
    """Trains the job's model further, on its own predictions and with edges dropped."""
    return _trained(baselines.train_tuneup, job.model, job.params, job=job, **options)


def _graphpatcher(job: Job, *, max_epochs: int) -> Fitted:
    """Trains GraphPatcher's generator, for no more steps than its own default allows."""
    assert job.labels is not None
    assert job.split is not None
    model, params, history = baselines.fit_graphpatcher(
        cast(GNN, job.model),
        job.params,
        job.graph,
        job.labels,
        job.split,
        key=job.key,
        task=job.task,
        metric=job.metric,
        max_epochs=min(max_epochs, baselines.graphpatcher.fit.PATCHER_OPTIONS["max_epochs"]),
    )
    # The patched model has no hook, but the command only calls its `apply`.
    return Fitted(params, model=cast(Model, model), history=history)


_BASE = _from_scratch("base", "as trained, with no repair", train)
_COMMANDS_OWN = (
    Method(
        "auto", _auto, title="the repair that validation chose", flags=same_names("max_loss_points")
    ),
    dataclasses.replace(
        _from_scratch(
            "buffer-joint", "trained together with an Aggregation Buffer", train_with_buffer
        ),
        flags={"dropout": "buffer_dropout"} | same_names("edge_rate", "balance") | _TRAINING_FLAGS,
    ),
    Method(
        FEATURES_ALONE,
        _mlp,
        title="features alone, no edges",
        trains=True,
        flags=_TRAINING_FLAGS,
        from_scratch=True,
    ),
    Method(
        "glnn",
        _glnn,
        title="features alone, taught by the graph model",
        trains=True,
        flags=_TRAINING_FLAGS,
    ),
    _from_scratch(
        "dropedge", "trained with edges dropped", baselines.train_dropedge, takes_rate=True
    ),
    _from_scratch(
        "dropnode", "trained with nodes dropped", baselines.train_dropnode, takes_rate=True
    ),
    _from_scratch(
        "dropmessage", "trained with messages dropped", baselines.train_dropmessage, takes_rate=True
    ),
    Method(
        "tuneup",
        _tuneup,
        title="trained further with edges dropped",
        trains=True,
        flags=_TRAINING_FLAGS,
        takes_rate=True,
        needs_classes=True,
    ),
    Method(
        "graphpatcher",
        _graphpatcher,
        title="with made-up neighbours added",
        needs_classes=True,
        flags=same_names("max_epochs"),
    ),
)
for _method in _COMMANDS_OWN:
    register_method(_method)

# The package's own methods. A user's may have been registered before this module was imported.
BUILT_IN = (*_TUNABLE, "backfill", "screen", "buffer", *(method.name for method in _COMMANDS_OWN))
