"""What the fits share: from a module and its data to a `TorchModel`, and from params back."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import torch
from torch import Tensor, nn

from jax_filler.core import Params, corrections_of, predict
from jax_filler.core.contract import GRAPH, OUTPUT
from jax_filler.errors import FitError, InputError
from jax_filler.graph import add_edges
from jax_filler.heads import HEADS
from jax_filler.params import profile_of
from jax_filler.pytorch import reading
from jax_filler.pytorch.argument_paths import fetch
from jax_filler.pytorch.call_trace import Call, trace
from jax_filler.pytorch.data import NodeType, Source, as_whole_graph, count_links, node_stores
from jax_filler.pytorch.hardened import Repairs, taken_apart, with_repairs
from jax_filler.pytorch.layout import Entry, Layout, OutputRepair
from jax_filler.pytorch.model import TorchModel
from jax_filler.pytorch.profiles import with_training_profile
from jax_filler.pytorch.runner import Runner
from jax_filler.pytorch.supervision import squash_of
from jax_filler.pytorch.terms import as_given, as_outputs
from jax_filler.support.pyg_modules import call_by_signature

Report = TypeVar("Report")
# `(model, task of an earlier fit) -> params, task, report`
Fit = Callable[[TorchModel, str | None], tuple[Params, str, Report]]
# Of the whole output's norm. It admits a module in bfloat16, or with products rounded to that.
_TOLERANCE = 0.05
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"


def fit_module(
    module: nn.Module,
    source: Source,
    call: Call | Sequence[Call] | None,
    node_type: str | Sequence[str] | None,
    kinds: Collection[str],
    fit: Fit[Report],
    is_local: bool = False,
) -> tuple[nn.Module, Report | dict[str, Report]]:
    """Replaces the corrections of these `kinds`, for one type of nodes after the other.

    With `is_local`, as for `harden`, a FILLER correction that stays stops reading the whole graph's
    mean degree, and the fit can compare its result with the repairs that it replaces.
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
    deployed = with_repairs(plain, repairs) if is_local and any(repairs.layout) else None
    repairs = _pinned(repairs, runner) if is_local else repairs
    reports: dict[Any, Report] = {}
    with _beside_torch():
        for name in node_types:
            task = next((o.task for o in repairs.layout.outputs if o.node_type == name), None)
            earlier, repairs = repairs.layout, _without(repairs, kinds, name)
            if reports or any(repairs.layout):  # what stays counts as part of the model
                runner = Runner(with_repairs(plain, repairs), source, first)
            with contextlib.closing(TorchModel(runner, name)) as model:
                model.deployed = deployed if earlier != repairs.layout else None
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
                for other in others if corrections_of(params, "screen") else ():
                    trace(hardened, as_whole_graph(runner.sample), other)  # raises if it cannot
    return with_repairs(plain, repairs), reports if is_several else reports[node_types[0]]


@contextlib.contextmanager
def _beside_torch() -> Iterator[None]:
    """JAX reads the variable once, as it starts, and would take three quarters of a GPU."""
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
    """Those to repair, and whether the caller gets a report for each."""
    stores, paired = node_stores(runner.source.data), runner.source.paired
    if None in stores:
        if given is not None:
            raise InputError("node_type is for a HeteroData.")
        return [None], False
    names: list[Any] = [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))
    is_link = paired is not None and runner.is_link_model
    if given is None and paired is not None and is_link:
        ends = dict.fromkeys(paired[::2])
        names = [end for end in ends if reading.features_place(runner.trace, runner.step, end)]
        names = names or list(ends)  # to be refused for lack of features
    elif given is None:
        names = [name for name, store in stores.items() if "y" in store]
    if not names or not set(names) <= set(paired[::2] if paired and is_link else stores):
        choices = ", ".join(map(str, paired[::2] if paired and is_link else stores))
        raise InputError(f"Pass the predicted node_type: one of {choices}, or a list of them.")
    paths = [reading.output_path(runner.trace, runner.step, n, runner.decodes) for n in names]
    if None not in paths and len(set(paths)) < len(names):
        raise InputError(
            f"The module gives one output, so pass its node_type: one of {', '.join(names)}."
        )
    return names, not isinstance(given, str) and (given is not None or is_link or len(names) > 1)


