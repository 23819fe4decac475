"""Recognising edge weights that were normalised beforehand, and so change as edges go."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

# Of the sums of the weights into an edge's receiver, into its sender, and out of its sender.
_GCN, _SYMMETRIC, _MEAN, _WALK = (-0.5, -0.5, 0), (-0.5, 0, -0.5), (-1, 0, 0), (0, 0, -1)


def renormaliser(
    senders: Tensor, receivers: Tensor, weights: Tensor, looped: bool
) -> Callable[[Tensor], Tensor] | None:
    """From a mask of the edges that are kept to their weights, if a known rule made these."""
    given, ones = weights.double(), torch.ones_like(weights, dtype=torch.float64)
    size = int(torch.cat([senders, receivers]).max()) + 1

    def normalised(raw: Tensor, exponents: tuple[float, ...], kept: Tensor) -> Tensor:
        raw, sources, targets = raw[kept], senders[kept], receivers[kept]
        into, out_of = (raw.new_zeros(size).index_add(0, ends, raw) for ends in (targets, sources))
        sums = into[targets], into[sources], out_of[sources]
        for total, exponent in zip(sums, exponents, strict=True):
            raw = raw * (total**exponent).nan_to_num(posinf=0)
        return raw.to(weights.dtype)

    rules: list[tuple[Tensor, tuple[float, ...]]]
    rules = [(ones, _SYMMETRIC), (given, _MEAN), (given, _WALK)]
    if looped and (is_loop := senders == receivers).any():
        # `GCNNorm` adds loops of weight 1, whose new weights give each node's sum away.
        loops = ones.new_ones(size).index_put((senders[is_loop],), given[is_loop])
        rules = [(given / (loops[senders] * loops[receivers]).sqrt(), _GCN), *rules]
    rules = [(ones, _GCN), *rules] if looped else rules
    tolerance = max(1e-4, 4 * torch.finfo(weights.dtype).eps)
    for rule in rules:
        if normalised(*rule, ones.bool()).allclose(weights, rtol=tolerance):
            return functools.partial(normalised, *rule)
    return None
