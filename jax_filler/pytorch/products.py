"""The corrections' dense products, which are most of what a repair costs."""

import torch
from torch import Tensor

# What Inductor emits for a linear layer on a CPU. On AMD's it takes under half the time of `@`.
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_FEWEST_ROWS = 64  # below which its set-up costs more than it saves


def affine(x: Tensor, kernel: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """`x @ kernel + bias`, and then perhaps a ReLU."""
    if not torch.jit.is_scripting():  # noqa: SIM102, as only this very test hides code from it
        if _ONEDNN_LINEAR is not None and is_eager() and _suits_onednn(x):
            return _ONEDNN_LINEAR(x, kernel.T, bias, "relu" if relu else "none", [], "")
    product = x @ kernel if bias is None else torch.addmm(bias, x, kernel)
    return product.relu_() if relu else product


def is_eager() -> bool:
    """False while a tracer, a compiler or an exporter records what runs."""
    return not (torch.jit.is_tracing() or torch.compiler.is_compiling())


def _suits_onednn(x: Tensor) -> bool:
    """It has no gradient."""
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad
    return is_plain and len(x) >= _FEWEST_ROWS and bool(torch.backends.mkldnn.enabled)
