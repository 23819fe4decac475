"""Detects drift, by comparing a graph with the one that a model was hardened on.

`harden` stores a *profile* of the training graph in the params: its degree distribution, the range
of each feature, and the share of its edges that looked wrong. This module computes the same
statistics for another graph and reports those that differ. It needs no labels.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax_filler.core import Params
from jax_filler.datasets.matrices import row_blocks
from jax_filler.datasets.schema import Schema
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike, prepare
from jax_filler.methods.profile import (
    DEGREE_STEPS,
    degree_shares,
    suspect_share,
)
from jax_filler.params import profile_of
from jax_filler.params.staleness import check_not_stale
from jax_filler.serving.features import Rows
from jax_filler.support.pyg_modules import is_from_torch

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data, HeteroData

# The least changes that count as drift: in the share of edgeless nodes or of wrong edges, in the
# cumulative distribution of the degrees, and as a factor on the mean degree.
_SHARE_STEP, _DISTRIBUTION_STEP, _MEAN_FACTOR = 0.05, 0.1, 1.25
# A bound on the chance that nodes from the training distribution are reported as out of range.
_FALSE_ALARMS = 0.01
_ROUNDING = 1e-5
# The share of unfit cells that is assumed for training, if the model has no record of it.
_UNKNOWN_SHARE = 0.5


@dataclasses.dataclass(frozen=True)
class Drift:
    """How a graph differs from the one that a model was hardened on. It is true if it has drifted.

    Each pair holds the value for the training graph, and then the value for the present graph.

    Attributes:
        notes: a sentence for each way in which the graph has drifted. `print` shows them.
        mean_degree: the mean degree of both graphs.
        edgeless: the share of nodes without edges in both graphs.
        suspect: the estimated share of wrong edges in both graphs. It is None if the params have no
            screen, which is the correction that detects such edges.
        outside: for each feature that has left its training range, the number of nodes in which it
            has. The keys are the features' names, or else their column numbers.
        unfit: for a `Predictor`, the number of nodes whose cell in a column had no feature of its
            own: a category, a tag or a text that training never met, or an unexpected empty cell.
    """

    notes: tuple[str, ...]
    mean_degree: tuple[float, float]
    edgeless: tuple[float, float]
    suspect: tuple[float, float] | None
    outside: Mapping[str | int, int]
    unfit: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.notes)

    def __str__(self) -> str:
        verb = "has drifted" if self else "has not drifted"
        first = f"The graph {verb} from the one that the model was hardened on{'.:'[bool(self)]}"
        return "\n  ".join((first, *self.notes))


def drift(
    params: "Params | torch.nn.Module",
    graph: "GraphLike | Data | HeteroData",
    feature_names: Sequence[str] | None = None,
    *,
    node_type: str | None = None,
) -> Drift:
    """Compares degrees, edgeless nodes, suspect edges and features with those that `harden` saw.

    Args:
        params: the params of one seed, from `harden` or from a model that the command saved. It may
            also be a module from `jax_filler.pytorch.harden`, or that module's state dict.
        graph: the graph to check, with its features preprocessed as in training. With a PyTorch
            module, it may also be a PyG `Data` or `HeteroData`.
        feature_names: a name for each feature, to use in the report in place of column numbers.
        node_type: the type of the nodes to compare, if a module was hardened for several types.

    Example:
        >>> hardened, _ = jf.harden(model, params, graph, methods=())
        >>> bool(jf.drift(hardened, graph)), bool(jf.drift(hardened, graph.without_edges()))
        (False, True)
    """
    if is_from_torch(params):
        from jax_filler.pytorch.fit.profiles import as_params_and_graph

        params, graph = as_params_and_graph(params, graph, node_type)
    elif node_type is not None:
        raise InputError("node_type is for a PyTorch module that was hardened on a HeteroData.")
    assert isinstance(params, Mapping)
    check_not_stale(params)
    profile, graph = checked_profile(params), prepare(graph)
    nodes = np.flatnonzero(graph.node_mask)
    degree, rows = np.asarray(graph.degree)[nodes], graph.features_of(nodes)
    if rows.shape[1] != len(profile["low"]):
        raise InputError(
            f"The model was hardened on {counted(len(profile['low']), 'feature')}, but this graph "
            f"has {rows.shape[1]:,}."
        )
    return compare(profile, degree, rows, suspect_share(params, graph), feature_names)


def checked_profile(params: Params) -> dict[str, np.ndarray]:
    """Returns the training graph's profile in float64. The params must have one, for one seed."""
    if (profile := profile_of(params)) is None:
        raise InputError(
            "These params have no profile of their training graph to compare with. `harden` "
            "records one, also with `methods=()`."
        )
    if np.ndim(profile["nodes"]):
        raise InputError("These are the params of several seeds. Pass those of one.")
    return {name: np.asarray(array, float) for name, array in profile.items()}


