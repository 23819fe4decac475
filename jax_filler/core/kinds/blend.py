"""The blend: the correction at the output that `harden` fits, and that is also its calibration.

    blended = outputs + sum over gates g and sources s of  weights[g, s] gate_g source_s  +  bias

A *source* is one opinion on a node's outputs, `[width]`:

- the model's own outputs, so that their scale can change;
- one or two *students*, which are ridge regressions from the node's features alone;
- the mixture of the model's prediction and the last student's, as `Backfill` makes it;
- the mean of the first student over the node's neighbours, and the mean of those means.

A *gate* is a number for each node, which lets the weights depend on the edges that it has. With
`w = 3 / (3 + degree)` they are `w`, `1 - w`, whether it has no edge at all, and how strongly its
neighbours contradict its own features. With all weights at zero, the outputs are the model's.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_filler.core.contract import OUTPUT, Kind, Site, SiteShape
from jax_filler.core.kinds.backfill import for_senders, task_in
from jax_filler.core.kinds.calibration import Calibration
from jax_filler.core.kinds.ranges import squared_excess
from jax_filler.graph import Block, Graph
from jax_filler.heads import HEADS, Head, Multiclass, Multilabel, head_named
from jax_filler.heads.head import positive_shares
from jax_filler.ops.host import Array, array_module
from jax_filler.ops.rows import take_rows
from jax_filler.params import Arrays, Params, corrections_of
from jax_filler.support.constants import HALF_DEGREE, LOGIT_SCALE

GATES = FEW_EDGES, MANY_EDGES, NO_EDGES, CONTRADICTED = range(4)
MOST_HOPS = 2
TAUGHT = "taught student"
_LEAST_SCALE = 0.01


class Evidence(NamedTuple):
    """All that the blend knows of some nodes. The arrays are JAX's, or NumPy's in a fit on a CPU.

    Attributes:
        outputs: `[nodes, width]`, the model's outputs. A single logit is written as two.
        sources: `[nodes, sources, width]`, in the order of `source_names`.
        gates: `[nodes, gates]`. They are all zero for a node that the blend leaves alone.
    """

    outputs: Array
    sources: Array
    gates: Array

    @property
    def bias_gate(self) -> Array:
        """`[nodes]`: the factor on the bias, which is 1 wherever the blend has its full say."""
        return self.gates[:, FEW_EDGES] + self.gates[:, MANY_EDGES]


class Blend(Kind):
    """The correction that adds a weighted sum of the sources, and a bias, to the model's outputs.

    Its arrays are `weights [gates, sources]`, `class_bias [width]`, and `centre [width]`, which is
    the mean output. The students have the arrays of a `Backfill`, with their kernels side by side.
    The task is the name of one more scalar. `edgeless_share` and `linked_share` scale the whole
    change, for nodes without and with edges. If they are below 1, a bound has held the blend back
    towards the model. `is_calibrated` is 1 if the weights were fitted to labels.
    """

    name = "blend"
    at_output = is_fitted_last = True
    settings = ("edgeless_share", "linked_share", "is_calibrated", *HEADS)

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        head, graph = head_named(task_in(arrays)), site.graph
        fitted = {name: lax.stop_gradient(arrays[name]) for name in (*_FITTED, *_SHARES)}
        hops, predictions = hops_of(arrays), None
        if "kernel" in arrays:
            predictions = for_senders(arrays, site.h, _blocks(graph, max(hops, 1))[0], site.unread)
        evidence = gather_evidence(head, {**arrays, **fitted}, site, value, predictions, hops)
        return as_outputs(head, blended(fitted, evidence), value)

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        if not ({*_FITTED, *_SHARES} <= arrays.keys() and task_in(arrays)):
            return False
        width = link_width(head_named(task_in(arrays)), site.width)
        expected = {"class_bias": (width,), "centre": (width,)}
        expected |= {"scales": (site.input_widths[-1],)} if "kernel" in arrays else {}
        return all(jnp.shape(arrays.get(name, 0)) == shape for name, shape in expected.items())

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, **{name: strength * arrays[name] for name in _SHARES}}

    def describe(self, arrays: Arrays) -> str:
        if "kernel" not in arrays:
            return "blend that calibrates the model"
        return (
            f"blend of the model and {'two students' if students_of(arrays) > 1 else 'a student'}"
        )


_FITTED, _SHARES = ("weights", "class_bias", "centre"), ("edgeless_share", "linked_share")


def has_calibration(params: Params) -> bool:
    """Returns whether the model's probabilities were fitted to labels."""
    blend = corrections_of(params, Blend.name).get(OUTPUT, {})
    return bool(np.any(blend.get("is_calibrated")) or corrections_of(params, Calibration.name))


