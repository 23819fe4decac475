"""Converts the weights of one PyG layer to those of the built-in layer that computes the same.

`from_pyg` uses this for each layer of a state dict. PyTorch stores a linear map as
`[outputs, inputs]` and the built-in layers as `[inputs, outputs]`, so kernels are transposed. The
built-in models have no batch normalisation, so it is folded into the weights before it.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jax_filler.datasets.names import natural_order
from jax_filler.errors import InputError

_BATCH_NORM_EPSILON = 1e-5  # torch's default. A state dict does not record it.


@dataclasses.dataclass
class Converted:
    """One PyG layer, with its weights converted for the built-in layer.

    Attributes:
        name: the layer's prefix in the state dict.
        kind: the name of its PyG class, such as `"GCNConv"`.
        weights: its arrays, with the names and shapes that the built-in layer uses.
        widths: the widths of its input and of its output.
    """

    name: str
    kind: str
    weights: dict[str, np.ndarray]
    widths: tuple[int, int]


class Tensors:
    """A view of one layer's entries in a state dict, by their names within that layer.

    Taking an entry removes it from the state dict, so that the caller can refuse what is left over.
    """

    def __init__(self, layer: str, remaining: dict[str, np.ndarray]) -> None:
        self.layer, self._remaining = layer, remaining
        self._prefix = f"{layer}." if layer else ""

    def part(self, name: str) -> "Tensors":
        """Returns the view of the submodule `name`."""
        return Tensors(self._prefix + name, self._remaining)

    def names(self) -> list[str]:
        """Returns the names of the layer's entries that have not been taken yet."""
        keys = self._remaining
        return [key.removeprefix(self._prefix) for key in keys if key.startswith(self._prefix)]

    def take(self, name: str, *shape: int | None) -> np.ndarray:
        """Removes and returns an entry, which must have this `shape`. None allows any length."""
        if name not in self:
            raise InputError(f"The weights lack {self._prefix + name!r}.")
        values = self._remaining.pop(self._prefix + name)
        if values.ndim != len(shape) or any(
            length not in (None, found) or not found
            for length, found in zip(shape, values.shape, strict=True)
        ):
            wanted = ", ".join("any" if length is None else str(length) for length in shape)
            raise InputError(
                f"{self._prefix + name!r} has the shape {list(values.shape)}, not [{wanted}]."
            )
        return values

    def take_or_zeros(self, name: str, *shape: int) -> np.ndarray:
        return self.take(name, *shape) if name in self else np.zeros(shape, np.float32)

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._remaining


def _gcn(tensors: Tensors) -> Converted:
    kernel = tensors.take("lin.weight", None, None).T
    weights = {"kernel": kernel, "bias": tensors.take_or_zeros("bias", kernel.shape[1])}
    return Converted(tensors.layer, "GCNConv", weights, kernel.shape)


def _sage(tensors: Tensors) -> Converted:
    kernel = tensors.take("lin_l.weight", None, None).T
    weights = {
        "kernel": kernel,
        "bias": tensors.take_or_zeros("lin_l.bias", kernel.shape[1]),
        "self_kernel": tensors.take_or_zeros("lin_r.weight", *kernel.T.shape).T,
    }
    return Converted(tensors.layer, "SAGEConv", weights, kernel.shape)


def _gat(tensors: Tensors) -> Converted:
    sender = tensors.take("att_src", 1, None, None)[0]
    if "lin_src.weight" in tensors:  # Before PyG 2.5, one map was stored under two names.
        kernel = tensors.take("lin_src.weight", sender.size, None)
        is_shared = "lin_dst.weight" not in tensors  # safetensors stores shared tensors once
        if not is_shared and not np.array_equal(kernel, tensors.take("lin_dst.weight", None, None)):
            raise InputError(f"{tensors.layer!r} is bipartite, but the built-in GAT is not.")
    else:
        name = "lin_dst.weight" if "lin_dst.weight" in tensors else "lin.weight"
        kernel = tensors.take(name, sender.size, None)
    weights = {
        "kernel": kernel.T,
        "sender_attention": sender,
        "receiver_attention": tensors.take("att_dst", 1, *sender.shape)[0],
    }
    # Only the bias or the residual tells whether the heads are concatenated or averaged.
    width = sender.size
    if "res.weight" in tensors:
        weights["self_kernel"] = tensors.take("res.weight", None, kernel.shape[1]).T
        width = weights["self_kernel"].shape[1]
    elif "bias" not in tensors and len(sender) > 1:
        raise InputError(
            f"{tensors.layer!r} has several heads and no bias, so its weights do not tell whether "
            "the heads are averaged. Add a zero 'bias' as wide as its output."
        )
    weights["bias"] = (
        tensors.take("bias", None) if "bias" in tensors else np.zeros(width, np.float32)
    )
    return Converted(tensors.layer, "GATConv", weights, (kernel.shape[1], len(weights["bias"])))


def _gin(tensors: Tensors) -> Converted:
    weights = {"epsilon": tensors.take("eps", 1).reshape(())}
    widths: list[int] = []
    for position, (linear, norm) in enumerate(_gin_mlp(tensors)):
        kernel = tensors.take(f"{linear}.weight", None, widths[-1] if widths else None).T
        bias = tensors.take_or_zeros(f"{linear}.bias", kernel.shape[1])
        if f"{norm}.running_var" in tensors:
            scale, shift = _batch_norm(tensors.part(norm), len(bias))
            kernel, bias = kernel * scale, bias * scale + shift
        weights |= {f"kernel_{position}": kernel, f"bias_{position}": bias}
        widths += kernel.shape
    return Converted(tensors.layer, "GINConv", weights, (widths[0], widths[-1]))


