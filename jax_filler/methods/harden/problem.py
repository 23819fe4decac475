"""The first step of `harden`: from a caller's arguments to one `Problem` for each seed.

Every special case is decided here, so that the later steps need not know what kind of model it is,
whether the graph has times, or whether there are labels.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler import core
from jax_filler.core import Model, Params
from jax_filler.core.blocks import InBlocks
from jax_filler.core.contract import AGGREGATION, OUTPUT
from jax_filler.core.kinds.blend import MOST_HOPS, Blend, link_width
from jax_filler.core.kinds.fold_in import FoldIn
from jax_filler.errors import InputError, check_choice, check_positive
from jax_filler.graph import Graph, Split
from jax_filler.graph.periods import times_of
from jax_filler.heads import Head, Multiclass, choose_head, head_of_model, task_of, with_task
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.links import Link, either_kind_first, is_recommender
from jax_filler.methods.backfill import Backfill
from jax_filler.methods.backfill.regressions import Regression
from jax_filler.methods.filler import pin_mean_degree
from jax_filler.methods.harden.reference import Reference, by_agreement, by_labels
from jax_filler.methods.method import SHIFTS, Fitted, Job, Method
from jax_filler.methods.registry import default_repairs, repairs
from jax_filler.models.stored import has_fixed_outputs
from jax_filler.ops.bits import key_words
from jax_filler.params import kinds_in
from jax_filler.training.seeds import for_each_seed

Report = TypeVar("Report")
Predict = Callable[[Graph], ArrayLike]


class Plan(NamedTuple):
    """What the caller asks for, which is the same for every seed.

    Attributes:
        shifts: the shifts to rehearse.
        repairs: the methods that change the model's own pass, such as the screen or FILLER.
        has_students: whether the blend gets students, which is what `"backfill"` stands for.
        max_loss_points: the bound, as `harden` takes it.
        only_new_nodes: whether the model's outputs can only change for nodes that it does not know.
        has_fold_in: whether new nodes' embeddings get a fold-in. `for_task` decides it.
    """

    shifts: tuple[str, ...]
    repairs: tuple[Method, ...]
    has_students: bool = False
    max_loss_points: float = np.inf
    only_new_nodes: bool = False
    has_fold_in: bool = False

    @classmethod
    def of(
        cls,
        params: Params,
        has_labels: bool,
        expect: str | Sequence[str] = "new-nodes",
        methods: Sequence[str] | None = None,
        max_loss_points: float = 0.5,
        buffer_options: Mapping[str, object] | None = None,
    ) -> "Plan":
        """Checks these options of `harden`, and fills in their defaults."""
        check_positive("max_loss_points", max_loss_points, or_zero=True)
        shifts, known, is_table = checked_shifts(expect), repairs(), has_fixed_outputs(params)
        if isinstance(methods, str):
            raise InputError(f"methods must list some of {', '.join(known)}, but is {methods!r}.")
        if methods is None:
            methods = [
                name
                for name in default_repairs(shifts)
                if (has_labels or not known[name].trains)
                and not (is_table and known[name].correction.place == AGGREGATION)
            ]
        for name in methods:
            check_choice("method", name, known)
            if known[name].trains and not has_labels:
                raise InputError(f"The method {name!r} needs labels, to know when to stop.")
        # The screen would bring a student of its own.
        given = {"buffer": buffer_options or {}, "screen": {"backfill": 0}}
        others = (name for name in dict.fromkeys(methods) if name != Backfill.name)
        # An earlier blend is always replaced, and must not lose its students by that.
        had_students = "kernel" in core.corrections_of(params, Blend.name).get(OUTPUT, {})
        had_students |= FoldIn.name in kinds_in(params)
        return cls(
            shifts,
            tuple(_kept_local(known[name], given.get(name, {})) for name in others),
            Backfill.name in methods or had_students,
            np.inf if is_table else max_loss_points,  # a table's new nodes have nothing to lose
            is_table,
        )

    def for_task(self, task: str, graph: Graph) -> "Plan":
        """Returns the plan with a fold-in, if the task and the graph call for one.

        For a table of embeddings it takes the place of the blend. For a recommender that reads
        features it follows the blend, and serves the nodes without edges.
        """
        if self.has_students and self.only_new_nodes and task == Link.name:
            return self._replace(has_students=False, has_fold_in=True)
        return self._replace(has_fold_in=self.has_students and is_recommender(task, graph))

    @property
    def has_blend(self) -> bool:
        """Whether there is anything to rehearse and to blend, beside a fold-in."""
        return bool(self.has_students or self.repairs or not self.has_fold_in)

    @property
    def shift_of_fits(self) -> str:
        """The one shift that a method's fit is told to prepare for."""
        return "new-nodes" if "new-nodes" in self.shifts else self.shifts[0]

    def bare(self, params: Params, graph: Graph) -> Params:
        """Returns `params` without the corrections that this plan replaces."""
        kinds = [method.correction.name for method in self.repairs]
        if self.has_students or self.has_fold_in:
            kinds.append(Backfill.name)
        return pin_mean_degree(core.before_fit(params, *kinds), graph)