def link_width(head: Head, width: int) -> int:
    """Returns the blend's number of columns, in which a single logit counts as two classes."""
    return max(width, 2) if isinstance(head, Multiclass) else width


def students_of(arrays: Arrays) -> int:
    """Returns the number of students that a blend has, from 0 to 2."""
    return arrays["kernel"].shape[-1] // arrays["centre"].shape[-1] if "kernel" in arrays else 0


def hops_of(arrays: Arrays) -> int:
    """Returns how many steps away from a node the blend reads features."""
    return arrays["weights"].shape[-1] - 2 - students_of(arrays) if "kernel" in arrays else 0


def source_names(count: int, hops: int) -> tuple[str, ...]:
    """Names the sources of a blend that has `count` of them, and looks so many `hops` far."""
    if count == 1:
        return ("model",)
    students = (TAUGHT, "distilled student")[hops - count + 2 :]
    return ("model", "mixture", *students, *("neighbours", "neighbours' neighbours")[:hops])


def idle_blend(head: Head, width: int, students: Arrays, hops: int) -> Arrays:
    """Returns the arrays of a blend that changes nothing, for a model with `width` outputs."""
    width = link_width(head, width)
    sources = 2 + students["kernel"].shape[1] // width + hops if students else 1
    shapes = {"weights": (len(GATES), sources), "class_bias": (width,), "centre": (width,)}
    zeros = {name: np.zeros(shape) for name, shape in shapes.items()}
    return blend_arrays(head, zeros, is_calibrated=False)


def blend_arrays(head: Head, fitted: Mapping[str, np.ndarray], is_calibrated: bool) -> Arrays:
    """Completes the fitted `weights`, `class_bias` and `centre` to a blend at its full share."""
    settings = {**dict.fromkeys((*_SHARES, head.name), 1), "is_calibrated": is_calibrated}
    arrays = {
        name: np.asarray(value, np.float32) for name, value in (*fitted.items(), *settings.items())
    }
    return cast(Arrays, arrays)


def keeping_the_order(head: Head, weights: np.ndarray) -> np.ndarray:
    """Bounds the `weights [gates, 1]` of a blend that only calibrates, so that it changes no class.

    They scale the model's logits. Where the model is worse than chance, the best scale would be
    negative, and would reverse its answers.
    """
    lowest = (_LEAST_SCALE - 1) * (LOGIT_SCALE if isinstance(head, Multiclass) else 1)
    bounded = np.maximum(weights, lowest)
    # A node without edges has the gate for few edges fully open too, so the two weights add up.
    edgeless = np.maximum(weights[FEW_EDGES] + weights[NO_EDGES], lowest)
    bounded[NO_EDGES] = edgeless - bounded[FEW_EDGES]
    return bounded


