"""Comparing a graph with the profile of the one that a model was hardened on."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from jax_filler.core import Params
from jax_filler.core.corrections import profile_of
from jax_filler.core.staleness import check_not_stale
from jax_filler.datasets.blocks import row_blocks
from jax_filler.datasets.wording import counted, listed
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike, prepare
from jax_filler.methods.profile import (
    DEGREE_STEPS,
    degree_shares,
    suspect_share,
)
from jax_filler.pyg_modules import is_from_torch
from jax_filler.serving.features import Rows

if TYPE_CHECKING:
    import torch
    from torch_geometric.data import Data, HeteroData

_SHARE_STEP, _DISTRIBUTION_STEP, _MEAN_FACTOR = 0.05, 0.1, 1.25
# At most this often do new nodes that are like the old ones pass for being out of range.
_FALSE_ALARMS = 0.01
_ROUNDING = 1e-5


@dataclasses.dataclass(frozen=True)
class Drift:
    """How a graph differs from the one that a model was hardened on. It is true if it has drifted.

    Attributes:
        notes: a sentence for each way in which it has drifted. `print` shows them.
        mean_degree: then and now.
        edgeless: the share of nodes without edges, then and now.
        suspect: the estimated share of wrong edges, then and now. None without a screen.
        outside: for each feature that has left its range, by name or number, in how many nodes.
    """

    notes: tuple[str, ...]
    mean_degree: tuple[float, float]
    edgeless: tuple[float, float]
    suspect: tuple[float, float] | None
    outside: Mapping[str | int, int]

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
        params: of one seed, from `harden` or from a model that the command saved. Or a module
            from `jax_filler.pytorch.harden`, or its state dict.
        graph: with its features preprocessed as in training. For a module, also PyG's data.
        feature_names: to name the features by.
        node_type: the nodes to compare, if a module was hardened for several types.

    Example:
        >>> hardened, _ = jf.harden(model, params, graph, methods=())
        >>> bool(jf.drift(hardened, graph)), bool(jf.drift(hardened, graph.without_edges()))
        (False, True)
    """
    if is_from_torch(params):
        from jax_filler.pytorch.profiles import as_params_and_graph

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
    """`degree` and `rows` are those of the present nodes, before any screening."""
    if not len(degree):
        raise InputError("The graph has no nodes, so there is nothing to compare.")
    then, now = profile["degree_shares"], degree_shares(degree)
    means = float(profile["mean_degree"]), float(degree.mean(dtype=float))
    # Kolmogorov and Smirnov's bound at 5%, under which a small graph's shares move by chance.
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


def _outside(profile: Mapping[str, np.ndarray], rows: Rows) -> dict[int, int]:
    """The columns in which more nodes lie outside than chance explains, the worst first.

    Whatever the distribution, `k` of `m` new nodes pass one end of the range of `n` like ones with
    a probability of at most `(m / (m + n)) ** k`.
    """
    low, high = (
        profile[end] + sign * _ROUNDING * abs(profile[end])
        for end, sign in (("low", -1), ("high", 1))
    )
    count, width = rows.shape
    if scipy.sparse.issparse(rows):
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