class Problem(NamedTuple):
    """One seed's model, what it is scored against, and what may be done to it.

    Attributes:
        plan: what the caller asks for.
        job: the bare model and its data. For links, the graph lacks the pairs that are held out.
        reference: the validation rows and their right answers.
        rng: for the choices of nodes.
        deployed: gives the outputs of the model with its earlier repair, if it had one.
        is_stacked: whether the result is stacked with other seeds', and so needs their structure.
        regression: the students' work on the features, once the rehearsal has done it.
    """

    plan: Plan
    job: Job
    reference: Reference
    rng: np.random.Generator
    deployed: Predict | None = None
    is_stacked: bool = False
    regression: Regression | None = None

    @property
    def hides_nodes(self) -> bool:
        """Whether validation nodes are kept out of the trial fits."""
        return "new-nodes" in self.plan.shifts or self.plan.only_new_nodes

    @property
    def hops(self) -> int:
        """How far the blend may look. It stays within the layers of a model that shows them."""
        model = self.job.model
        if not self.plan.has_students:
            return 0
        if hasattr(model, "layers"):
            return min(len(model.layers(core.base_weights(self.job.params))), MOST_HOPS)
        return min(getattr(model, "num_graph_layers", MOST_HOPS), MOST_HOPS)

    def arrivals(self) -> np.ndarray | None:
        """Returns the mask of the nodes that came after the training nodes.

        It is None unless the validation nodes are the latest, so that they can be rehearsed in
        order.
        """
        reference, split = self.reference, self.job.split
        is_possible = reference.has_labels and reference.head.is_by_node
        if not (is_possible and "new-nodes" in self.plan.shifts and split is not None):
            return None
        # A method that trains needs other validation nodes to stop on, and all would be hidden.
        if any(method.trains for method in self.plan.repairs):
            return None
        if (times := times_of(self.job.graph)) is None:
            return None
        is_node = np.asarray(self.job.graph.node_mask)
        is_later = is_node & (times >= times[reference.rows].min())
        has_past = 4 * np.count_nonzero(is_node & ~is_later) >= np.count_nonzero(is_node)
        return is_later if has_past and not (is_later & np.asarray(split.train)).any() else None


def training_labels(job: Job, head: Head, is_validation: ArrayLike = False) -> np.ndarray | None:
    """Returns the labels that a student may learn, or None if there are none.

    They are as `Head.targets` gives them, and blank for all but the training nodes.
    """
    if job.labels is None or job.split is None or not head.is_by_node:
        return None
    train = np.asarray(job.split.train)
    if train.shape != (len(job.labels),) or train.dtype != bool:
        raise InputError(f"split.train must be a boolean mask over the {len(job.labels)} nodes.")
    train = train & ~np.asarray(is_validation) & head.known(job.labels)
    if not train.any():
        return None
    if isinstance(head, Multiclass):  # the model has no output for a class that came after it
        train &= job.labels < _classes(job, head)
    return head.targets(job.labels, train, job.graph)


def class_shares(job: Job, head: Head) -> np.ndarray | None:
    """Returns each class's share of the training labels, after adding one label of each."""
    if not isinstance(head, Multiclass) or (labels := training_labels(job, head)) is None:
        return None
    counts = np.bincount(labels[labels >= 0], minlength=_classes(job, head)) + 1
    return counts / counts.sum()


