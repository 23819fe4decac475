"""Telling whether a repair stands beside the base weights that it was saved with."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError

_SAMPLES, _GOLDEN_RATIO = 32, 0.6180339887498949
# They admit a cast to bfloat16, which keeps 8 bits, and to float16, in which tiny weights vanish.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 0.02, 1e-6


def fingerprint_of(weights: Mapping[str, Tensor]) -> Tensor:
    """`[weights, samples]` on the host: some entries of each weight, in order of name."""
    rows = [_sampled(weights[name]) for name in sorted(weights)]
    return torch.stack(rows) if rows else torch.zeros(0, _SAMPLES)


def check_weights(weights: Mapping[str, Tensor], fingerprint: Tensor) -> None:
    """Raises unless they are those of the fingerprint, in any precision and on any device."""
    found, expected = fingerprint_of(weights), fingerprint.to("cpu", torch.float32)
    which = "their number differs"
    if found.shape == expected.shape:
        allowed = _RELATIVE_TOLERANCE * expected.norm(dim=1) + _ABSOLUTE_TOLERANCE
        if not (differs := (found - expected).norm(dim=1) > allowed).any():
            return
        which = f"{sorted(weights)[int(differs.int().argmax())]!r} differs"
    raise InputError(
        f"These base weights are not the ones that the repair belongs to ({which}), so nodes with "
        "few edges would get the old model's answers. Load them into your original module, and "
        "harden that again."
    )


def _sampled(weight: Tensor) -> Tensor:
    """Zeros for a weight that has no values yet."""
    if nn.parameter.is_lazy(weight) or weight.is_meta or not weight.numel():
        return torch.zeros(_SAMPLES, dtype=torch.float32, device="cpu")
    # Multiples of the golden ratio spread evenly, and depend on no release's random numbers.
    places = [int(k * _GOLDEN_RATIO % 1 * weight.numel()) for k in range(1, _SAMPLES + 1)]
    return weight.detach().flatten()[places].to("cpu", torch.float32)
