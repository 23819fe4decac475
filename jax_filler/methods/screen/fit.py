"""Fits the screen, by comparing the training graph's edges with random pairs of nodes.

The fit finds the directions in which linked nodes are correlated, grades real edges and random
pairs along them, and records how common each grade is among both. `grading` explains those terms.
It reads a sample of the nodes and edges on the host, so its cost hardly grows with the graph.
"""

import dataclasses
from typing import Any

import jax
import numpy as np

from jax_filler import core
from jax_filler.core import Arrays, Model, Params
from jax_filler.core.contract import GRAPH
from jax_filler.core.kinds.screen import GRADES, Screen, distance, grade_of, likeness, profiles
from jax_filler.errors import InputError, check_not_traced, check_positive
from jax_filler.graph import (
    Graph,
    GraphLike,
    StreamLike,
    prepare,
    samples_streams,
    sees_only_the_past,
)
from jax_filler.graph.sharding import to_host
from jax_filler.methods.backfill import Backfill, fit_backfill
from jax_filler.methods.screen.directions import (
    EdgeSample,
    Rows,
    correlated_directions,
    principal_components,
)
from jax_filler.support import progress, sets
from jax_filler.training.seeds import for_each_seed, keys_or_default

_FEWEST_SLOTS, _MOST_SLOTS, _RANDOM_PAIRS = 100, 100_000, 200_000
_MOST_NODES, _ROWS_AT_ONCE = 20_000, 8192
_HELD_OUT = 0.25
_NARROWEST, _WIDEST = 16, 128
# Below this, dropping what looks wrong takes nearly as many real edges as wrong ones.
_LEAST_SEPARATION = 0.7
_NO_EVIDENCE = np.ones(GRADES, np.float32)


@dataclasses.dataclass(frozen=True)
class ScreenReport:
    """How well the features tell the training graph's edges from random pairs of nodes.

    Attributes:
        separation: how often a real edge looks more real than a random pair does (ROC-AUC), on
            nodes that the directions were not fitted on. At 0.5 the features tell nothing.
        is_active: false below a separation of 0.7. The screen then suspects no edge.
    """

    separation: float
    is_active: bool

    def __str__(self) -> str:
        return (
            f"The features tell a real edge from a random pair {self.separation:.0%} of the time."
            + f" That is under {_LEAST_SEPARATION:.0%}, so the screen drops no edge."
            * (not self.is_active)
        )


@samples_streams
@sees_only_the_past
def fit_screen(
    model: Model,
    params: Params,
    graph: GraphLike | StreamLike,
    *,
    strength: float = 1.0,
    backfill: float = 1.0,
    task: str | None = None,
    key: jax.Array | None = None,
) -> tuple[Params, ScreenReport | list[ScreenReport]]:
    """Hardens a trained model against wrong edges. It needs no labels, and trains nothing.

    It learns how the features at the two ends of an edge of `graph` go together. From then on, each
    pass first estimates the share of its graph's edges that are random pairs instead, and drops
    those that are likelier wrong than real. A graph like this one loses none.

    Args:
        model: a built-in model, or one from `jax_filler.adapters`.
        params: its trained weights. They come back unchanged, with the corrections beside them. An
            earlier screen is replaced.
        graph: the training graph, whose edges count as real. Of a stream, a bounded sample is used.
        strength: an edge is dropped if this number times the odds that it is wrong exceeds 1.
        backfill: the strength of `fit_backfill`, for the nodes that are left with few edges. With
            0, or if the params have a backfill already, none is fitted.
        task: the task's name, which is passed on to `fit_backfill`.
        key: a batch of keys, for `params` with a leading seed axis. The result does not depend on
            their values.

    Returns:
        The params, and a `ScreenReport`; for a batch of keys, a list of them.

    Raises:
        InputError: for a bad option, or a graph with under 50 undirected edges.

    Example:
        >>> screened, report = jf.fit_screen(model, params, graph)
        >>> report.is_active  # the demo's words tell too little of its citations
        False
    """
    check_not_traced("fit_screen", "`model.apply` with its result", params, graph, key)
    check_positive("strength", strength, or_zero=True)
    check_positive("backfill", backfill, or_zero=True)
    graph, keys = prepare(graph), keys_or_default(key)
    with progress.working("fitting the screen"):
        arrays, separation = _learn(graph)
    report = ScreenReport(separation, separation >= _LEAST_SEPARATION)
    arrays["strength"] = np.float32(strength * report.is_active)
    arrays = jax.device_put(arrays if report.is_active else arrays | {"ratios": _NO_EVIDENCE})
    params = core.before_fit(params, Screen.name)
    if backfill and not core.corrections_of(params, Backfill.name):
        params, _ = fit_backfill(model, params, graph, strength=backfill, task=task, key=keys)

    def with_screen(params: Params, *_: object) -> tuple[Params, ScreenReport]:
        return core.with_correction(params, Screen.name, {GRAPH: arrays}), report

    return for_each_seed(with_screen, params, keys)


