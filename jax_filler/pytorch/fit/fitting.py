"""The steps that all fits of a torch module share.

`fit_module` removes the repairs that are to be replaced, presents the rest as a `TorchModel`, runs
a JAX fit on that, and stores the fitted arrays as buffers of a repaired copy. It then checks that
the copy computes what was fitted.

A *kind* is a kind of correction, such as `"filler"` or `"blend"`, and a *type* is a type of nodes
in a `HeteroData`, or None in a `Data`. An *entry* is a method of the module whose result is
repaired.
"""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np
import torch
from torch import Tensor, nn

from jax_filler.core import Params, corrections_of, predict
from jax_filler.core.contract import AGGREGATION, GRAPH
from jax_filler.core.corrections import kind_named
from jax_filler.errors import FitError, InputError
from jax_filler.graph import add_edges
from jax_filler.heads import HEADS
from jax_filler.params import Arrays, corrections_in, profile_of
from jax_filler.pytorch.fit import reading
from jax_filler.pytorch.fit.data import (
    GivenData,
    NodeType,
    as_whole_graph,
    count_links,
    node_stores,
)
from jax_filler.pytorch.fit.model import TorchModel
from jax_filler.pytorch.fit.profiles import with_training_profile
from jax_filler.pytorch.fit.runner import Runner
from jax_filler.pytorch.fit.supervision import squash_of
from jax_filler.pytorch.fit.tracing import Call, trace
from jax_filler.pytorch.repaired.arguments import fetch
from jax_filler.pytorch.repaired.assembly import Repairs, taken_apart, with_repairs
from jax_filler.pytorch.repaired.equations import as_given, as_outputs
from jax_filler.pytorch.repaired.record import KINDS, Entry, OutputRepair, RepairPlan
from jax_filler.support.pyg_modules import call_by_signature

Report = TypeVar("Report")
# Fits one type of nodes. It takes the model and the task of an earlier fit, if there was one, and
# returns the params, the task and a report.
Fit = Callable[[TorchModel, str | None], tuple[Params, str, Report]]
# Two outputs agree within this share of their norm, which allows for a module that uses bfloat16.
_TOLERANCE = 0.05
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def fit_module(
    module: nn.Module,
    source: GivenData,
    call: Call | Sequence[Call] | None,
    node_type: str | Sequence[str] | None,
    kinds: Collection[str],
    fit: Fit[Report],
    is_local: bool = False,
) -> tuple[nn.Module, Report | dict[str, Report]]:
    """Fits corrections for one type of nodes after the other, and returns the repaired copy.

    Args:
        module: the caller's module, which may have repairs already.
        source: the caller's data.
        call: how to call the module, or a list in which further calls name further methods to
            repair.
        node_type: the types of nodes to repair, if the caller has named them.
        kinds: the kinds of correction that this fit replaces.
        fit: the fit for one type of nodes.
        is_local: set by `harden`, under which a node's outputs must not depend on distant nodes. A
            FILLER correction that stays is then *pinned*: it uses the training graph's mean degree
            in place of each call's. The fit is also given the module with its earlier repairs, to
            compare with.

    Returns:
        The repaired module, and the report, or a dict of reports for several types of nodes.
    """
    first, *others = [call or call_by_signature] if call is None or callable(call) else call
    plain, repairs = taken_apart(module)
    if type(plain).__name__ == "LightGCN":
        raise InputError(
            "A LightGCN reads no features, so no repair can go into it. Take its embeddings with "
            "`jax_filler.adapters.from_lightgcn`, and pass those to `jax_filler.harden`."
        )
    source.check_transform()
    runner = Runner(plain, source, first)
    node_types, is_several = _node_types(runner, node_type)
    deployed = with_repairs(plain, repairs) if is_local and any(repairs.plan) else None
    repairs = _pinned(repairs, runner) if is_local else repairs
    reports: dict[NodeType, Report] = {}
    with _beside_torch():
        for name in node_types:
            task = next((o.task for o in repairs.plan.outputs if o.node_type == name), None)
            earlier, repairs = repairs.plan, _without(repairs, kinds, name)
            if reports or any(repairs.plan):  # The repairs that stay are part of the model.
                runner = Runner(with_repairs(plain, repairs), source, first)
            with TorchModel(runner, name).answering() as model:
                model.deployed = deployed if earlier != repairs.plan else None
                params, task, reports[name] = fit(model, task)
                entries = [
                    model.entry,
                    *(_further_entry(model, plain, other, task) for other in others),
                ]
                repairs = _with_fitted(repairs, model, params, task, entries)
                if profile_of(params):
                    repairs = with_training_profile(repairs, model)
                hardened = with_repairs(plain, repairs)
                _check(hardened, model, params)
                if corrections_of(params, "screen"):
                    for other in others:  # Each raises now if its edges cannot be screened.
                        trace(hardened, as_whole_graph(runner.sample), other)
    by_name = {str(name): report for name, report in reports.items()}
    return with_repairs(plain, repairs), by_name if is_several else reports[node_types[0]]


