"""Checks that a model from `from_pyg` gives the same outputs as the PyG original.

Weights do not record a forward pass: the activation, skips and other steps are only in the code. So
both models are run on a small graph, which also reveals which activation the original uses.
"""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import scipy.special

from jax_filler.adapters.tensors import to_numpy
from jax_filler.core import Params, at_full_precision, predict
from jax_filler.datasets.dataset import single_graph
from jax_filler.errors import InputError
from jax_filler.graph import GraphLike, prepare
from jax_filler.models import GNN
from jax_filler.support.pyg_modules import call_by_signature, parameters_of, private_copy

if TYPE_CHECKING:
    import torch

USE_HARDEN = "`jax_filler.pytorch.harden` takes any module as it is."
_NODES, _EDGES = 24, 60
# Tolerances, relative to the largest output. A module is run in float64 here, but the logits that
# a user brings may come from an accelerator that rounds a product's factors to bfloat16.
EXACT, ROUNDED = 1e-4, 2e-2


def agrees(
    model: GNN, params: Params, graph: GraphLike, expected: np.ndarray, tolerance: float
) -> bool:
    """Whether the model's outputs on `graph` match `expected`, which are PyG's.

    The `tolerance` is relative to the largest expected output. If those are log-probabilities, the
    model's logits go through a log-softmax first.
    """
    with jax.default_matmul_precision("highest"):
        outputs = np.asarray(predict(at_full_precision(model), params, graph))
    if outputs.shape != expected.shape:
        raise InputError(f"The logits are {list(outputs.shape)}, but PyG's {list(expected.shape)}.")
    if abs(scipy.special.logsumexp(expected, axis=1)).max() < tolerance:  # a final log-softmax
        outputs = scipy.special.log_softmax(outputs, axis=1)
    return bool(abs(outputs - expected).max() <= tolerance * abs(expected).max())


def proven(
    module: Any,
    model: GNN,
    params: Params,
    width: int,
    activations: Sequence[str | Callable[[jax.Array], jax.Array]],
    has_other_proof: bool,
) -> GNN:
    """Returns `model` with the first of the `activations` that makes it agree with `module`.

    `width` is the number of input features. If no activation fits, it raises an `InputError`. If
    the module itself fails on the small graph, `model` is returned unchanged, provided that the
    caller `has_other_proof`.
    """
    try:
        cases = _cases(private_copy(module).cpu().double(), width, bool(model.uses_weights))
    except Exception as error:  # The user's code may raise anything.
        if has_other_proof:
            return model
        raise InputError(
            f"The import cannot be proven, since the module fails on a small graph ({error!r}). "
            "Pass check=(graph, logits)."
        ) from error
    for activation in activations:
        candidate = dataclasses.replace(model, activation=activation)
        if all(agrees(candidate, params, *case, EXACT) for case in cases):
            return candidate
    raise InputError(
        "On a small graph the module's outputs differ from those of the built-in model with its "
        f"weights, so its forward does more than stack the layers. {USE_HARDEN}"
    )


def _cases(
    module: "torch.nn.Module", width: int, with_weights: bool
) -> list[tuple[GraphLike, np.ndarray]]:
    """Returns small test graphs, each with the module's outputs on it.

    The first is directed and has isolated nodes, repeated edges and self loops. If both models take
    edge weights, a second has the same edges with random weights and without the loops.
    """
    rng, like = np.random.default_rng(0), next(module.parameters()).detach()
    features, ends = rng.normal(size=(_NODES, width)), rng.integers(_NODES - 3, size=(2, _EDGES))
    ends[:, :5] = [[0, 0, 1, 1, 2], [0, 0, 2, 2, 2]]
    variants: list[tuple[np.ndarray, Any]] = [(ends, None)]
    if with_weights and any(p.name == "edge_weight" for p in parameters_of(module.forward)):
        links = ends[:, ends[0] != ends[1]]
        variants.append((links, rng.uniform(0.2, 3, links.shape[1])))
    data_class, cases = importlib.import_module("torch_geometric.data").Data, []
    for edges, weights in variants:
        data = data_class(x=like.new_tensor(features), edge_index=like.new_tensor(edges).long())
        data.edge_weight = None if weights is None else like.new_tensor(weights)
        outputs = call_by_signature(module, data)
        expected = to_numpy(outputs[0] if isinstance(outputs, tuple) else outputs)
        # PyG's built-in models pass weights only to the layers that take them.
        if weights is None or getattr(module, "supports_edge_weight", True):
            graph = single_graph(features.astype(np.float32), *edges)
            cases.append((prepare(graph, weights=weights), expected))
    return cases
