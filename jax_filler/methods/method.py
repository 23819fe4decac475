"""What a method is: the record that the command, `harden` and the PyTorch bridge all read."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax_filler.core import Kind, Model, Params
from jax_filler.core.corrections import kind_named
from jax_filler.graph import Graph, Split
from jax_filler.heads.choice import MetricOption
from jax_filler.training import History

SHIFTS = ("removal", "new-nodes", "noise")


class Job(NamedTuple):
    """What a method's `fit` is given.

    Attributes:
        model: the trained model.
        params: its weights.
        graph: the training graph, prepared.
        task: its name, as in `TaskOptions`.
        key: for whatever the fit draws.
        expect: the shift to prepare for: `"removal"`, `"new-nodes"` or `"noise"`. Of several, it
            is `"new-nodes"` if that is among them, and else the first.
        labels: as for `train`, if there are any.
        split: likewise.
        metric: as in `TaskOptions`.
    """

    model: Model
    params: Params
    graph: Graph
    task: str
    key: jax.Array
    expect: str = "removal"
    labels: np.ndarray | None = None
    split: Split | None = None
    metric: MetricOption = None


class Fitted(NamedTuple):
    """What a method's `fit` returns.

    Attributes:
        params: for a repair, the job's params with the correction beside them.
        choices: the options that the fit settled, such as its ridge. A later fit on nearly the same
            graph is given them, to spare it the search.
        model: the model that takes these params, if it is not the job's.
        history: of a method that trains.
        report: the method's own.
        doubt: why its correction will change nothing, if so. `harden` then leaves it out.
    """

    params: Params
    choices: Mapping[str, float] = {}
    model: Model | None = None
    history: History | None = None
    report: object = None
    doubt: str = ""


@dataclasses.dataclass(frozen=True)
class Method:
    """One way to make a model robust: how it is fitted, and how it is applied.

    Pass it to `register_method`. The command, `harden` and the PyTorch bridge all read this record.

    Attributes:
        name: in `--methods` and in `harden(methods=...)`.
        fit: `(job, **options) -> Fitted`.
        kind: the subclass of `Kind` that applies what `fit` adds to the params, or the name of a
            registered one. A method with a kind is a *repair*, and can be a source of `harden`'s
            blend. One without trains new weights.
        strengths: those at which `harden` may apply it, as `Kind.at_strength` takes them. It rounds
            the weight that it fits for the method to the nearest of them, or to none.
        is_default: whether `harden` tries it unasked.
        serves: the shifts for which it does so; by default all.
        trains: whether it needs labels and takes `LoopOptions`. Its job may then be for several
            seeds, as `train` takes them: a batch of keys, and a list of graphs.
        needs_classes: whether it only serves one class for each node.
        factorise: `(graph, **options) -> factor`, the work that fits on one graph can share, if
            `fit` takes the option `factor`.
        title: a few plain words for the command's tables and plot.
        flags: for each option of `fit` that the command passes, its flag, such as `"max_epochs"`.
        from_scratch: whether it trains fresh weights, and so reads none of the job's params.
        takes_rate: whether the command tries each of `--baseline-rates` as the option `rate`.
    """

    name: str
    fit: Callable[..., Fitted]
    kind: type[Kind] | str | None = None
    strengths: tuple[float, ...] = (1.0,)
    is_default: bool = True
    trains: bool = False
    needs_classes: bool = False
    factorise: Callable[..., object] | None = None
    title: str = ""
    flags: Mapping[str, str] = dataclasses.field(default_factory=dict)
    from_scratch: bool = False
    takes_rate: bool = False
    serves: tuple[str, ...] = SHIFTS

    @property
    def correction(self) -> Kind:
        """The registered `Kind` that applies this repair."""
        return kind_named(self.kind.name if isinstance(self.kind, type) else str(self.kind))


def same_names(*options: str) -> dict[str, str]:
    """Returns `Method.flags` for options that have the same names as their flags."""
    return {option: option for option in options}