@contextlib.contextmanager
def _beside_torch() -> Iterator[None]:
    """Starts JAX without preallocation, and makes its products exact inside the context.

    By default JAX takes three quarters of a GPU's memory as it starts, which torch then lacks.
    """
    is_unset = _PREALLOCATE not in os.environ
    os.environ.setdefault(_PREALLOCATE, "false")
    try:
        jax.devices()
    finally:
        if is_unset:
            del os.environ[_PREALLOCATE]
    with jax.default_matmul_precision("highest"):
        yield


def _node_types(runner: Runner, given: str | Sequence[str] | None) -> tuple[list[NodeType], bool]:
    """Returns the types of nodes to repair, and whether the caller gets a report for each."""
    stores, paired = node_stores(runner.source.data), runner.source.paired
    if None in stores:
        if given is not None:
            raise InputError("node_type is for a HeteroData.")
        return [None], False
    names: list[NodeType] = [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))
    is_link = paired is not None and runner.is_link_model
    if given is None and paired is not None and is_link:
        ends = dict.fromkeys(paired[::2])
        names = [end for end in ends if reading.features_place(runner.trace, runner.step, end)]
        names = names or list(ends)  # These will be refused, for lack of features.
    elif given is None:
        names = [name for name, store in stores.items() if "y" in store]
    if not names or not set(names) <= set(paired[::2] if paired and is_link else stores):
        choices = ", ".join(map(str, paired[::2] if paired and is_link else stores))
        raise InputError(f"Pass the predicted node_type: one of {choices}, or a list of them.")
    paths = [reading.output_path(runner.trace, runner.step, n, runner.decodes) for n in names]
    if None not in paths and len(set(paths)) < len(names):
        choices = ", ".join(map(str, names))
        raise InputError(f"The module gives one output, so pass its node_type: one of {choices}.")
    return names, not isinstance(given, str) and (given is not None or is_link or len(names) > 1)


def _further_entry(model: TorchModel, plain: nn.Module, call: Call, task: str) -> Entry:
    """Describes another method that is to be repaired, after checking that it predicts the same."""
    runner, node_type = model.runner, model.node_type
    found = trace(plain, as_whole_graph(runner.sample), call)
    step = reading.predicting_step(found)
    if step.name != runner.step.name:
        owner = repr(runner.step.name) if runner.step.name else "the module itself"
        raise InputError(f"The repair belongs to {owner}, so each `call` must call that.")
    entry = reading.entry_of(found, step, node_type, runner.receivers, is_encoder=False)
    seeds = runner.source.seeds(runner.sample, node_type)
    first = fetch(runner.reach(plain, runner.sample.clone(), None)[1], model.entry.output)
    second = fetch(step.returned, entry.output)
    rows = [as_outputs(given[seeds].cpu(), squash_of(given, task)) for given in (first, second)]
    if task in ("multiclass", "binary") and model.num_classes > 1:
        rows = [logits.softmax(dim=1) for logits in rows]
    if rows[0].shape != rows[1].shape or not _agree(rows[1], rows[0]):
        raise InputError(
            f"`{entry.method}` does not give the predictions that the first `call` does, so the "
            "same repair does not fit both. Harden a copy for each."
        )
    return entry._replace(squash=squash_of(second, task))


def _without(repairs: Repairs, kinds: Collection[str], node_type: NodeType) -> Repairs:
    """Removes these kinds of correction for one type of nodes.

    The blend goes too, as does an older calibration, since it was fitted on top of the others.
    """
    outputs, on_top = [], [kind for kind in KINDS if kind_named(kind).is_fitted_last]
    for output in repairs.plan.outputs:
        gone = (*kinds, *on_top) if output.node_type == node_type else ()
        if buffers := {kind: names for kind, names in output.buffers.items() if kind not in gone}:
            outputs.append(output._replace(buffers=buffers))
    layers = {} if "filler" in kinds else repairs.plan.layers
    return repairs._replace(plan=RepairPlan(layers, tuple(outputs)))