def _learn(graph: Graph) -> tuple[dict[str, Any], float]:
    """Returns all of the `Screen`'s arrays but `strength`, and the report's `separation`."""
    rng = np.random.default_rng(0)
    x, edges, randoms, others = _sample(graph, rng)
    # The edges at these nodes stand for those of nodes that are yet to come.
    is_held = rng.random(x.shape[0]) < _HELD_OUT
    at_held = is_held[edges.first] | is_held[edges.second]
    if at_held.all() or not at_held.any():  # all edges meet in a few nodes
        at_held = rng.permutation(len(at_held)) % 2 == 0
    # The directions have width² numbers, and would memorise fewer edges than that.
    width = int(np.clip(np.sqrt(np.count_nonzero(~at_held) / 2), _NARROWEST, _WIDEST))
    arrays: Any = principal_components(x[others[~is_held[others]]], width, rng)
    turn, signs = correlated_directions(
        _all_profiles(arrays, x), edges.where(~at_held), edges.where(at_held)
    )
    # The shapes follow from the features alone, so that the fits of several seeds stack.
    spare = min(x.shape[1] + 1, _WIDEST) - len(signs)
    turn, signs = np.pad(turn, [(0, 0), (0, spare)]), np.pad(signs, (0, spare))
    arrays |= {name: np.float32(arrays[name] @ turn) for name in ("kernel", "bias")}
    arrays["signs"], rows = np.float32(signs), _all_profiles(arrays, x)
    real, random = (_likenesses(arrays, rows, *pairs) for pairs in (edges[:2], randoms))
    nearest, farthest = np.quantile(distance(np.r_[real, random]), [0.005, 0.995])
    arrays["nearest"] = np.float32(nearest)
    arrays["grades_per_unit"] = np.float32((GRADES - 1) / max(farthest - nearest, 1e-2))
    real, held, random = (
        np.bincount(grade_of(arrays, found), minlength=GRADES)
        for found in (real, real[at_held], random)
    )
    arrays |= {"ratios": _ratios(real, random), "edges_seen": np.float32(real.sum())}
    arrays["is_judged"] = np.float32(np.arange(GRADES) > 0)
    signs = np.sign(arrays["ratios"] - arrays["ratios"][:, None])
    return arrays, float((1 + held @ signs @ random / held.sum() / random.sum()) / 2)


def _sample(
    graph: Graph, rng: np.random.Generator
) -> tuple[Any, EdgeSample, np.ndarray, np.ndarray]:
    """Samples the graph on the host.

    Returns:
        The features `[rows, features]` of all nodes that the sample uses; the sampled edges; random
        pairs `[2, pairs]`; and random nodes. The last three are given as row numbers of those
        features. Among users and items, every edge and pair has its user first.
    """
    index, is_item = graph.index, graph.is_item
    tables = graph.links, index.rows, index.cols, graph.node_mask, is_item
    links, rows, cols, is_node, is_item = to_host(tables)
    slots = np.flatnonzero(links & is_node[rows] & is_node[cols])
    if len(slots) < _FEWEST_SLOTS:
        raise InputError(
            f"The screen needs {_FEWEST_SLOTS // 2} undirected edges or more to learn from, but "
            f"there are {len(slots) // 2}."
        )
    # Edges are sorted by their ends, so that the order in which they were given changes nothing.
    ends = np.stack([rows[slots], cols[slots]])
    degree = np.bincount(ends.ravel())
    codes = np.sort(ends.min(axis=0).astype(np.int64) << 32 | ends.max(axis=0))
    ends = np.stack(np.divmod(rng.choice(codes, min(len(codes), _MOST_SLOTS), False), 1 << 32))
    sides = [is_node] if is_item is None else [is_node & ~is_item, is_node & is_item]
    nodes = [rng.permutation(np.flatnonzero(side))[: _MOST_NODES // len(sides)] for side in sides]
    randoms = np.stack([rng.choice(side, _RANDOM_PAIRS) for side in (nodes[0], nodes[-1])])
    randoms = randoms[:, randoms[0] != randoms[1]]
    is_turned = rng.random(ends.shape[1]) < 0.5 if is_item is None else is_item[ends[0]]
    ends = np.where(is_turned, ends[::-1], ends)
    used = sets.distinct(ends, others := np.concatenate(nodes))
    # A hub's edges count less, or the directions would be those of a few nodes.
    first, second = np.searchsorted(used, ends)
    edges = EdgeSample(first, second, np.float64(degree[ends]).prod(axis=0) ** -0.5)
    x = graph.features_of(used)
    return x, edges, np.searchsorted(used, randoms), np.searchsorted(used, others)


def _all_profiles(arrays: Arrays, x: Rows) -> np.ndarray:
    """Returns the profile of each row of `x`, computed in blocks to limit the memory."""
    starts = range(0, x.shape[0], _ROWS_AT_ONCE)
    return np.concatenate([profiles(arrays, x[start : start + _ROWS_AT_ONCE]) for start in starts])


def _likenesses(arrays: Arrays, rows: np.ndarray, *ends: np.ndarray) -> np.ndarray:
    """Returns the likeness of each pair, given the profiles `rows` and two arrays of `ends`."""
    parts = np.array_split(np.stack(ends), 1 + len(ends[0]) // _ROWS_AT_ONCE, axis=1)
    return np.concatenate([likeness(arrays, *rows[part]) for part in parts])


def _ratios(real: np.ndarray, random: np.ndarray) -> np.ndarray:
    """Returns `[GRADES]`: how many times more common each grade is among random pairs than edges.

    The arguments are the counts for each grade. Isotonic regression pools neighbouring grades until
    the ratios rise with the grade.
    """
    from scipy.optimize import isotonic_regression  # slow to import

    random = random * real.sum() / random.sum()
    both = real[1:] + random[1:] + 1e-6
    starts = isotonic_regression((random[1:] + 0.5e-6) / both, weights=both).blocks
    # Grade 0 means that an end is unknown, so it is never pooled with the others.
    blocks = np.r_[0, np.repeat(np.arange(1, len(starts)), np.diff(starts))]
    # Adding one to each count keeps a ratio finite, and near 1 where it rests on few pairs.
    real, random = (np.bincount(blocks, counts)[blocks] + 1 for counts in (real, random))
    return (random / real).astype(np.float32)