def gather_evidence(
    head: Head,
    arrays: Arrays,
    site: Site,
    outputs: jax.Array,
    predictions: jax.Array | None,
    hops: int,
    rows: jax.Array | None = None,
) -> Evidence:
    """Computes the sources and the gates for the receivers of `site.graph`.

    Args:
        head: the head of the task.
        arrays: the blend's `centre`, and the students' range of features if they have one.
        site: the output site, which has the graph and the features.
        outputs: `[receivers, width]`, the model's outputs.
        predictions: `[senders, students * width]`, the students' for the nodes within `hops`.
        hops: how many means over neighbours to take.
        rows: the receivers that are wanted, by default all.
    """
    graph, students, means = site.graph, [], []
    outputs = head.logits(outputs) if isinstance(head, Multiclass) else outputs
    if predictions is not None:
        students = jnp.split(predictions, predictions.shape[1] // outputs.shape[1], axis=1)
        means = _neighbour_means(site, students[0], hops)
    say = graph.node_mask.astype(jnp.float32)
    if "low" in arrays:
        say /= 1 + graph.own(squared_excess(arrays, site.h))
    by_node: tuple = (
        outputs,
        site.neighbours_read(),
        say,
        *jax.tree.map(graph.own, (students, means)),
    )
    return _evidence(
        head, arrays["centre"], *(by_node if rows is None else take_rows(by_node, rows))
    )


def _evidence(
    head: Head,
    centre: jax.Array,
    outputs: jax.Array,
    degree: jax.Array,
    say: jax.Array,
    students: list[jax.Array],
    means: list[jax.Array],
) -> Evidence:
    """Does the part of `gather_evidence` that goes row by row. `say` scales a row's gates."""
    few, contradiction = HALF_DEGREE / (HALF_DEGREE + degree), jnp.zeros_like(degree)
    mixtures = [head.blend(outputs, student, few[:, None]) for student in students[-1:]]
    if isinstance(head, Multiclass):
        # Probabilities differ by 1 at most, so the logits are brought to about that size.
        logits = [(z - z.max(axis=1, keepdims=True)) / LOGIT_SCALE for z in (outputs, *mixtures)]
        sources = [*logits, *students, *means]
        if means:  # Near zero where the neighbours agree, and also where the features say little.
            contradiction = (students[0] * (students[0] - means[0])).sum(axis=1)
    else:
        others = *mixtures, *(_unlinked(head, estimate) for estimate in (*students, *means))
        sources = [outputs - centre, *(other - outputs for other in others)]
    gates = jnp.stack([few, 1 - few, degree == 0, contradiction], axis=1)
    return Evidence(outputs, jnp.stack(sources, axis=1), gates * say[:, None])


def blended(arrays: Arrays, evidence: Evidence) -> Array:
    """Returns the blended outputs `[nodes, width]`, in NumPy or in JAX, as the evidence is.

    The logits of a softmax come out shifted by an arbitrary amount in each row.
    """
    outputs, sources, gates = evidence
    xp = array_module(outputs)
    if xp is jnp:  # XLA fuses sums into one pass, and they need no matrix unit's rounding
        factors = (gates[:, :, None] * arrays["weights"]).sum(axis=1)
        change = (factors[:, :, None] * sources).sum(axis=1)
    else:
        change = ((gates @ arrays["weights"])[:, None] @ sources)[:, 0]
    change = change + evidence.bias_gate[:, None] * arrays["class_bias"]
    share = xp.where(gates[:, NO_EDGES] > 0, arrays["edgeless_share"], arrays["linked_share"])
    return outputs + share[:, None] * change


def as_outputs(head: Head, blended: jax.Array, given: jax.Array) -> jax.Array:
    """Converts blended outputs to the form of the `given` ones. Log-probabilities stay so."""
    if not isinstance(head, Multiclass):
        return blended
    if given.shape[1] == 1:
        return blended[:, 1:] - blended[:, :1]
    before, after = (jax.nn.logsumexp(logits, 1, keepdims=True) for logits in (given, blended))
    return blended + (before - after)


def _unlinked(head: Head, predictions: jax.Array) -> jax.Array:
    """Converts a student's predictions, which may leave [0, 1], to the units of the outputs."""
    if not isinstance(head, Multilabel):
        return predictions
    return jnp.log(positive_shares(predictions, 2) / positive_shares(1 - predictions, 2))


def _blocks(graph: Graph, hops: int) -> Sequence[Graph]:
    """Returns the graph for each mean over neighbours. A sample has a block for each layer."""
    if not isinstance(graph, Block) or graph.earlier is None:
        return [graph] * hops
    return [*graph.earlier, graph][len(graph.earlier) + 1 - hops :]


def _neighbour_means(site: Site, values: jax.Array, hops: int) -> list[jax.Array]:
    """Returns the mean of `values` over each node's neighbours, the mean of that, and so on.

    A node without neighbours keeps its own value. If the model leaves some nodes unread, only those
    count, since its output stands for the others.
    """
    means, own = [], values
    for block in _blocks(site.graph, hops):
        if site.unread is not None:
            counts = site.unread
        else:  # nodes of another type send messages, but have none of these features
            counts = (
                jnp.ones_like(block.degree, bool) if isinstance(block, Block) else block.node_mask
            )
        with_count = jnp.pad(values[: counts.shape[0]], [(0, 0), (0, 1)], constant_values=1)
        sums = block.propagate(
            block.link_weights(weighted=False), jnp.where(counts[:, None], with_count, 0)
        )
        total, count = sums[:, :-1], sums[:, -1:]
        values = jnp.where(count > 0, total / jnp.where(count > 0, count, 1), block.own(own))
        means.append(values)
    return means
