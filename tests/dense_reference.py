"""The models and their corrections in dense float64 NumPy, written from the papers' formulas."""

import jax
import numpy as np
from scipy.special import erf, expit, log_softmax, softmax

from jax_filler.core import as_arrays
from jax_filler.models import GAT, GIN, MLP, SAGE, SGC

ACTIVATIONS = {
    "relu": lambda z: np.maximum(z, 0),
    "elu": lambda z: np.where(z > 0, z, np.expm1(z)),
    "gelu": lambda z: z * (1 + erf(z / np.sqrt(2))) / 2,
    "leaky_relu": lambda z: np.where(z > 0, z, 0.01 * z),
    "sigmoid": expit,
    "silu": lambda z: z * expit(z),
    "tanh": np.tanh,
}


def forward(model, params, a, x, *, degree=None, before_layer=None):
    """Logits for the adjacency matrix `a [receivers, senders]`.

    `degree` replaces the one that normalises GCN and SGC. `before_layer(position, h)` changes
    what a layer aggregates, as dropout does.
    """
    params = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), as_arrays(params))
    degree = a.sum(axis=1) if degree is None else degree
    depth = len(model.hidden) + 1 + getattr(model, "separate_linear", False)
    inputs = [np.asarray(x, np.float64)]
    for position in range(depth):
        name, last = f"layer_{position}", position == depth - 1
        weights = params["params"].get(name, {})
        h = inputs[-1] if before_layer is None else before_layer(position, inputs[-1])
        z = _aggregate(model, weights, a, degree, h, last)
        if isinstance(model, SAGE) or (model.skip and not _is_plain_linear(model, position)):
            z = z + h @ weights["self_kernel"]
        z = z + _corrections(params.get("corrections", {}).get(name, {}), a, inputs)
        if not last and not isinstance(model, SGC):
            if model.layer_norm:
                z = (z - z.mean(1, keepdims=True)) / np.sqrt(z.var(1, keepdims=True) + 1e-5)
                z = z * weights["norm"]["scale"] + weights["norm"]["bias"]
            z = ACTIVATIONS[model.activation](z)
        inputs.append(z)
    return inputs[-1]


def kl(target, logits):
    """For each node."""
    return (softmax(target, 1) * (log_softmax(target, 1) - log_softmax(logits, 1))).sum(axis=1)


def cross_entropy(logits, labels):
    """For each node."""
    return -log_softmax(logits, 1)[np.arange(len(labels)), labels]


def _is_plain_linear(model, position):
    return position == 0 and getattr(model, "separate_linear", False)


def _aggregate(model, weights, a, degree, h, last):
    eye = np.eye(len(a))
    if isinstance(model, GIN):
        h = a @ h + (1 + weights.get("epsilon", model.epsilon)) * h
        for step in range(model.mlp_depth):
            h = (np.maximum(h, 0) if step else h) @ weights[f"kernel_{step}"]
            h = h + weights[f"bias_{step}"]
        return h
    if isinstance(model, GAT):
        heads = [
            _attention(a + eye, values, receiver, sender, model.negative_slope) @ values
            for values, receiver, sender in zip(
                np.hsplit(h @ weights["kernel"], model.output_heads if last else model.heads),
                weights["receiver_attention"],
                weights["sender_attention"],
                strict=True,
            )
        ]
        return (np.mean(heads, axis=0) if last else np.hstack(heads)) + weights["bias"]
    if isinstance(model, SAGE):
        neighbours = a + model.include_self * eye
        mixing = neighbours / np.maximum(neighbours.sum(axis=1, keepdims=True), 1)
    elif isinstance(model, MLP) or ("kernel" in weights and _is_plain_linear(model, 0)):
        mixing = eye
    elif model.normalisation == "mean":
        mixing = (a + eye) / (degree + 1)[:, None]
    else:
        mixing = (a + eye) / np.sqrt(np.outer(degree + 1, degree + 1))
    return mixing @ h @ weights["kernel"] + weights["bias"] if "kernel" in weights else mixing @ h


def _attention(counts, values, receiver, sender, slope):
    scores = (values @ receiver)[:, None] + values @ sender
    shares = counts * np.exp(np.where(scores > 0, scores, slope * scores))
    return shares / shares.sum(axis=1, keepdims=True)


def _corrections(kinds, a, inputs):
    term, degree = 0.0, a.sum(axis=1, keepdims=True)
    if filler := kinds.get("filler"):
        scale = len(a) / (len(a) + a.sum())
        if "degree_weight" in filler:
            scale = 1 / (1 + filler["degree_weight"] * degree.mean() * degree)
        scale = scale ** filler["exponent"]
        term = term + scale * inputs[-1] @ filler["kernel"]
    if buffer := kinds.get("buffer"):
        kernel = np.vstack([buffer[f"kernel_{position}"] for position in range(len(inputs))])
        term = term + (np.hstack(inputs) @ kernel + buffer["bias"]) / (degree + 1)
    return term
