"""Which device gets which nodes, and by which route their rows travel. All in NumPy."""

import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

# A hub has this many times the mean number of slots. Each costs every device a row.
_HUB_FACTOR, _MOST_HUBS_PER_ROW = 8, 1 / 16


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def find_hubs(indptr: np.ndarray, count: int) -> np.ndarray:
    """`[nodes]`: those whose senders are so many that the edges had better stay with them."""
    lengths = np.diff(indptr)
    long = np.flatnonzero(lengths > max(_HUB_FACTOR * lengths.mean(), 2 * count))
    most = max(int(_MOST_HUBS_PER_ROW * len(lengths) / count), count)
    is_hub = np.zeros(len(lengths), bool)
    is_hub[long[np.argsort(-lengths[long], kind="stable")[:most]]] = True
    return is_hub


def holders(index: Any, is_hub: np.ndarray) -> np.ndarray:
    """`[slots]`: the node whose device holds each slot."""
    return np.where(is_hub[index.rows], index.cols, index.rows)


def choose_owners(index: Any, count: int) -> np.ndarray:
    """`[nodes]`: each one's part, by METIS or else in ranges.

    All nodes together weigh as much as all slots, so no part has over twice its share of either.
    """
    is_hub = find_hubs(index.indptr, count)
    weights = np.bincount(holders(index, is_hub), minlength=len(is_hub))
    weights += round(weights.mean())
    if not has_metis():
        return (weights.cumsum() - weights) * count // weights.sum()
    import pymetis

    # A hub's edges cost the same however they are cut.
    counts = (index.rows != index.cols) & ~is_hub[index.rows] & ~is_hub[index.cols]
    pairs = scipy.sparse.csr_array((counts, index.cols, index.indptr), index.shape, copy=True)
    pairs.sum_duplicates()
    pairs = pairs + pairs.T  # which also drops the entries that are false
    arrays = (array.astype(pymetis.zero_copy_dtype()) for array in (pairs.indptr, pairs.indices))
    adjacency = pymetis.CSRAdjacency(*arrays)
    del pairs, counts
    return np.asarray(pymetis.part_graph(count, adjacency, vweights=weights).vertex_part)


class Route(NamedTuple):
    """How each part gets its halo.

    Attributes:
        hops: for each, `[from, to, rows]`: the places of what is sent, among what the sender holds.
        arrivals: for each part, where the nodes of its halo lie after the last hop.
    """

    hops: list[np.ndarray]
    arrivals: list[np.ndarray]

    @property
    def halo_rows(self) -> int:
        """With padding."""
        return self.hops[-1][0].size if self.hops else 0


def plan_route(halos: Sequence[np.ndarray], owners: np.ndarray, places: np.ndarray) -> Route:
    """In one hop or in two, whichever sends less. `places` are the nodes' rows in their parts.

    `all_to_all` pads what each pair of devices exchanges to the largest pair's, and good parts have
    few close neighbours. So wanted rows can first be dealt evenly over all devices, once each,
    which then pass them on in lots of about one size.
    """
    if not any(map(len, halos)):
        return Route([], list(halos))
    if len(halos) == 2:  # a device's lot for itself would be half of all
        table = _hop(halos, owners, places).hops[0][[0, 1], [1, 0]]
        return Route([table[:, None]], [np.arange(len(halo)) for halo in halos])
    count, is_wanted = len(halos), np.zeros(len(owners), bool)
    for halo in halos:
        is_wanted[halo] = True
    wanted, relays = np.flatnonzero(is_wanted), np.zeros_like(owners)
    relays[wanted] = (ranks(owners[wanted]) + owners[wanted]) % count
    relayed = [wanted[members] for members in groups(relays[wanted], count)]
    if _largest_lot(halos, owners) <= _largest_lot(relayed, owners) + _largest_lot(halos, relays):
        return _hop(halos, owners, places)
    first, at_relay = _hop(relayed, owners, places), np.zeros_like(places)
    at_relay[np.concatenate(relayed)] = np.concatenate(first.arrivals)
    second = _hop(halos, relays, at_relay)
    return Route(first.hops + second.hops, second.arrivals)


def groups(labels: np.ndarray, count: int) -> list[np.ndarray]:
    """For each label below `count`, the positions that have it, rising."""
    order = np.argsort(labels.astype(np.uint16, copy=False), kind="stable").astype(np.int32)
    return np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1])


def ranks(labels: np.ndarray) -> np.ndarray:
    """For each position, how many before it have its label."""
    found = np.zeros(len(labels), np.int32)
    for members in groups(labels, 0):
        found[members] = np.arange(len(members))
    return found


def _largest_lot(wanted: Sequence[np.ndarray], senders: np.ndarray) -> int:
    return max(int(np.bincount(senders[nodes]).max(initial=0)) for nodes in wanted)


def _hop(wanted: Sequence[np.ndarray], senders: np.ndarray, places: np.ndarray) -> Route:
    count, size = len(wanted), _largest_lot(wanted, senders)
    table, arrivals = np.zeros((count, count, size), np.int32), []
    for target, nodes in enumerate(wanted):
        sources, positions = senders[nodes], ranks(senders[nodes])
        table[sources, target, positions] = places[nodes]
        arrivals.append(sources.astype(np.int32) * size + positions)
    return Route([table], arrivals)
