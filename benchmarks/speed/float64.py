"""A GCN, its repairs and their closed-form fits, from their formulas in float64 SciPy."""

from typing import Any

import jax
import jraph
import numpy as np
import scipy.sparse
from scipy.special import log_softmax, softmax

import jax_filler as jf
from jax_filler.core import Params
from jax_filler.heads.head import BEND
from jax_filler.linalg import CUTOFF

Arrays = dict[str, Any]


class Network:
    """A GCN with symmetric normalisation, on one graph with dense features."""

    def __init__(self, params: Params, graph: jraph.GraphsTuple) -> None:
        self.params, self.layers = params, _float64(params["params"])
        self.x, count = np.asarray(graph.nodes, np.float64), len(graph.nodes)
        entries = np.ones(len(graph.senders)), (graph.receivers, graph.senders)
        edges = scipy.sparse.csr_array(entries, (count, count))
        self.edges, self.degree = edges, edges.sum(axis=1)[:, None]
        root = scipy.sparse.diags_array((self.degree[:, 0] + 1) ** -0.5)
        self.adjacency = root @ (edges + scipy.sparse.eye_array(count)) @ root

    def logits(self) -> np.ndarray:
        """With every correction in the params."""
        fillers, buffers = self._corrections("filler"), self._corrections("buffer")
        inputs = [self.x]
        for name, layer in self.layers.items():
            z = self.adjacency @ (inputs[-1] @ layer["kernel"]) + layer["bias"]
            if name in fillers:
                z += self._scale(fillers[name]) * (inputs[-1] @ fillers[name]["kernel"])
            if name in buffers:
                terms = (h @ buffers[name][f"kernel_{i}"] for i, h in enumerate(inputs))
                z += (sum(terms) + buffers[name]["bias"]) / (self.degree + 1)
            inputs.append(np.maximum(z, 0))
        if arrays := self._corrections("backfill").get("output"):
            z = self._backfilled(arrays, z)
        if arrays := self._corrections("blend").get("output"):
            z = self._blended(arrays, z)
        return z

    def with_filler(self, *, local: bool = False) -> Params:
        """The paper's algorithm, or the local one. Only the result is rounded to float32."""
        settings = {"exponent": 1.0} | ({"degree_weight": 2 / self.degree.mean()} if local else {})
        kernels = {name: np.zeros_like(layer["kernel"]) for name, layer in self.layers.items()}
        scale, plain = self._scale(settings), self._plain_outputs() if local else {}
        iterations, step_size = (1, 1.0) if local else (5, 0.2)
        for _ in range(iterations):
            h = self.x
            for name, layer in self.layers.items():
                alone, term = h @ layer["kernel"], h @ kernels[name]
                goal = plain[name] if local else self.adjacency @ alone + scale * term
                kernels[name] += step_size * _least_squares(h, goal - alone - term)
                h = np.maximum((alone + h @ kernels[name] if local else goal) + layer["bias"], 0)
        return self._with(
            "filler", {name: {"kernel": w, **settings} for name, w in kernels.items()}
        )

    def with_backfill(self, fitted: Params, ridge: float) -> Params:
        """The ridge regression on the random features of `fitted`, which has no other repair."""
        arrays = _float64(jf.corrections_of(fitted, "backfill"))["output"]
        arrays |= {"mean": self.x.mean(axis=0), "scales": 1 / self.x.std(axis=0)}
        features, targets = self._phi(arrays), softmax(self.logits(), axis=1)
        centred = features - features.mean(axis=0)
        gram = centred.T @ centred
        scales = np.where(np.arange(len(gram)) < self.x.shape[1], 0.05, 1)  # of the direct columns
        damping = ridge * (np.diag(gram) * scales**2).mean() * np.diag(scales**-2)
        kernel = np.linalg.solve(gram + damping, centred.T @ targets)
        bias = targets.mean(axis=0) - features.mean(axis=0) @ kernel
        return self._with("backfill", {"output": arrays | {"kernel": kernel, "bias": bias}})

    def _plain_outputs(self) -> Arrays:
        h, outputs = self.x, {}
        for name, layer in self.layers.items():
            outputs[name] = self.adjacency @ (h @ layer["kernel"])
            h = np.maximum(outputs[name] + layer["bias"], 0)
        return outputs

    def _scale(self, filler: Arrays) -> Any:
        degree = self.degree.mean()
        if "degree_weight" in filler:
            degree = filler["degree_weight"] * degree * self.degree
        return (1 + degree) ** -filler["exponent"]

    def _phi(self, student: Arrays) -> np.ndarray:
        z = (self.x - student["mean"]) * student["scales"]
        points = np.c_[z, np.full(len(z), student["height"].item())]
        points /= np.linalg.norm(points, axis=1, keepdims=True)
        return np.hstack([z, np.exp(points @ student["landmarks"] + student["shift"])])

    def _backfilled(self, student: Arrays, logits: np.ndarray) -> np.ndarray:
        guess = self._phi(student) @ student["kernel"] + student["bias"]
        return self._mixed(logits, guess, student["strength"])

    def _mixed(self, logits: np.ndarray, guess: np.ndarray, strength: float) -> np.ndarray:
        share = strength / (strength + self.degree)
        guess = guess + np.hypot(guess, 2 * BEND / guess.shape[1])  # a smooth `2 max(guess, 0)`
        guess /= guess.sum(axis=1, keepdims=True)
        return np.log((1 - share) * softmax(logits, axis=1) + share * guess)

    def _blended(self, arrays: Arrays, logits: np.ndarray) -> np.ndarray:
        """For a blend with both students and both hops, or one that only calibrates."""
        few, is_alone = 3 / (3 + self.degree), self.degree == 0
        margins, estimates, contradiction = [logits], [], 0 * few
        if "kernel" in arrays:
            estimates = np.hsplit(self._phi(arrays) @ arrays["kernel"] + arrays["bias"], 2)
            taught = means = estimates[0]
            margins.append(self._mixed(logits, estimates[1], 3))
            for _ in range(2):
                means = np.where(is_alone, taught, self.edges @ means / np.maximum(self.degree, 1))
                estimates.append(means)
            contradiction = (taught * (taught - estimates[2])).sum(axis=1)
        sources = [(z - z.max(axis=1, keepdims=True)) / 4 for z in margins] + estimates
        gates = np.c_[few, 1 - few, is_alone, contradiction]
        change = np.einsum("ng,gs,snc->nc", gates, arrays["weights"], sources, optimize=True)
        share = np.where(is_alone, arrays["edgeless_share"], arrays["linked_share"])
        return log_softmax(logits + share * (change + arrays["class_bias"]), axis=1)

    def _corrections(self, kind: str) -> Arrays:
        return _float64(jf.corrections_of(self.params, kind))

    def _with(self, kind: str, corrections: Arrays) -> Params:
        return jf.with_correction(self.params, kind, jax.tree.map(np.float32, corrections))


def _least_squares(h: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Directions fade in between the cutoff and twice that, as the package's solver has it."""
    squares, v = np.linalg.eigh(h.T @ h)
    squares = np.maximum(squares, CUTOFF**2 * squares[-1])
    kept = np.clip(np.sqrt(squares / squares[-1]) / CUTOFF - 1, 0, 1)
    return v @ ((kept * (2 - kept) / squares)[:, None] * (v.T @ (h.T @ targets)))


def _float64(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), tree)
