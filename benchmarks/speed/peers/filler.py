"""FILLER on a peer's SAGE with `torch.linalg.pinv`: one fit, and the whole experiment."""

import copy
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from benchmarks.speed.peers.network import Network, by_layer, epochs_of, models_of
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import DEVICE, Data, difference, tensor, timed

# The cutoff is the middle of the range in which ours fades directions out.
_CUTOFF, _STEP_SIZE, _ITERATIONS = 4e-3, 0.2, 5
_MAX_EPOCHS, _PATIENCE, _LEVELS = 1000, 100, (0.0, 0.25, 0.5, 0.75, 1.0)


# The trained layers on another graph.
Moved = Callable[[Data], Network]


def pseudoinverse(graph: str, inverse: str) -> dict[str, Any]:
    x = tensor(np.load(graph)["x"])
    began = time.perf_counter()
    result = torch.linalg.pinv(x, rtol=_CUTOFF).cpu()
    seconds = time.perf_counter() - began
    np.save(inverse, result.numpy())
    return {"seconds": seconds}


def fit(
    library: str, graph: str, reference: str, budget: float, setting: Setting
) -> dict[str, Any]:
    data, arrays = Data.read(graph), dict(np.load(reference))
    network, kernels = models_of(library).build("sage", data, by_layer(arrays), setting), []
    moved = _mover(library, network, setting)

    def run() -> None:
        kernels[:] = _fit(network, moved, data, torch.linalg.pinv(data.x, rtol=_CUTOFF))

    seconds = timed(run, budget)
    edgeless = data._replace(edges=data.edges[:, :0])
    logits = _predict(moved(edgeless), edgeless, kernels)
    return {"seconds": seconds, "difference": difference(logits, arrays["output"])}


def experiment(
    library: str, graph: str, seeds: int, width: int, setting: Setting
) -> dict[str, Any]:
    """The mean test accuracy before and after FILLER, over the seeds and the levels of removal."""
    torch.set_flush_denormal(True)
    torch.backends.cuda.matmul.allow_tf32 = True
    whole = _largest_component(Data.read(graph))
    inverse, scores = torch.linalg.pinv(whole.x, rtol=_CUTOFF), []
    widths = whole.x.shape[1], width, int(whole.labels.max()) + 1
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        torch.manual_seed(seed)
        data = _split(whole, rng)
        weights = [_initial_weights(*widths[i : i + 2], rng) for i in range(2)]
        network = _trained(models_of(library).build("sage", data, weights, setting), data)
        moved = _mover(library, network, setting)
        kernels = _fit(network, moved, data, inverse)
        pairs = data.edges.min(0).values * len(data.x) + data.edges.max(0).values
        pair_of = pairs.unique(return_inverse=True)[1]
        draws = torch.rand(len(pairs), device=DEVICE)[pair_of]
        for level in _LEVELS:
            shifted = data._replace(edges=data.edges[:, draws >= level])
            on_shifted = moved(shifted)
            both = (_predict(on_shifted, shifted, added) for added in ([], kernels))
            scores.append([_accuracy(logits, data) for logits in both])
    return {"accuracy": np.mean(scores, axis=0).tolist()}


@torch.no_grad()
def _fit(network: Network, moved: Moved, data: Data, inverse: Tensor) -> list[Tensor]:
    isolated = moved(data._replace(edges=data.edges[:, :0]))
    kernels: list[Any] = [None] * len(network.layers)
    for _ in range(_ITERATIONS):
        h = data.x
        for position, layer in enumerate(network.layers):
            term = 0 if kernels[position] is None else h @ kernels[position]
            z = network.convolve(layer, h) + _scale(data) * term
            gap = z - isolated.convolve(layer, h) - term
            step = _STEP_SIZE * (torch.linalg.pinv(h, rtol=_CUTOFF) if position else inverse) @ gap
            kernels[position] = step if kernels[position] is None else kernels[position] + step
            h = z.relu()
    return kernels


@torch.no_grad()
def _predict(network: Network, data: Data, kernels: Sequence[Tensor]) -> Tensor:
    h = data.x
    for position, layer in enumerate(network.layers):
        h = h.relu() if position else h
        z = network.convolve(layer, h)
        h = z + _scale(data) * (h @ kernels[position]) if kernels else z
    return h


def _mover(library: str, network: Network, setting: Setting) -> Moved:
    return lambda data: models_of(library).on_graph("sage", list(network.layers), data, setting)


def _scale(data: Data) -> float:
    return len(data.x) / (len(data.x) + data.edges.shape[1])


def _accuracy(logits: Tensor, data: Data) -> float:
    return (logits.argmax(dim=1) == data.labels)[data.test].float().mean().item()


def _trained(network: Network, data: Data) -> Network:
    run_epoch, best, best_epoch, state = epochs_of(network, data), -1.0, 0, {}
    for epoch in range(_MAX_EPOCHS):
        if (score := run_epoch()) > best:
            best, best_epoch, state = score, epoch, copy.deepcopy(network.state_dict())
        if epoch - best_epoch >= _PATIENCE:
            break
    network.load_state_dict(state)
    return network


def _initial_weights(inputs: int, outputs: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    shapes = {"kernel": (inputs, outputs), "self_kernel": (inputs, outputs), "bias": (outputs,)}
    bound = inputs**-0.5
    return {name: rng.uniform(-bound, bound, shape).astype("f") for name, shape in shapes.items()}


def _largest_component(data: Data) -> Data:
    edges, nodes = data.edges.cpu().numpy(), len(data.x)
    matrix = scipy.sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(nodes, nodes))
    _, component = scipy.sparse.csgraph.connected_components(matrix)
    kept = tensor(component == np.bincount(component).argmax())
    renumbered = (kept.cumsum(0) - 1)[data.edges[:, kept[data.edges[0]]]]
    return data._replace(x=data.x[kept], edges=renumbered, labels=data.labels[kept])


def _split(data: Data, rng: np.random.Generator) -> Data:
    """20 nodes of each class to train, 500 to validate and 1,000 to test."""
    order = rng.permutation(len(data.x))
    labels = data.labels.cpu().numpy()[order]
    train = np.concatenate([order[labels == label][:20] for label in np.unique(labels)])
    rest = tensor(order[~np.isin(order, train)])
    return data._replace(train=tensor(train), validation=rest[:500], test=rest[500:1500])
