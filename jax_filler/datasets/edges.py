"""Turns edges as a file lists them into a simple graph, without self loops or repeats."""

import numpy as np

from jax_filler.datasets.matrices import row_blocks
from jax_filler.datasets.wording import counted
from jax_filler.support import sets

_LOW_HALF = (1 << 32) - 1


def symmetrise(
    sources: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Returns each distinct edge in both directions, as senders, receivers and notes on changes.

    The edges come sorted by receiver and then by sender, and without self loops.

    Both ends of an edge are packed into one int64 and sorted in place. That needs no index array,
    and so at most 8 bytes of scratch for each edge read or returned. Ends must lie in 0..2^31 - 1.
    """
    keys = _pack_without_loops(sources, targets)
    loops = len(sources) - len(keys)
    keys.sort()
    keys = _drop_repeats(keys)
    distinct = len(keys)
    keys >>= 1
    keys = _drop_repeats(keys)

    both_ways = np.empty((2, len(keys)), np.int64)
    for block in row_blocks(keys):
        low, high = keys[block] >> 31, keys[block] & (_LOW_HALF >> 1)
        both_ways[0, block] = low << 32 | high
        both_ways[1, block] = high << 32 | low
    keys = both_ways.reshape(-1)
    keys.sort()
    senders, receivers = np.empty(len(keys), np.int32), np.empty(len(keys), np.int32)
    for block in row_blocks(keys):
        senders[block], receivers[block] = keys[block] & _LOW_HALF, keys[block] >> 32
    return senders, receivers, _notes(loops, len(sources) - loops - distinct, len(keys) - distinct)


def _pack_without_loops(sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Packs each edge as its lower end, its higher end, and a last bit for its direction."""
    keys, filled = np.empty(len(sources), np.int64), 0
    for block in row_blocks(sources):
        source, target = sources[block].astype(np.int64), targets[block].astype(np.int64)
        low, high = np.minimum(source, target), np.maximum(source, target)
        packed = (low << 32 | high << 1 | (source > target))[source != target]
        keys[filled : filled + len(packed)] = packed
        filled += len(packed)
    return keys[:filled]


def _drop_repeats(sorted_keys: np.ndarray) -> np.ndarray:
    """Moves the distinct keys to the front, and returns a view of them."""
    is_new = np.ones(len(sorted_keys), bool)
    np.not_equal(sorted_keys[1:], sorted_keys[:-1], out=is_new[1:])
    filled = 0
    for block in row_blocks(sorted_keys):
        kept = sorted_keys[block][is_new[block]]
        sorted_keys[filled : filled + len(kept)] = kept
        filled += len(kept)
    return sorted_keys[:filled]


def simplify(
    sources: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray | None,
    directed: bool,
    keeps_zeros: bool = False,
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None, list[str]]:
    """Returns senders, receivers, weights and notes, without self loops or repeated edges.

    Reverse edges are added unless the graph is `directed`. With neither weights nor directions this
    is `symmetrise`, which takes less memory.

    A repeated edge keeps its largest weight. An edge of weight 0 is dropped, unless `keeps_zeros`
    is true: between a user and an item it is a rating, and shows that the item has been seen.
    """
    if weights is None and not directed:
        senders, receivers, notes = symmetrise(sources, targets)
        return senders, receivers, None, notes
    values = np.ones(len(sources), np.float32) if weights is None else weights
    kept, loops = (
        (sources != targets) & ((values > 0) | keeps_zeros),
        int(np.sum(sources == targets)),
    )
    sources, targets = sources[kept].astype(np.int64), targets[kept].astype(np.int64)
    values = values[kept]
    keys = targets << 32 | sources
    distinct = len(sets.distinct(keys))
    if not directed:
        keys, values = np.r_[keys, sources << 32 | targets], np.r_[values, values]
    order = np.argsort(keys)
    keys, starts = np.unique(keys[order], return_index=True)
    largest, least = (pick.reduceat(values[order], starts) for pick in (np.maximum, np.minimum))
    notes = _notes(loops, len(sources) - distinct, len(keys) - distinct)
    if zeros := np.sum(~kept) - loops:
        notes.append(f"Dropped {counted(zeros, 'edge')} of weight 0.")
    if unequal := np.sum(largest != least) // (1 if directed else 2):
        notes.append(f"Kept the largest weight of {counted(unequal, 'edge')} listed with several.")
    senders, receivers = (keys & _LOW_HALF).astype(np.int32), (keys >> 32).astype(np.int32)
    return senders, receivers, None if weights is None else largest, notes


def _notes(loops: int, repeats: int, one_way: int) -> list[str]:
    notes = []
    if loops:
        notes.append(f"Dropped {counted(loops, 'self loop')}.")
    if repeats:
        notes.append(f"Dropped {counted(repeats, 'repeated edge')}.")
    if one_way:
        notes.append(f"Symmetrised the graph: added the reverse of {counted(one_way, 'edge')}.")
    return notes
