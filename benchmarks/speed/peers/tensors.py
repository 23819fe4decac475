"""The graph as tensors, and CSR products whose gradient uses a stored transpose."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.speed.peers.settings import REDUCING_KERNEL, Setting
from benchmarks.speed.timing import median_seconds

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Arrays = Mapping[str, np.ndarray]


class Data(NamedTuple):
    """`edges` are senders over receivers, in both directions, sorted by receiver."""

    x: Tensor
    edges: Tensor
    labels: Tensor
    train: Tensor
    validation: Tensor
    test: Tensor

    @classmethod
    def read(cls, path: str) -> "Data":
        with np.load(path) as arrays:
            nodes = (np.flatnonzero(arrays[f"{name}_mask"]) for name in ("train", "val", "test"))
            edges, labels = (tensor(arrays[name]).long() for name in ("edge_index", "y"))
            return cls(tensor(arrays["x"]), edges, labels, *map(tensor, nodes))

    @property
    def degree(self) -> Tensor:
        return torch.bincount(self.edges[1], minlength=len(self.x)).float()

    def looped(self) -> Tensor:
        """The edges with a loop at each node, sorted likewise."""
        nodes = len(self.x)
        edges = torch.cat([self.edges, torch.arange(nodes, device=DEVICE).expand(2, -1)], dim=1)
        return edges[:, (edges[1] * nodes + edges[0]).argsort()]


def device() -> dict[str, str]:
    return {"type": DEVICE.type}


def tensor(array: np.ndarray) -> Tensor:
    return torch.as_tensor(array, device=DEVICE)


def csr(rows: Tensor, cols: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """From entries sorted by row. The vendors' libraries want 32-bit indices."""
    starts = torch.searchsorted(rows.contiguous(), torch.arange(shape[0] + 1, device=DEVICE))
    return torch.sparse_csr_tensor(starts.int(), cols.int(), values, shape)


class Product:
    """`matrix @ x` for a fixed sparse matrix."""

    def __init__(self, matrix: Tensor, transposed: Tensor, setting: Setting) -> None:
        self.matrix, self.transposed = matrix, transposed
        self.reduces = REDUCING_KERNEL in setting

    @classmethod
    def of(
        cls, rows: Tensor, cols: Tensor, values: Tensor, shape: Any, setting: Setting
    ) -> "Product":
        order = cols.argsort(stable=True)
        transposed = csr(cols[order], rows[order], values[order], (shape[1], shape[0]))
        return cls(csr(rows, cols, values, tuple(shape)), transposed, setting)

    @classmethod
    def of_dense(cls, x: Tensor, setting: Setting) -> "Product":
        rows, cols = x.nonzero().T
        return cls.of(rows, cols, x[rows, cols], x.shape, setting)

    @torch.compiler.disable
    def __call__(self, x: Tensor) -> Tensor:
        return _Multiply.apply(self, x)

    def multiply(self, matrix: Tensor, x: Tensor) -> Tensor:
        return torch.sparse.mm(matrix, x.contiguous(), "sum") if self.reduces else matrix @ x


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, product: Product, x: Tensor) -> Tensor:
        context.product = product
        return product.multiply(product.matrix, x)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        return None, context.product.multiply(context.product.transposed, gradients[0])


class FeatureLinear(nn.Module):
    """Stands in for a linear map of the features, and reads their sparse form whatever it gets."""

    def __init__(self, features: Product, kernel: np.ndarray, bias: np.ndarray | None) -> None:
        super().__init__()
        self.features, self.kernel = features, parameter(kernel)
        self.bias = None if bias is None else parameter(bias)

    def forward(self, _: Tensor) -> Tensor:
        product = self.features(self.kernel)
        return product if self.bias is None else product + self.bias


def parameter(array: np.ndarray) -> nn.Parameter:
    return nn.Parameter(tensor(array.copy()))


def linear(
    kernel: np.ndarray, bias: np.ndarray | None = None, features: Product | None = None
) -> nn.Module:
    """A linear map with these weights; with `features`, one that reads them."""
    if features is not None:
        return FeatureLinear(features, kernel, bias)
    module = nn.Linear(*kernel.shape, bias=False)
    module.weight = parameter(kernel.T)
    if bias is not None:
        module.bias = parameter(bias)
    return module


def difference(output: Tensor, reference: np.ndarray) -> float:
    """The largest, as a share of the reference's largest entry."""
    return float(np.abs(output.detach().cpu().numpy() - reference).max() / np.abs(reference).max())


def timed(call: Callable[[], object], budget: float) -> float:
    """With JAX's arithmetic: no denormals, and TF32 on a GPU."""

    def finished() -> None:
        call()
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()

    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        return median_seconds(finished, budget=budget)[0]
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