def _classes(job: Job, head: Multiclass) -> int:
    return link_width(head, core.output_width(job.model, job.params, job.graph))


def model_for(job: Job, graph: Graph) -> Model:
    """Returns the job's model in a form that runs on `graph`.

    Blocks that were cut for the training graph have no room for more edges, so they are cut anew.
    """
    model = job.model
    if not isinstance(model, InBlocks) or graph.index.nnz == job.graph.index.nnz:
        return model
    return core.in_blocks(model, graph, max_slots=model.blocks.slots)


def for_each_problem(
    solve: Callable[[Problem], tuple[Params, Report]],
    plan: Plan,
    model: Model,
    params: Params,
    graph: Graph,
    labels: ArrayLike | None,
    split: Split | None,
    keys: jax.Array,
    task: str | Head | None,
    metric: MetricOption,
) -> tuple[Params, Report | list[Report]]:
    """Calls `solve` with each seed's problem, and stacks the params if there are several."""
    if labels is not None and split is None:
        raise InputError("With labels, pass a split too, to say which nodes validate.")
    if labels is None and metric is not None:
        raise InputError("A metric needs labels. Without them, agreement is scored.")
    if core.is_stale(params):  # none of its corrections is of any use to the new weights
        params = core.without_correction(params)
    width, checked = core.output_width(model, params, graph, keys.ndim), None
    if labels is None:
        head = head_of_model(params, width, task)
    else:
        task = task if isinstance(task, Head) else task_of(params, task)
        head, checked = choose_head(labels, graph.num_nodes, width, task, metric, split=split)
    if checked is not None and isinstance(head, Link):
        checked = either_kind_first(checked, graph)
    plan = plan.for_task(head.name, graph)

    def for_seed(given: Params, key: jax.Array, seed: int) -> tuple[Params, Report]:
        masks = split and Split(*(np.asarray(m)[seed] if np.ndim(m) > 1 else m for m in split))
        bare, rng = plan.bare(given, graph), np.random.default_rng(key_words(key))
        job = Job(model, bare, graph, head.name, key, plan.shift_of_fits, checked, masks)
        if checked is None or masks is None:
            reference = by_agreement(job, head, width, rng)
        else:
            reference = by_labels(job, head, width, rng)
            job = job._replace(graph=head.messages(graph, checked, ~np.asarray(masks.train)))
        return solve(Problem(plan, job, reference, rng, _deployed(job, given), keys.ndim > 0))

    return for_each_seed(for_seed, with_task(params, head.name), keys)


def checked_shifts(expect: str | Iterable[str]) -> tuple[str, ...]:
    """Returns the names in `expect`, each once, or raises if one is unknown."""
    is_one = isinstance(expect, str) or not isinstance(expect, Iterable)
    shifts = cast(tuple[str, ...], (expect,) if is_one else tuple(expect))
    for shift in shifts or [str(expect)]:
        check_choice("expectation", shift, SHIFTS)
    return tuple(dict.fromkeys(shifts))


class _Deployed(Protocol):
    """A model that holds its earlier repair itself, as a PyTorch module does."""

    def deployed_outputs(self, graph: Graph) -> ArrayLike: ...


def _deployed(job: Job, given: Params) -> Predict | None:
    """Returns a function that runs the model with the repair that is being replaced, if any."""
    if getattr(job.model, "deployed", None) is not None:
        return cast(_Deployed, job.model).deployed_outputs
    if kinds_in(given) == kinds_in(job.params):
        return None
    return lambda graph: core.predict(model_for(job, graph), given, graph)


def _kept_local(method: Method, options: Mapping[str, object]) -> Method:
    """Returns the method with these options, and with FILLER's mean degree pinned.

    A node's output then depends on its own neighbourhood only, and not on the whole graph.
    """

    def fit(job: Job, **settled: object) -> Fitted:
        fitted = method.fit(job, **options, **settled)
        return fitted._replace(params=pin_mean_degree(fitted.params, job.graph))

    return dataclasses.replace(method, fit=fit)