def _gin_mlp(tensors: Tensors) -> list[tuple[str, str]]:
    """Lists the linear maps of a GINConv's MLP, in the order in which they run.

    Each entry is the map's name, and the name that a batch normalisation after it would have.
    """
    if "nn.weight" in tensors:
        return [("nn", "")]
    count = len(tensors.names())
    if "nn.lins.0.weight" in tensors:  # PyG's MLP
        found = [i for i in range(count) if f"nn.lins.{i}.weight" in tensors]
        return [(f"nn.lins.{i}", f"nn.norms.{i}.module") for i in found]
    found = sorted(
        int(parts[1])
        for name in tensors.names()
        if len(parts := name.split(".")) == 3
        and parts[::2] == ["nn", "weight"]
        and parts[1].isdecimal()
        and f"nn.{parts[1]}.running_var" not in tensors
    )
    after = [i + 1 + (f"nn.{i + 1}.running_var" in tensors) for i in found]
    if not found or not set(after).isdisjoint(found):
        raise InputError(
            f"The network in {tensors.layer!r} must be a Linear, PyG's MLP, or a Sequential of "
            "Linears with a ReLU between each two."
        )
    return [(f"nn.{i}", f"nn.{i + 1}") for i in found]


def _batch_norm(
    tensors: Tensors, width: int, epsilon: float = _BATCH_NORM_EPSILON
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `scale` and `shift`, each `[width]`, of a batch normalisation in eval mode.

    With its running statistics, it computes `x * scale + shift`.
    """
    scale = (tensors.take("running_var", width) + epsilon) ** -0.5
    if "weight" in tensors:
        scale = scale * tensors.take("weight", width)
    tensors.take_or_zeros("num_batches_tracked")
    return scale, tensors.take_or_zeros("bias", width) - scale * tensors.take("running_mean", width)


def fold_batch_norms(
    stack: Sequence[Converted], remaining: dict[str, np.ndarray], module: Any
) -> list[str]:
    """Folds each batch normalisation into the layer before it, in place, and returns their names.

    There must be one for each hidden layer, or one for each layer. Otherwise nothing is folded, and
    their weights stay in `remaining`. `module` is the torch module, which knows each one's epsilon,
    or None to assume torch's default.
    """
    names = [key.removesuffix(".running_var") for key in remaining if key.endswith(".running_var")]
    if len(names) not in (len(stack) - 1, len(stack)):
        return []
    for layer, name in zip(stack, sorted(names, key=natural_order), strict=False):
        epsilon = _BATCH_NORM_EPSILON if module is None else module.get_submodule(name).eps
        scale, shift = _batch_norm(Tensors(name, remaining), layer.widths[1], epsilon)
        weights, depth = layer.weights, sum(key.startswith("kernel_") for key in layer.weights)
        if layer.kind == "GATConv":  # Attention reads the scaled values, so it undoes the scale.
            if weights["sender_attention"].size != len(scale):
                raise InputError(
                    f"{name!r} follows averaged heads, and cannot be folded into them."
                )
            scale = np.where(abs(scale) < 1e-15, np.float32(1e-15), scale)
            for key in ("sender_attention", "receiver_attention"):
                weights[key] = weights[key] / scale.reshape(weights[key].shape)
        last = f"_{depth - 1}" if depth else ""
        for key in weights.keys() & {f"kernel{last}", "self_kernel"}:
            weights[key] = weights[key] * scale
        weights[f"bias{last}"] = weights[f"bias{last}"] * scale + shift
    return names


def with_todays_names(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Renames and reshapes, in place, the GCNConv and GATConv weights of PyG before version 2."""
    for key in list(arrays):
        layer, _, name = key.rpartition(".")
        prefix = f"{layer}." if layer else ""
        if name == "att_l":  # PyG 1.5 to 1.7
            olds = "att_l", "att_r", "lin_l.weight", "lin_r.weight"
            news = "att_src", "att_dst", "lin_src.weight", "lin_dst.weight"
            for old, new in zip(olds, news, strict=True):
                if prefix + old in arrays:
                    arrays[prefix + new] = arrays.pop(prefix + old)
        # Only its name tells a convolution's `weight` from a Linear's.
        elif name == "weight" and re.search(r"conv\w*(\.\d+)?$", layer) and arrays[key].ndim == 2:
            arrays[f"{prefix}lin.weight"] = arrays.pop(key).T
            if f"{prefix}att" in arrays:
                halves = np.array_split(arrays.pop(f"{prefix}att"), 2, axis=-1)
                arrays[f"{prefix}att_dst"], arrays[f"{prefix}att_src"] = halves
    return arrays


# Each converter stands under the name of a weight that identifies its kind of layer. A GATConv has
# a `lin.weight` too, so the order matters.
CONVERTERS: Mapping[str, Callable[[Tensors], Converted]] = {
    "eps": _gin,
    "att_src": _gat,
    "lin_l.weight": _sage,
    "lin.weight": _gcn,
}
