"""The methods that `harden` picks among. A new one is one more line of `REPAIRS`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from jax_filler.core import Model, Params
from jax_filler.graph import Graph
from jax_filler.methods.backfill import fit_backfill
from jax_filler.methods.buffer import fit_buffer
from jax_filler.methods.filler import fit_filler, pin_mean_degree

Options = Mapping[str, Any]


class Job(NamedTuple):
    """What every fit for one seed is given. `supervision` is `fit_buffer`'s, or None."""

    model: Model
    params: Params
    task: str
    expect: str
    key: jax.Array
    supervision: Options | None


class Repair(NamedTuple):
    """One method.

    Attributes:
        kind: of its correction. One at an aggregation may be combined with one at the output.
        fit: `(job, graph, **settled) -> (params, settled)`. What a first fit settles, such as its
            ridge, spares the later ones that search.
        strengths: the candidates, as `Kind.at_strength` takes them.
        needs_labels: whether it stops on validation labels.
    """

    kind: str
    fit: Callable[..., tuple[Params, Options]]
    strengths: tuple[float, ...]
    needs_labels: bool = False


def _filler_local(job: Job, graph: Graph, **settled: Any) -> tuple[Params, Options]:
    options = {"local": True, "expect": job.expect, "key": job.key, **settled}
    params, report = fit_filler(job.model, job.params, graph, **options)
    return pin_mean_degree(params, graph), {"ridge": next(iter(report.layers.values())).ridge}


def _backfill(job: Job, graph: Graph, **settled: Any) -> tuple[Params, Options]:
    params, report = fit_backfill(job.model, job.params, graph, task=job.task, **settled)
    return params, {"ridge": report.ridge}


def _buffer(job: Job, graph: Graph) -> tuple[Params, Options]:
    return fit_buffer(job.model, job.params, graph, key=job.key, **(job.supervision or {}))[0], {}


REPAIRS = {
    "filler-local": Repair("filler", _filler_local, (0.5, 1.0)),
    # At 0.1 it leaves all but the edgeless nodes nearly as they were.
    "backfill": Repair("backfill", _backfill, (0.1, 1.0, 3.0, 10.0)),
    "buffer": Repair("buffer", _buffer, (1.0,), needs_labels=True),
}