def compare(
    profile: Mapping[str, np.ndarray],
    degree: np.ndarray,
    rows: Rows,
    suspect: float | None,
    names: Sequence[str] | None,
) -> Drift:
    """Compares the statistics of the present graph with the training graph's `profile`.

    Args:
        profile: the result of `checked_profile`.
        degree: `[nodes]`, the present nodes' degrees before a screen has dropped any edge.
        rows: `[nodes, features]`, the same nodes' features.
        suspect: the estimated share of wrong edges, or None without a screen.
        names: the features' names, if they have any.
    """
    if not len(degree):
        raise InputError("The graph has no nodes, so there is nothing to compare.")
    # These are the shares of the nodes with at most 0, 1, 2, 4, ... edges.
    then, now = profile["degree_shares"], degree_shares(degree)
    means = float(profile["mean_degree"]), float(degree.mean(dtype=float))
    # The Kolmogorov-Smirnov critical value at 5%. Smaller differences may be due to chance.
    chance = 1.36 / math.sqrt(len(degree))
    notes, step = [], 1 + int(abs(now - then)[1:].argmax())
    if max(means) > max(_MEAN_FACTOR, 1 + chance) * min(means):
        notes.append(f"The mean degree is {means[1]:,.2f}, and was {means[0]:,.2f}.")
    elif abs(now - then)[step] > max(_DISTRIBUTION_STEP, chance):
        edges = counted(DEGREE_STEPS[step], "edge")
        notes.append(f"{now[step]:.0%} of the nodes have at most {edges}; {then[step]:.0%} had.")
    if abs(now - then)[0] > max(_SHARE_STEP, chance):
        notes.append(f"{now[0]:.0%} of the nodes have no edges; {then[0]:.0%} had none.")
    shares = None if suspect is None else (float(profile["suspect_share"]), float(suspect))
    if shares and shares[1] - shares[0] > _SHARE_STEP:
        notes.append(f"{shares[1]:.0%} of the edges look wrong; {shares[0]:.0%} did.")
    outside = {names[c] if names else c: count for c, count in _outside(profile, rows).items()}
    if outside:
        notes.append(
            f"{counted(len(outside), 'feature')} left the training range, in up to "
            f"{counted(max(outside.values()), 'node')}: {listed(map(str, outside), 5)}."
        )
    return Drift(tuple(notes), means, (float(then[0]), float(now[0])), shares, outside)


def with_unfit(
    found: Drift, schema: Schema | None, bits: np.ndarray, sizes: Mapping[str, int]
) -> Drift:
    """Adds the counts of unfit cells, and a note for each column that has more than training had.

    A cell is *unfit* if it has no feature of its own, such as a new category. `bits` is
    `[nodes, bytes]`, with a bit for each column of the schema that marks such cells. `sizes` has
    the number of nodes under `"node"`, `"user"` and `"item"`. The allowance is three standard
    deviations of a Poisson count, so in a column where every training cell fitted, a single unfit
    one is reported.
    """
    counts, notes = {}, list(found.notes)
    for place, column in enumerate((schema and schema.features) or ()):
        if not (count := int(np.count_nonzero(bits[:, place // 8] & 128 >> place % 8))):
            continue
        counts[column.full_name] = count
        share = _UNKNOWN_SHARE if column.unfit_share is None else column.unfit_share
        expected = share * sizes[column.space]
        if count > expected + 3 * math.sqrt(expected):
            notes.append(
                f"In {counted(count, 'node')}, {column.full_name!r} is missing or has a value that "
                "the model has no feature for."
            )
    return dataclasses.replace(found, notes=tuple(notes), unfit=counts)


def _outside(profile: Mapping[str, np.ndarray], rows: Rows) -> dict[int, int]:
    """Finds the columns in which more nodes lie outside the training range than chance explains.

    Returns the number of such nodes by column, the worst column first. If `m` new nodes and `n`
    training nodes come from the same distribution, whatever it is, then `k` of the new ones pass
    one end of the training range with a probability of at most `(m / (m + n)) ** k`.
    """
    low, high = (
        profile[end] + sign * _ROUNDING * abs(profile[end])
        for end, sign in (("low", -1), ("high", 1))
    )
    count, width = rows.shape
    if not isinstance(rows, np.ndarray):
        columns, zeros = rows.indices, count - np.bincount(rows.indices, minlength=width)
        below, above = (
            np.bincount(columns[is_past], minlength=width) + zeros * is_zero_past
            for is_past, is_zero_past in (
                (rows.data < low[columns], low > 0),
                (rows.data > high[columns], high < 0),
            )
        )
    else:
        below = sum((rows[block] < low).sum(axis=0) for block in row_blocks(rows))
        above = sum((rows[block] > high).sum(axis=0) for block in row_blocks(rows))
    fewest = math.log(2 * width / _FALSE_ALARMS) / math.log1p(profile["nodes"] / count)
    found = np.flatnonzero(np.maximum(below, above) >= fewest)
    counts = (below + above)[found]
    return {int(found[at]): int(counts[at]) for at in np.argsort(-counts, kind="stable")}
