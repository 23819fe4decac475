"""Chooses how many seeds train at once, as one program under `vmap`."""

import math
from collections.abc import Callable

from jax_filler.ops import backends


def group_size(
    count: int,
    lanes: int,
    parallel_seeds: int | None,
    share_of_memory: Callable[[int], float] = lambda size: 0.0,
) -> int:
    """Returns how many of `count` seeds run at once, on all `lanes` devices together.

    Unless `parallel_seeds` is given, each CPU device takes one seed: there a batch of seeds is no
    faster per seed, and must wait for its slowest member. An accelerator takes as many as fit into
    its memory, in groups of about equal size.

    Args:
        count: the number of seeds.
        lanes: the number of devices that run different seeds.
        parallel_seeds: the most seeds that one device may take.
        share_of_memory: maps a group's size to the share of a device's free memory that it needs.
    """
    most = math.ceil(count / lanes)
    if parallel_seeds is not None or not backends.this_platform().is_accelerator:
        return lanes * min(parallel_seeds or 1, most)
    each = most
    while each > 1 and (share := share_of_memory(lanes * each)) > 1:
        groups = math.ceil(most / max(min(int(each / share), each - 1), 1))
        each = math.ceil(most / groups)
    return lanes * each