def _further_entry(model: TorchModel, plain: nn.Module, call: Call, task: str) -> Entry:
    """Another method that is to give the repaired output. It must agree with the first."""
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
    """A blend or a calibration was fitted on the corrections before it, so a new fit drops it."""
    outputs = []
    for output in repairs.layout.outputs:
        gone = (*kinds, "blend", "calibration") if output.node_type == node_type else ()
        if buffers := {kind: names for kind, names in output.buffers.items() if kind not in gone}:
            outputs.append(output._replace(buffers=buffers))
    layers = {} if "filler" in kinds else repairs.layout.layers
    return repairs._replace(layout=Layout(layers, tuple(outputs)))


def _pinned(repairs: Repairs, runner: Runner) -> Repairs:
    layers, buffers = dict(repairs.layout.layers), dict(repairs.buffers)
    for name, repair in repairs.layout.layers.items():
        if "mean_degree" not in repair.arrays:
            (edges,) = runner.source.edges.values()
            links = count_links(edges, runner.receivers).sum()
            buffers[name, "filler_mean_degree"] = links / runner.source.data.num_nodes
            layers[name] = repair._replace(arrays=(*repair.arrays, "mean_degree"))
    return repairs._replace(layout=repairs.layout._replace(layers=layers), buffers=buffers)


def _with_fitted(
    repairs: Repairs, model: TorchModel, params: Params, task: str, entries: Sequence[Entry]
) -> Repairs:
    layers, buffers = dict(repairs.layout.layers), dict(repairs.buffers)
    for site in model.sites:
        if arrays := _tensors(corrections_of(params, "filler").get(site.name, {})):
            layers[site.name] = site.repair._replace(arrays=tuple(arrays))
            buffers |= {(site.name, f"filler_{name}"): array for name, array in arrays.items()}
    step, outputs = model.runner.step, {o.node_type: o for o in repairs.layout.outputs}
    suffix = "" if model.node_type is None else re.sub(r"\W", "_", f"_{model.node_type}")
    names = {}
    for kind, place in (("screen", GRAPH), ("backfill", OUTPUT), ("blend", OUTPUT)):
        if arrays := _tensors(corrections_of(params, kind).get(place, {})):
            if "bias" in arrays and place == OUTPUT:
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
    return repairs._replace(layout=Layout(layers, tuple(outputs.values())), buffers=buffers)


def _tensors(arrays: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: torch.tensor(np.asarray(a)) for name, a in arrays.items() if name not in HEADS}


def _for_serving(student: dict[str, Tensor], task: str, width: int) -> dict[str, Tensor]:
    if "mean" not in student and (student["scales"] == 1).all():
        del student["scales"]  # which spares a copy of the features
    if task == "link":  # the other end's embeddings may be wider
        by_output = student.keys() & {"kernel", "bias", "centre", "class_bias"}
        student |= {name: student[name][..., :width].contiguous() for name in by_output}
    return student


def _check(hardened: nn.Module, model: TorchModel, params: Params) -> None:
    """Raises unless it computes what was fitted."""
    source, graph = model.runner.source, model.graph
    if source.loader is not None:  # batches are drawn anew each time, with degrees of their own
        return
    data = source.shifted({})
    if corrections_of(params, "screen").get(GRAPH, {}).get("strength"):  # it must have work to do
        graph = add_edges(graph, 0.25, key=jax.random.key(0), room=1)
        data = model.data_on(graph)
    expected = torch.tensor(np.asarray(predict(model, params, graph)))
    found = model.outputs(hardened, data)
    squash = model.entry.squash
    expected = as_outputs(as_given(expected, found, squash), squash)
    if squash:  # whose far tails float32 does not keep
        expected, found = expected.clamp(-8, 8), found.clamp(-8, 8)
    if not _agree(found[: model.numbering.count], expected[: model.numbering.count]):
        raise FitError(
            "The hardened module does not give what was fitted. Is the module's forward random "
            "in eval mode, as with a dropout that is not told `training=self.training`?"
        )


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())