def _pinned(repairs: Repairs, runner: Runner) -> Repairs:
    """Fixes the mean degree in each FILLER correction at the training graph's, for all calls."""
    layers, buffers = dict(repairs.plan.layers), dict(repairs.buffers)
    for name, repair in repairs.plan.layers.items():
        if "mean_degree" not in repair.arrays:
            (edges,) = runner.source.edges.values()
            links = count_links(edges, runner.receivers).sum()
            buffers[name, "filler_mean_degree"] = links / runner.source.data.num_nodes
            layers[name] = repair._replace(arrays=(*repair.arrays, "mean_degree"))
    return repairs._replace(plan=repairs.plan._replace(layers=layers), buffers=buffers)


def _with_fitted(
    repairs: Repairs, model: TorchModel, params: Params, task: str, entries: Sequence[Entry]
) -> Repairs:
    """Returns `repairs` with the corrections in `params` added, as buffers and in the plan."""
    layers, buffers = dict(repairs.plan.layers), dict(repairs.buffers)
    for site in model.sites:
        if arrays := _tensors(corrections_of(params, "filler").get(site.name, {})):
            layers[site.name] = site.repair._replace(arrays=tuple(arrays))
            buffers |= {(site.name, f"filler_{name}"): array for name, array in arrays.items()}
    step, outputs = model.runner.step, {o.node_type: o for o in repairs.plan.outputs}
    suffix = "" if model.node_type is None else re.sub(r"\W", "_", f"_{model.node_type}")
    names = {}
    for kind, fitted in _outer_corrections(params).items():
        if arrays := _tensors(fitted):
            if "bias" in arrays and kind_named(kind).at_output:
                arrays = _for_serving(arrays, task, model.widths[model.node_type])
            names[kind] = {name: f"{kind}{suffix}_{name}" for name in arrays}
            buffers |= {(step.name, names[kind][name]): array for name, array in arrays.items()}
    if names:
        new = OutputRepair(model.node_type, task, step.name, (), reading.layers_within(step), {})
        old = outputs.get(model.node_type, new)
        if old.owner != step.name:
            raise InputError(f"The earlier repair belongs to {old.owner!r}. Pass the same `call`.")
        by_method = {entry.method: entry for entry in (*old.entries, *entries)}
        outputs[model.node_type] = old._replace(
            entries=tuple(by_method.values()), buffers={**old.buffers, **names}
        )
    return repairs._replace(plan=RepairPlan(layers, tuple(outputs.values())), buffers=buffers)


def _outer_corrections(params: Params) -> dict[str, Arrays]:
    """Returns the arrays of each correction at the graph or at the output, by its kind."""
    found = corrections_in(params)
    outer = {kind: arrays for _, kind, arrays in found if kind_named(kind).place != AGGREGATION}
    for kind in outer.keys() - set(KINDS):
        raise FitError(f"The {kind} correction has no equations in PyTorch.")
    return outer


def _tensors(arrays: Arrays) -> dict[str, Tensor]:
    """Converts a correction's arrays to torch, except one that only names the task.

    The plan records the task instead.
    """
    return {name: torch.tensor(np.asarray(a)) for name, a in arrays.items() if name not in HEADS}


def _for_serving(student: dict[str, Tensor], task: str, width: int) -> dict[str, Tensor]:
    """Trims a student's arrays to what serving needs, for outputs of this `width`."""
    if "mean" not in student and (student["scales"] == 1).all():
        del student["scales"]  # Leaving them out saves a copy of the features.
    if task == "link":  # The fit padded the embeddings to the width of the other end's.
        by_output = student.keys() & {"kernel", "bias", "centre", "class_bias"}
        student |= {name: student[name][..., :width].contiguous() for name in by_output}
    return student


def _check(hardened: nn.Module, model: TorchModel, params: Params) -> None:
    """Raises unless the repaired torch module computes what JAX computes from `params`."""
    source, graph = model.runner.source, model.graph
    if source.loader is not None:  # Batches are drawn anew each time, with their own degrees.
        return
    data = source.shifted({})
    if corrections_of(params, "screen").get(GRAPH, {}).get("strength"):
        # A screen is only put to the test by wrong edges.
        graph = add_edges(graph, 0.25, key=jax.random.key(0), room=1)
        data = model.data_on(graph)
    expected = torch.tensor(np.asarray(predict(model, params, graph)))
    found = model.outputs(hardened, data).cpu()
    squash = model.entry.squash
    expected = as_outputs(as_given(expected, found, squash), squash)
    if squash:  # In float32, a probability near 0 or 1 does not give its logit back.
        expected, found = expected.clamp(-8, 8), found.clamp(-8, 8)
    if not _agree(found[: model.numbering.count], expected[: model.numbering.count]):
        raise FitError(
            "The hardened module does not give what was fitted. Is the module's forward random "
            "in eval mode, as with a dropout that is not told `training=self.training`?"
        )


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())
