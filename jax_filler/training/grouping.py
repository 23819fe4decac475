"""How many seeds train as one program."""

import math
from collections.abc import Callable

from jax_filler.ops import backends


def group_size(
    count: int,
    lanes: int,
    parallel_seeds: int | None,
    share_of_memory: Callable[[int], float] = lambda size: 0.0,
) -> int:
    """How many of `count` seeds run at once, on all of `lanes` devices together.

    Unless `parallel_seeds` says, each CPU takes one: a batch is no faster for each seed there, and
    must wait for its slowest. An accelerator takes as many as fit, in groups of about one size.

    Args:
        count: of the seeds.
        lanes: the devices that run different seeds.
        parallel_seeds: the most that a device may take.
        share_of_memory: of a device's free memory, for a group of this size.
    """
    most = math.ceil(count / lanes)
    if parallel_seeds is not None or not backends.this_platform().is_accelerator:
        return lanes * min(parallel_seeds or 1, most)
    each = most
    while each > 1 and (share := share_of_memory(lanes * each)) > 1:
        groups = math.ceil(most / max(min(int(each / share), each - 1), 1))
        each = math.ceil(most / groups)
    return lanes * each
