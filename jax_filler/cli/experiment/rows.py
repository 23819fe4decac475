"""Registers the methods that only the command runs by name: `auto`, and the baselines."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

from jax_filler import baselines
from jax_filler.core import Model, Params
from jax_filler.methods.buffer import train_with_buffer
from jax_filler.methods.harden import harden
from jax_filler.methods.method import Fitted, Job, Method, same_names
from jax_filler.methods.registry import METHODS, default_repairs, register_method
from jax_filler.methods.tuning import tune_filler
from jax_filler.models import GNN, MLP
from jax_filler.training import History, train

FEATURES_ALONE = "mlp"
_TRAINING_FLAGS = same_names("learning_rate", "weight_decay", "max_epochs", "patience")


def method_named(name: str, *, tune: bool = False) -> Method:
    """A row's method. With `tune`, FILLER's strength is chosen on validation nodes."""
    method = _BASE if name == "base" else METHODS[name]
    if not (tune and name in ("filler", "filler-local")):
        return method
    fit = functools.partial(_tuned_filler, local=name == "filler-local")
    return dataclasses.replace(
        method, fit=fit, flags=same_names("max_loss_points") | {**method.flags}
    )


def title_of(name: str) -> str:
    """Empty for a method that was registered only in the process that wrote some results."""
    return method_named(name).title if name in ("base", *METHODS) else ""


def _trained(
    function: Callable[..., tuple[Params, History]], *start: Any, job: Job, **options: Any
) -> Fitted:
    options |= {"key": job.key, "task": job.task, "metric": job.metric}
    params, history = function(*start, job.graph, job.labels, job.split, **options)
    return Fitted(params, history=history)


def _from_scratch(name: str, title: str, function: Callable[..., Any], **fields: Any) -> Method:
    def fit(job: Job, **options: Any) -> Fitted:
        return _trained(function, job.model, job=job, **options)

    fields = {"flags": _TRAINING_FLAGS, **fields}
    return Method(name, fit, title=title, trains=True, from_scratch=True, **fields)


def _auto(job: Job, **options: Any) -> Fitted:
    options |= {"expect": job.expect, "key": job.key, "task": job.task, "metric": job.metric}
    params, report = harden(job.model, job.params, job.graph, job.labels, job.split, **options)
    assert not isinstance(report, list)
    tried = default_repairs([job.expect])
    choices = {f"{name} strength": report.chosen.get(name, 0.0) for name in tried}
    return Fitted(params, choices, report=report)


def _tuned_filler(job: Job, *, local: bool, **options: Any) -> Fitted:
    assert job.labels is not None
    assert job.split is not None
    expect = "new-nodes" if local and job.expect == "new-nodes" else "removal"
    options |= {"local": local, "expect": expect, "key": job.key}
    options |= {"task": job.task, "metric": job.metric}
    params, report = tune_filler(job.model, job.params, job.graph, job.labels, job.split, **options)
    assert not isinstance(report, list)
    return Fitted(params, {"strength": report.strength}, report=report)


def _mlp_like(model: Any) -> MLP:
    shared = (field.name for field in dataclasses.fields(GNN))
    return MLP(**{name: getattr(model, name) for name in shared if name not in ("parent", "name")})


def _mlp(job: Job, **options: Any) -> Fitted:
    mlp = _mlp_like(job.model)  # it has no neighbours to sample
    return _trained(train, mlp, job=job, **options | {"batching": None})._replace(model=mlp)


def _glnn(job: Job, **options: Any) -> Fitted:
    options |= {"student": (mlp := _mlp_like(job.model)), "batching": None}
    taught = _trained(baselines.train_glnn, job.model, job.params, job=job, **options)
    return taught._replace(model=mlp)


def _tuneup(job: Job, **options: Any) -> Fitted:
    return _trained(baselines.train_tuneup, job.model, job.params, job=job, **options)


def _graphpatcher(job: Job, *, max_epochs: int) -> Fitted:
    most = min(max_epochs, baselines.graphpatcher.fit.PATCHER_OPTIONS["max_epochs"])
    problem: Any = job.model, job.params, job.graph, job.labels, job.split
    model, params, history = baselines.fit_graphpatcher(
        *problem, key=job.key, task=job.task, metric=job.metric, max_epochs=most
    )
    return Fitted(params, model=cast(Model, model), history=history)  # it has no hook


_BASE = _from_scratch("base", "as trained, with no repair", train)
_TRAINS: dict[str, Any] = {"trains": True, "flags": _TRAINING_FLAGS}
for _method in (
    Method(
        "auto", _auto, title="the repair that validation chose", flags=same_names("max_loss_points")
    ),
    _from_scratch(
        "buffer-joint",
        "trained together with an Aggregation Buffer",
        train_with_buffer,
        flags={
            "dropout": "buffer_dropout",
            **same_names("edge_rate", "balance"),
            **_TRAINING_FLAGS,
        },
    ),
    Method(FEATURES_ALONE, _mlp, title="features alone, no edges", from_scratch=True, **_TRAINS),
    Method("glnn", _glnn, title="features alone, taught by the graph model", **_TRAINS),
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
        takes_rate=True,
        needs_classes=True,
        **_TRAINS,
    ),
    Method(
        "graphpatcher",
        _graphpatcher,
        title="with made-up neighbours added",
        needs_classes=True,
        flags=same_names("max_epochs"),
    ),
):
    register_method(_method)
