"""The JAX fits, from a torch module to a torch module."""

import dataclasses
import re
import warnings
from collections.abc import Mapping, Sequence

from jax.typing import ArrayLike
from torch import Tensor, nn

from jax_filler.core import Params
from jax_filler.errors import InputError
from jax_filler.graph import Split
from jax_filler.heads import Head
from jax_filler.heads.choice import MetricOption
from jax_filler.methods import backfill, filler, screen
from jax_filler.methods import harden as choosing
from jax_filler.methods.backfill import BackfillReport
from jax_filler.methods.filler import FillerReport
from jax_filler.methods.harden import HardeningReport
from jax_filler.methods.registry import default_repairs, repairs
from jax_filler.methods.screen import ScreenReport
from jax_filler.pytorch.call_trace import Call
from jax_filler.pytorch.data import Loader, PygData, Source, Transform
from jax_filler.pytorch.fitting import fit_module
from jax_filler.pytorch.links import pair_labels
from jax_filler.pytorch.model import TorchModel
from jax_filler.pytorch.supervision import graph_in_time, node_labels, squash_of, task_of

Task = str | Mapping[str, str] | None


def harden(
    module: nn.Module,
    data: PygData,
    labels: ArrayLike | Tensor | None = None,
    split: Split | None = None,
    *,
    call: Call | Sequence[Call] | None = None,
    node_type: str | Sequence[str] | None = None,
    loader: Loader | None = None,
    transform: Transform | None = None,
    expect: str | Sequence[str] = "new-nodes",
    methods: Sequence[str] | None = None,
    task: Task = None,
    metric: MetricOption = None,
    **options: object,
) -> tuple[nn.Module, HardeningReport | dict[str, HardeningReport]]:
    """`jax_filler.harden` for any PyG model that gives a row for each node, or scores pairs.

    Args:
        module: the trained model. It is left as it is, and so is `data`. Earlier corrections stay,
            unless they are of one of the `methods` and for the same type of nodes.
        data: the training graph, a `Data` or `HeteroData` on the module's device. For a link
            model, the validation data that `RandomLinkSplit` gives.
        labels: by default `data.y`, if there is a `val_mask`. Without labels, the choice goes by
            agreement with the module's own predictions.
        split: by default from `data.val_mask` and `data.train_mask`. A student learns the labels of
            the training nodes, if there is such a mask.
        call: `(module, data) -> predictions`. By default `module(data)`, or
            `module(data.x, edges)` with the edge attributes that its `forward` names; for a link
            model, with `edge_label_index` or through `encode` and `decode`. In a list, further
            calls name further methods that give the same predictions, and are repaired too.
        node_type: of a `HeteroData`, one or several; by default those with a `y`, or for a link
            model both ends.
        loader: for a graph too large for one pass, `data -> batches`, such as
            `lambda data: NeighborLoader(data, [-1, -1], batch_size=1024)`.
        transform: `data -> data`, which makes the edge weights from the raw `data`. It is applied
            anew after each shift.
        expect: one or several of `"new-nodes"`, `"removal"` and `"noise"`.
        methods: the sources of the blend; by default `"backfill"`, and `"screen"` for wrong edges.
            You may add `"filler-local"`. With none, it only calibrates.
        task: see `TaskOptions`, or one for each type of nodes. By default `y` tells it.
        metric: see `TaskOptions`.
        **options: see `jax_filler.harden`: `max_loss_points` and `key`.

    Returns:
        A copy of the module in eval mode, whose corrections are buffers, and the report. For
        several types of nodes, and for links in a `HeteroData`, a dict with a report for each.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GraphSAGE
        >>> from jax_filler import pytorch
        >>> given = Data(torch.randn(200, 4), torch.randint(200, (2, 900)))
        >>> hardened, report = pytorch.harden(GraphSAGE(4, 8, 2, 3), given, methods=["backfill"])
        >>> hardened(given.x, given.edge_index).shape
        torch.Size([200, 3])
    """
    known = {
        name: method
        for name, method in repairs().items()
        if method.correction.name in ("filler", "backfill", "screen") and not method.trains
    }
    shifts = choosing.checked_shifts(expect)
    names = [n for n in known if n in default_repairs(shifts)] if methods is None else methods
    if isinstance(names, str) or not set(names) <= known.keys():
        raise InputError(f"methods must list some of {', '.join(known)}, but is {methods!r}.")
    if any(re.search(r"(^|\.)blend\w*_kernel$", key) for key in _buffer_names(module)):
        names = [*names, "backfill"]  # an earlier blend is replaced, and must keep its students
    if not (labels is split is None or node_type is None or isinstance(node_type, str)):
        raise InputError("For several types of nodes, put the labels into `y` and `val_mask`.")

    def fit(model: TorchModel, earlier: str | None) -> tuple[Params, str, HardeningReport]:
        name = _settle_task(model, labels, task, earlier)
        head: str | Head = name
        if name != "link":
            supervision = node_labels(model, labels, split)
        elif labels is None and (pairs := pair_labels(model, _given(task, model), metric)):
            head, supervision = pairs[0], pairs[1:]
        elif labels is not None and model.runner.decodes:
            raise InputError("Put a link model's pairs into the data's `edge_label_index`.")
        else:
            supervision = (None, None) if labels is None else node_labels(model, labels, split)
        fillers = [method for method in names if known[method].correction.name == "filler"]
        tried = [method for method in names if model.sites or method not in fillers]
        settings: dict = {"methods": tried, "task": head, "metric": metric, "expect": expect}
        settings |= options
        params, report = choosing.harden(model, {}, graph_in_time(model), *supervision, **settings)
        assert isinstance(report, HardeningReport)
        notes = (*report.notes, *(model.notes if fillers else ()))
        return params, name, dataclasses.replace(report, notes=notes)

    source = Source(data, transform, loader, task == "link" and labels is None)
    kinds = {known[name].correction.name for name in names}
    if "noise" in shifts or "screen" in kinds:
        source.check_screenable()
    return fit_module(module, source, call, node_type, kinds, fit, is_local=True)


