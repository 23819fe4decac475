"""The JAX fits, from a torch module to a torch module."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import torch
from torch import nn

from jax_filler.core import Params, corrections_of, predict
from jax_filler.core.corrections import OUTPUT
from jax_filler.errors import FitError, InputError
from jax_filler.graph import Split
from jax_filler.heads import choose_head, head_of_model
from jax_filler.methods import backfill, filler
from jax_filler.methods import harden as choosing
from jax_filler.pytorch.data import PygGraph
from jax_filler.pytorch.hardened import as_outputs, install, plain_copy
from jax_filler.pytorch.model import Loader, TorchModel
from jax_filler.pytorch.survey import Call

_METHODS = ("filler-local", "backfill")
_TOLERANCE = 1e-2  # wide enough for half precision


def harden(
    module: nn.Module,
    data: Any,
    labels: Any = None,
    split: Split | None = None,
    *,
    call: Call | None = None,
    node_type: str | None = None,
    loader: Loader | None = None,
    methods: Sequence[str] = _METHODS,
    task: str | None = None,
    **options: Any,
) -> tuple[nn.Module, choosing.HardeningReport]:
    """`jax_filler.harden` for any PyG model that gives a row for each node.

    Args:
        module: the trained model. It is left as it is, and so is `data`.
        data: the training graph, a `Data` or `HeteroData` on the module's device.
        labels: by default `data.y`, if there is a `val_mask`. Without labels, the choice goes by
            agreement with the module's own predictions.
        split: by default from `data.val_mask`.
        call: `(module, data) -> predictions`. By default `module(data)`, or
            `module(data.x, edges)` with the edge attributes that its `forward` names.
        node_type: of a `HeteroData`, the one that is predicted; by default the one with a `y`.
        loader: for a graph too large for one pass, `data -> batches`, such as
            `lambda data: NeighborLoader(data, [-1, -1], batch_size=1024)`.
        methods: those to try. With none, the result computes what `module` does.
        task: see `TaskOptions`.
        **options: see `jax_filler.harden`: `expect`, `metric`, `max_loss_points` and `key`.

    Returns:
        A copy of the module in eval mode, whose corrections are buffers, and the report.
    """
    if isinstance(methods, str) or not set(methods) <= set(_METHODS):
        raise InputError(f"methods must list some of {', '.join(_METHODS)}, but is {methods!r}.")
    with _attached(module, data, call, node_type, loader) as model:
        graph, width = model.source.graph, model.num_classes
        labels, split = model.source.supervision(labels, split)
        if labels is None:
            name = head_of_model({}, width, task).name
        else:
            name = choose_head(labels, graph.num_nodes, width, task)[0].name
        _undo_final_squash(model, name)
        tried = [own for own in methods if model.sites or own == "backfill"]
        params, report = choosing.harden(
            model, {}, graph, labels, split, methods=tried, task=task, **options
        )
        notes = (*report.notes, *(model.notes if "filler-local" in methods else ()))
        return _hardened(model, params, name), dataclasses.replace(report, notes=notes)


def fit_filler(
    module: nn.Module, data: Any, *, call: Call | None = None, **options: Any
) -> tuple[nn.Module, filler.FillerReport]:
    """`jax_filler.fit_filler`, with its options. The other arguments are `harden`'s."""
    with _attached(module, data, call, None, None) as model:
        for note in model.notes:
            warnings.warn(note, stacklevel=2)
        if not model.sites:
            raise InputError("No layer of this module can take FILLER. Use fit_backfill or harden.")
        params, report = filler.fit_filler(model, {}, model.source.graph, **options)
        return _hardened(model, params, None), report


def fit_backfill(
    module: nn.Module,
    data: Any,
    *,
    call: Call | None = None,
    node_type: str | None = None,
    loader: Loader | None = None,
    task: str | None = None,
    **options: Any,
) -> tuple[nn.Module, backfill.BackfillReport]:
    """`jax_filler.fit_backfill`, with its options. The other arguments are `harden`'s."""
    with _attached(module, data, call, node_type, loader) as model:
        task = head_of_model({}, model.num_classes, task).name
        _undo_final_squash(model, task)
        params, report = backfill.fit_backfill(model, {}, model.source.graph, task=task, **options)
        return _hardened(model, params, task), report


def _attached(
    module: nn.Module, data: Any, call: Call | None, node_type: str | None, loader: Loader | None
) -> contextlib.closing[TorchModel]:
    return contextlib.closing(TorchModel(module, PygGraph(data, node_type), call, loader))


def _undo_final_squash(model: TorchModel, task: str) -> None:
    """Probabilities must not be taken for logits."""
    outputs = model.intact
    if task in ("regression", "link") or outputs.min() < 0 or outputs.max() > 1:
        return
    if task == "multilabel" or outputs.shape[1] == 1:
        model.squash = "sigmoid"
    elif (outputs.sum(dim=1) - 1).abs().max() < _TOLERANCE:
        model.squash = "softmax"
    model.intact = as_outputs(outputs, model.squash)


def _hardened(model: TorchModel, params: Params, task: str | None) -> nn.Module:
    """Raises unless it computes what was fitted."""
    buffers = dict(_buffers(params, task))
    rescales = "backfill_scales" in buffers and bool((buffers["backfill_scales"] != 1).any())
    layout = model.layout | {"task": task, "squash": model.squash, "rescales": rescales}
    hardened = install(plain_copy(model.module), layout, buffers)
    if model.is_batched:  # batches are drawn anew each time, and have degrees of their own
        return hardened
    expected = _as_tensor(predict(model, params, model.source.graph))[: model.source.count]
    found = model.outputs(hardened, model.source.data)
    if model.squash:  # whose far tails float32 does not keep
        expected, found = expected.clamp(-8, 8), found.clamp(-8, 8)
    if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise FitError(
            "The hardened module does not give what was fitted. Is the module's forward random "
            "in eval mode, as with a dropout that is not told `training=self.training`?"
        )
    return hardened


def _buffers(params: Params, task: str | None) -> Iterator[tuple[str, torch.Tensor]]:
    for kind in ("filler", "backfill"):
        for site, arrays in corrections_of(params, kind).items():
            owner = "" if (kind, site) == ("backfill", OUTPUT) or not site else f"{site}."
            yield from (
                (f"{owner}{kind}_{k}", _as_tensor(v)) for k, v in arrays.items() if k != task
            )


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_dlpack(jax.device_put(array, jax.devices("cpu")[0]))
