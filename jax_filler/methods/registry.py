"""The table of methods, with the repairs that are built in."""

import functools
from collections.abc import Sequence
from typing import Any

from jax_filler.core.corrections import KINDS, kind_named, register_kind
from jax_filler.core.kinds import Backfill, Buffer, Filler, Screen
from jax_filler.errors import InputError
from jax_filler.methods.backfill import factorise_backfill, fit_backfill
from jax_filler.methods.buffer import fit_buffer
from jax_filler.methods.filler import factorise_features, fit_filler
from jax_filler.methods.method import Fitted, Job, Method, same_names
from jax_filler.methods.screen import fit_screen
from jax_filler.training.seeds import of_one_seed

METHODS: dict[str, Method] = {}


def register_method(method: Method) -> Method:
    """Makes a method a row of the command and, if it has a `kind`, a source for `harden`.

    A `kind` that is a class is registered with it.
    Registering a name again from the same module, as a notebook does, replaces the method.

    Example:
        >>> def fit(job):
        ...     return jf.Fitted(jf.fit_filler(job.model, job.params, job.graph, exponent=0)[0])
        >>> method = jf.register_method(jf.Method("er-basic", fit, "filler", is_default=False))
    """
    owner = _module_of(METHODS.get(method.name, method))
    if owner != _module_of(method):
        raise InputError(f"The name {method.name!r} belongs to a method of {owner}.")
    if isinstance(method.kind, str):
        kind_named(method.kind)
    elif method.kind is not None and type(KINDS.get(method.kind.name)) is not method.kind:
        register_kind(method.kind)
    METHODS[method.name] = method
    return method


def repairs() -> dict[str, Method]:
    """Returns the methods that add a correction to a trained model."""
    return {name: method for name, method in METHODS.items() if method.kind is not None}


def default_repairs(shifts: Sequence[str]) -> list[str]:
    """Returns the names of the repairs that `harden` tries for these shifts by default."""
    return [name for name, m in repairs().items() if m.is_default and set(m.serves) & set(shifts)]


def _module_of(method: Method) -> str:
    return getattr(method.fit, "func", method.fit).__module__


def _filler(job: Job, *, local: bool, **options: Any) -> Fitted:
    expect = "new-nodes" if local and job.expect == "new-nodes" else "removal"
    options = {"local": local, "expect": expect, "key": job.key, "measure": False, **options}
    params, report = of_one_seed(fit_filler(job.model, job.params, job.graph, **options))
    has_chosen = expect == "new-nodes" and options.get("ridge") is None
    choices = {"ridge": next(iter(report.layers.values())).ridge} if has_chosen else {}
    return Fitted(params, choices, report=report)


def _backfill(job: Job, **options: Any) -> Fitted:
    params, report = of_one_seed(
        fit_backfill(job.model, job.params, job.graph, task=job.task, **options)
    )
    return Fitted(params, {"ridge": report.ridge}, report=report)


def _screen(job: Job, **options: Any) -> Fitted:
    params, report = of_one_seed(
        fit_screen(job.model, job.params, job.graph, task=job.task, **options)
    )
    return Fitted(params, report=report, doubt="" if report.is_active else str(report))


def _buffer(job: Job, **options: Any) -> Fitted:
    assert job.labels is not None
    assert job.split is not None
    options = {"key": job.key, "task": job.task, "metric": job.metric, **options}
    params, history = fit_buffer(job.model, job.params, job.graph, job.labels, job.split, **options)
    return Fitted(params, history=history)


_FILLER: dict[str, Any] = {
    "kind": Filler,
    "strengths": (0.5, 1.0),
    "factorise": factorise_features,
}
_PAPER_FLAGS = same_names("step_size", "iterations", "exponent", "perturbation", "draws")
for _method in (
    Method(
        "filler",
        functools.partial(_filler, local=False),
        is_default=False,
        title="repaired by FILLER, as published",
        flags=same_names("ridge", "solver") | _PAPER_FLAGS,
        **_FILLER,
    ),
    Method(
        "filler-local",
        functools.partial(_filler, local=True),
        is_default=False,
        title="repaired by FILLER, node by node",
        flags=same_names("ridge", "solver"),
        **_FILLER,
    ),
    Method(
        "backfill",
        _backfill,
        Backfill,
        factorise=factorise_backfill,
        title="features fill in where edges are few",
    ),
    Method(
        "screen",
        _screen,
        Screen,
        strengths=(1.0, 2.0),
        serves=("noise",),
        title="edges that look wrong are dropped",
    ),
    Method(
        "buffer",
        _buffer,
        Buffer,
        is_default=False,
        trains=True,
        title="repaired by an Aggregation Buffer",
        flags=same_names("edge_rate", "balance", "max_epochs", "patience")
        | {option: f"buffer_{option}" for option in ("dropout", "learning_rate", "recipe")},
    ),
):
    register_method(_method)