def fit_filler(
    module: nn.Module,
    data: PygData,
    *,
    call: Call | None = None,
    transform: Transform | None = None,
    **options: object,
) -> tuple[nn.Module, FillerReport]:
    """`jax_filler.fit_filler`, with its options. The other arguments are `harden`'s.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GCN
        >>> from jax_filler import pytorch
        >>> given = Data(torch.randn(200, 4), torch.randint(200, (2, 900)))
        >>> hardened, report = pytorch.fit_filler(GCN(4, 8, 2, 3), given, local=True)
        >>> hardened.convs[0].filler_kernel.shape
        torch.Size([4, 8])
    """

    def fit(model: TorchModel, earlier: str | None) -> tuple[Params, str, FillerReport]:
        for note in model.notes:
            warnings.warn(note, stacklevel=4)
        if not model.sites:
            raise InputError("No layer of this module can take FILLER. Use fit_backfill or harden.")
        settings: dict = options
        params, report = filler.fit_filler(model, {}, model.graph, **settings)
        assert isinstance(report, FillerReport)
        return params, earlier or "", report

    source = Source(data, transform, None, False)
    if hasattr(data, "node_types"):
        raise InputError("FILLER needs one type of nodes. Use fit_backfill or harden.")
    hardened, report = fit_module(module, source, call, None, {"filler"}, fit)
    assert isinstance(report, FillerReport)
    return hardened, report


def fit_backfill(
    module: nn.Module,
    data: PygData,
    *,
    call: Call | Sequence[Call] | None = None,
    node_type: str | Sequence[str] | None = None,
    loader: Loader | None = None,
    transform: Transform | None = None,
    task: Task = None,
    **options: object,
) -> tuple[nn.Module, BackfillReport | dict[str, BackfillReport]]:
    """`jax_filler.fit_backfill`, with its options. The other arguments are `harden`'s.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GCN
        >>> from jax_filler import pytorch
        >>> given = Data(torch.randn(200, 4), torch.randint(200, (2, 900)))
        >>> hardened, report = pytorch.fit_backfill(GCN(4, 8, 2, 3), given, task="multiclass")
        >>> isinstance(hardened, GCN), report.task
        (True, 'multiclass')
    """

    def fit(model: TorchModel, earlier: str | None) -> tuple[Params, str, BackfillReport]:
        name = _settle_task(model, None, task, earlier)
        settings: dict = {"task": name, **options}
        params, report = backfill.fit_backfill(model, {}, model.graph, **settings)
        assert isinstance(report, BackfillReport)
        return params, name, report

    source = Source(data, transform, loader, task == "link")
    return fit_module(module, source, call, node_type, {"backfill"}, fit)


def fit_screen(
    module: nn.Module,
    data: PygData,
    *,
    call: Call | Sequence[Call] | None = None,
    loader: Loader | None = None,
    task: str | None = None,
    **options: object,
) -> tuple[nn.Module, ScreenReport]:
    """`jax_filler.fit_screen`, with its options. The other arguments are `harden`'s.

    Example:
        >>> import torch
        >>> from torch_geometric.data import Data
        >>> from torch_geometric.nn import GCN
        >>> from jax_filler import pytorch
        >>> given = Data(torch.randn(200, 4), torch.randint(200, (2, 900)))
        >>> hardened, report = pytorch.fit_screen(GCN(4, 8, 2, 3), given, task="multiclass")
        >>> report.is_active  # random edges tell nothing
        False
    """

    def fit(model: TorchModel, earlier: str | None) -> tuple[Params, str, ScreenReport]:
        name = _settle_task(model, None, task, earlier)
        settings: dict = {"task": name, **options}
        if any(key.endswith("backfill_strength") for key in model.runner.module.state_dict()):
            settings["backfill"] = 0
        params, report = screen.fit_screen(model, {}, model.graph, **settings)
        assert isinstance(report, ScreenReport)
        return params, name, report

    source = Source(data, None, loader, task == "link")
    source.check_screenable()
    hardened, report = fit_module(module, source, call, None, {"screen"}, fit)
    assert isinstance(report, ScreenReport)
    return hardened, report


def _buffer_names(module: object) -> list[str]:
    return [name for name, _ in module.named_buffers()] if isinstance(module, nn.Module) else []


def _given(task: Task, model: TorchModel) -> str | None:
    return task.get(str(model.node_type)) if isinstance(task, Mapping) else task


def _settle_task(model: TorchModel, labels: object, task: Task, earlier: str | None) -> str:
    """From here on, the model gives logits where its module gives probabilities."""
    name = task_of(model, labels, _given(task, model), earlier)
    model.entry = model.entry._replace(squash=squash_of(model.intact, name))
    return name
