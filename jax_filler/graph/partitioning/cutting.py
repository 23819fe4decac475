"""Plans a partition in NumPy: which device gets which nodes, and how rows travel between devices.

A *part* is one device's share of the graph, and a node's *owner* is the part that has it. A part
holds the slots into its own nodes. Its *halo* is the senders of its slots that other parts own,
whose rows it must fetch in each layer. A *hub* is a node with so many incoming edges that they are
held by their senders' parts instead. `layout.py` turns the plan into arrays.
"""

import importlib.util
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse

# A hub has over `_HUB_FACTOR` times the mean number of slots. Each hub costs every device a row, so
# their number is limited to a share of a part's rows.
_HUB_FACTOR, _MOST_HUBS_PER_ROW = 8, 1 / 16


class HostIndex(Protocol):
    """A `SparseIndex` whose arrays are NumPy's."""

    indptr: np.ndarray
    rows: np.ndarray
    cols: np.ndarray
    shape: tuple[int, int]


def has_metis() -> bool:
    return importlib.util.find_spec("pymetis") is not None


def find_hubs(indptr: np.ndarray, count: int) -> np.ndarray:
    """Returns the `[nodes]` mask of the hubs, for a graph that is cut into `count` parts.

    Their number is limited, and the nodes with the most slots are taken first.
    """
    lengths = np.diff(indptr)
    long = np.flatnonzero(lengths > max(_HUB_FACTOR * lengths.mean(), 2 * count))
    most = max(int(_MOST_HUBS_PER_ROW * len(lengths) / count), count)
    is_hub = np.zeros(len(lengths), bool)
    is_hub[long[np.argsort(-lengths[long], kind="stable")[:most]]] = True
    return is_hub


def holders(index: HostIndex, is_hub: np.ndarray) -> np.ndarray:
    """Returns the node whose part holds each slot: its receiver, or for a hub its sender."""
    return np.where(is_hub[index.rows], index.cols, index.rows)


def choose_owners(index: HostIndex, count: int) -> np.ndarray:
    """Assigns each node to one of `count` parts, by METIS if installed and otherwise in ranges.

    The parts are balanced by weight. A node weighs the slots that it holds plus the mean of that
    number, so all nodes together weigh as much as all slots, and no part has over twice its share
    of either.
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
    """The exchanges between devices, called hops, by which each part gets the rows of its halo.

    Attributes:
        hops: a table `[from, to, rows]` for each hop. It lists the rows that one device sends to
            another, by their positions among the rows that the sending device holds.
        arrivals: for each part, the positions of its halo's nodes among the rows that it receives
            in the last hop.
    """

    hops: list[np.ndarray]
    arrivals: list[np.ndarray]

    @property
    def halo_rows(self) -> int:
        """The number of rows that each part receives in the last hop, padding included."""
        return self.hops[-1][0].size if self.hops else 0


def plan_route(halos: Sequence[np.ndarray], owners: np.ndarray, places: np.ndarray) -> Route:
    """Plans how the halos are exchanged, in one hop or in two, whichever sends fewer rows.

    `all_to_all` pads what each pair of devices exchanges to the size of the largest pair's, which
    is wasteful because a good part borders on only a few others. With two hops, each wanted row is
    first sent once to a relay device, evenly over all devices. The relays then pass the rows on in
    messages of about equal size.

    Args:
        halos: for each part, the nodes of its halo.
        owners: `[nodes]`, each node's part.
        places: `[nodes]`, each node's row within its part.
    """
    if not any(map(len, halos)):
        return Route([], list(halos))
    if len(halos) == 2:  # skips each device's message to itself, which would be half of all rows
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
    """Returns, for each label below `count`, the positions that have it, in rising order."""
    order = np.argsort(labels.astype(np.uint16, copy=False), kind="stable").astype(np.int32)
    return np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1])


def ranks(labels: np.ndarray) -> np.ndarray:
    """Returns, for each position, how many earlier positions have the same label."""
    found = np.zeros(len(labels), np.int32)
    for members in groups(labels, 0):
        found[members] = np.arange(len(members))
    return found


def _largest_lot(wanted: Sequence[np.ndarray], senders: np.ndarray) -> int:
    """Returns the most rows that any one device would send to any one device."""
    return max(int(np.bincount(senders[nodes]).max(initial=0)) for nodes in wanted)


def _hop(wanted: Sequence[np.ndarray], senders: np.ndarray, places: np.ndarray) -> Route:
    """Plans one hop that brings each part its `wanted` nodes from the parts `senders [nodes]`."""
    count, size = len(wanted), _largest_lot(wanted, senders)
    table, arrivals = np.zeros((count, count, size), np.int32), []
    for target, nodes in enumerate(wanted):
        sources, positions = senders[nodes], ranks(senders[nodes])
        table[sources, target, positions] = places[nodes]
        arrivals.append(sources.astype(np.int32) * size + positions)
    return Route([table], arrivals)
