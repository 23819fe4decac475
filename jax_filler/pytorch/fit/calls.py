"""The public fits, each of which takes a torch module and returns a repaired copy of it.

A *repair* is a small term that is fitted beside a trained model's unchanged weights, against a
*shift*: a way in which later graphs differ from the training graph, such as missing edges.
`fit_filler`, `fit_backfill` and `fit_screen` each fit one repair, and `harden` fits and combines
several.
"""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence

from jax.typing import ArrayLike
from torch import Tensor, nn

from jax_filler.core import Params
from jax_filler.core.contract import AGGREGATION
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
from jax_filler.pytorch.fit.data import GivenData, Loader, PygData, Transform
from jax_filler.pytorch.fit.fitting import fit_module
from jax_filler.pytorch.fit.links import pair_labels
from jax_filler.pytorch.fit.model import TorchModel
from jax_filler.pytorch.fit.supervision import (
    Labels,
    graph_in_time,
    node_labels,
    squash_of,
    task_of,
)
from jax_filler.pytorch.fit.tracing import Call
from jax_filler.pytorch.repaired.assembly import corrections_around
from jax_filler.pytorch.repaired.record import KINDS

# A task's name, or one for each type of nodes.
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
    """Runs `jax_filler.harden` on any PyG model that gives a row for each node, or scores pairs.

    Args:
        module: the trained model. Neither it nor `data` is changed. Earlier corrections stay,
            unless they are of one of the `methods` and for the same type of nodes.
        data: the training graph, as a `Data` or `HeteroData` on the module's device. For a link
            model, pass the validation data that `RandomLinkSplit` gives.
        labels: the nodes' labels. By default they are `data.y`, if there is a `val_mask`. Without
            labels, the repair is fitted to agree with the module's own predictions.
        split: the training and validation nodes, by default `data.train_mask` and `data.val_mask`.
            If there are training nodes, a regression on the features learns their labels.
        call: a function `(module, data) -> predictions`. By default the call is `module(data)`, or
            `module(data.x, edges)` with the edge attributes that its `forward` names. A link model
            is called with `edge_label_index`, or through `encode` and `decode`. In a list, the
            further calls name further methods that give the same predictions, which are repaired
            too.
        node_type: the type or types of nodes to repair in a `HeteroData`. By default they are those
            with a `y`, or for a link model both ends.
        loader: a function `data -> batches` for a graph that is too large for one pass, such as
            `lambda data: NeighborLoader(data, [-1, -1], batch_size=1024)`.
        transform: a function `data -> data` that makes the edge weights from the raw `data`. It is
            applied again after each change of the edges.
        expect: the shifts to prepare for: one or several of `"new-nodes"`, `"removal"` and
            `"noise"`.
        methods: the repairs to blend with the model. The default is `"backfill"`, and also
            `"screen"` for wrong edges. You may add `"filler-local"`. With none, the model is only
            calibrated.
        task: what the module predicts: `"multiclass"`, `"binary"`, `"multilabel"`, `"regression"`
            or `"link"`, or a dict with one for each type of nodes. By default `y` shows it.
        metric: the metric by which the repairs are judged, as in `TaskOptions`.
        **options: `max_loss_points` and `key`, as in `jax_filler.harden`.

    Returns:
        A copy of the module in eval mode, whose corrections are buffers, and the report. For
            several types of nodes, and for links in a `HeteroData`, the report is a dict with one
            for each type.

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
        if method.correction.name in KINDS and not method.trains
    }
    shifts = choosing.checked_shifts(expect)
    names = [n for n in known if n in default_repairs(shifts)] if methods is None else methods
    if isinstance(names, str) or not set(names) <= known.keys():
        raise InputError(f"methods must list some of {', '.join(known)}, but is {methods!r}.")
    if "kernel" in corrections_around(module).get("blend", ()):
        names = [*names, "backfill"]  # The blend that replaces this one must have students too.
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
        fillers = [method for method in names if known[method].correction.place == AGGREGATION]
        tried = [method for method in names if model.sites or method not in fillers]
        settings: dict = {"methods": tried, "task": head, "metric": metric, "expect": expect}
        settings |= options
        params, report = choosing.harden(model, {}, graph_in_time(model), *supervision, **settings)
        assert isinstance(report, HardeningReport)
        notes = (*report.notes, *(model.notes if fillers else ()))
        return params, name, dataclasses.replace(report, notes=notes)

    source = GivenData(data, transform, loader, task == "link" and labels is None)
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
    """Adds FILLER's correction to each message-passing layer of a PyG model.

    It returns a repaired copy of the module and the report. `options` are those of
    `jax_filler.fit_filler`, and the other arguments are those of `harden`.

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

    source = GivenData(data, transform, None, False)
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
    """Mixes a regression on the features into a PyG model's outputs, more so at low degrees.

    It returns a repaired copy of the module and the report. `options` are those of
    `jax_filler.fit_backfill`, and the other arguments are those of `harden`.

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

    source = GivenData(data, transform, loader, task == "link")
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
    """Makes a PyG model drop the edges that look wrong, each time that it is called.

    It returns a repaired copy of the module and the report. `options` are those of
    `jax_filler.fit_screen`, and the other arguments are those of `harden`.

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
        if "backfill" in corrections_around(model.runner.module):
            settings["backfill"] = 0  # The module's own student stays, so the screen adds none.
        params, report = screen.fit_screen(model, {}, model.graph, **settings)
        assert isinstance(report, ScreenReport)
        return params, name, report

    source = GivenData(data, None, loader, task == "link")
    source.check_screenable()
    hardened, report = fit_module(module, source, call, None, {"screen"}, fit)
    assert isinstance(report, ScreenReport)
    return hardened, report


def _given(task: Task, model: TorchModel) -> str | None:
    """Returns the task that the caller has named for the model's type of nodes, if any."""
    return task.get(str(model.node_type)) if isinstance(task, Mapping) else task


def _settle_task(model: TorchModel, labels: Labels, task: Task, earlier: str | None) -> str:
    """Returns the task, and makes the model give logits where its module gives probabilities.

    `earlier` is the task for which the module's present repairs were fitted, if it has any.
    """
    name = task_of(model, labels, _given(task, model), earlier)
    model.entry = model.entry._replace(squash=squash_of(model.intact, name))
    return name
