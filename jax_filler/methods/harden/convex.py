"""The convex problem behind the blend: a weight for each source under each gate, and a bias.

    outputs[e] = offset[e] + sum over g, s of weights[g, s] gates[e, g] sources[e, s]
                 + bias_gate[e] bias

The fit minimises the log loss, or for values the squared error, with a normal prior around zero.
It never writes out the products of gates and sources, which would take several times the memory.
"""

from typing import Literal, NamedTuple

import numpy as np
import scipy.linalg
from scipy.special import expit

# In logits, or for values in standard deviations of the target.
_BIAS_SPREAD = 0.5
# The solver works in units of a parameter's standard error, and stops within this share of one.
_TOLERANCE = 0.002
# So many numbers of the sources are copied at a time.
_BLOCK = 2**18


class Design(NamedTuple):
    """The linear model whose weights are fitted.

    Attributes:
        offset: `[entries, width]`, the outputs with all weights at zero.
        sources: `[entries, sources, width]`, what the weights multiply.
        gates: `[entries, gates]`, each entry's factor on each row of the weights.
        bias_gate: `[entries]`, its factor on the bias. It is zero where there is to be no bias.
    """

    offset: np.ndarray
    sources: np.ndarray
    gates: np.ndarray
    bias_gate: np.ndarray


class Loss(NamedTuple):
    """The loss of each entry's outputs.

    Attributes:
        form: what the outputs are: the logits of one softmax, a logit each, or values.
        wanted: `[entries, width]`, the right probabilities or values, and NaN where unknown.
        units: for values, `[width]`: the size of an error that counts as one.
    """

    form: Literal["softmax", "sigmoid", "squares"]
    wanted: np.ndarray
    units: np.ndarray | float = 1.0

    def __call__(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the losses `[entries]`, and their gradients `[entries, width]`."""
        if self.form == "softmax":
            shifted = outputs - outputs.max(axis=1, keepdims=True)
            shares = np.exp(shifted)
            totals = shares.sum(axis=1, keepdims=True)
            losses = np.log(totals[:, 0]) - np.einsum("ec,ec->e", self.wanted, shifted)
            return losses, shares / totals - self.wanted
        if self.form == "sigmoid":
            losses = np.logaddexp(0, outputs) - self.wanted * outputs
            slopes = expit(outputs) - self.wanted
        else:
            errors = (outputs - self.wanted) / self.units
            losses, slopes = errors**2 / 2, errors / self.units
        is_known = ~np.isnan(self.wanted)
        return losses.sum(axis=1, where=is_known), np.where(is_known, slopes, 0)

    def curvatures(self, outputs: np.ndarray) -> np.ndarray:
        """Estimates the second derivatives `[entries, width]`, kept above zero at a mistake."""
        if self.form == "squares":
            return ~np.isnan(self.wanted) / np.square(self.units, dtype=np.float32)
        shares = self.wanted + 0.8 * self(outputs)[1]
        return np.nan_to_num(shares if self.form == "softmax" else shares * (1 - shares))


class Weights(NamedTuple):
    """A solution: the `weights [gates, sources]` and the `bias [width]`."""

    weights: np.ndarray
    bias: np.ndarray

    def outputs(self, design: Design) -> np.ndarray:
        """Returns the design's outputs `[entries, width]` under these weights."""
        factors = design.gates @ self.weights.astype(np.float32)
        bias = design.bias_gate[:, None] * self.bias.astype(np.float32)
        return design.offset + np.einsum("es,esc->ec", factors, design.sources) + bias


def minimise(
    design: Design, loss: Loss, counts: np.ndarray, spread: float, start: Weights | None = None
) -> Weights:
    """Finds the weights of the least loss, by L-BFGS in coordinates of about unit Hessian.

    Args:
        design: the linear model.
        loss: the loss of its outputs.
        counts: `[entries]`, how much each one weighs. An entry with 0 has no effect at all.
        spread: the standard deviation of the weights' prior.
        start: where to begin, by default at zero.
    """
    from scipy.optimize import minimize  # slow to import

    if not np.isfinite(design.sources).all():  # which a count of 0 would not cancel
        is_used = counts > 0
        design, loss = (
            Design(*(a[is_used] for a in design)),
            loss._replace(wanted=loss.wanted[is_used]),
        )
        counts = counts[is_used]
    counts, (_, sources, width) = counts.astype(np.float32), design.sources.shape
    size = design.gates.shape[1] * sources
    start = start or Weights(np.zeros((design.gates.shape[1], sources)), np.zeros(width))
    spreads = np.r_[np.full(size, spread), np.full(width, _BIAS_SPREAD) * loss.units]
    hessian, bias_hessian = _hessians(design, loss, counts, start.outputs(design))
    # A direction that rounding hides in the Hessian of collinear sources stays with the prior.
    hessian += np.diag(spread**-2 + 1e-5 * np.diag(hessian))
    turn = scipy.linalg.solve_triangular(scipy.linalg.cholesky(hessian), np.eye(size))
    bias_steps = (bias_hessian + spreads[size:] ** -2) ** -0.5

    def weights_at(step: np.ndarray) -> Weights:
        change = (turn @ step[:size]).reshape(start.weights.shape)
        return Weights(start.weights + change, start.bias + bias_steps * step[size:])

    def loss_and_slope(step: np.ndarray) -> tuple[float, np.ndarray]:
        found = weights_at(step)
        losses, slopes = loss(found.outputs(design))
        by_source = np.einsum("esc,ec->es", design.sources, slopes) * counts[:, None]
        scaled = np.r_[found.weights.ravel(), found.bias] / spreads
        slope = np.r_[(design.gates.T @ by_source).ravel(), (counts * design.bias_gate) @ slopes]
        slope = slope + scaled / spreads
        total = np.float64(losses) @ counts + scaled @ scaled / 2
        return total, np.r_[turn.T @ slope[:size], bias_steps * slope[size:]]

    options = {"gtol": _TOLERANCE, "ftol": 1e-10, "maxiter": 200}
    zeros = np.zeros(size + width)
    return weights_at(
        minimize(loss_and_slope, zeros, jac=True, method="L-BFGS-B", options=options).x
    )


def _hessians(
    design: Design, loss: Loss, counts: np.ndarray, outputs: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the Hessian of the weights, and the diagonal of the Hessian of the bias."""
    curvatures = loss.curvatures(outputs)

    def of_block(sources: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
        if loss.form == "softmax":  # which ignores what a source adds to all classes alike
            sources = sources - np.einsum("esc,ec->es", sources, curvatures)[:, :, None]
        return (sources * curvatures[:, None]) @ sources.transpose(0, 2, 1)

    blocks = (
        np.array_split(rows, 1 + design.sources.size // _BLOCK)
        for rows in (design.sources, curvatures)
    )
    by_entry = np.concatenate(list(map(of_block, *blocks)))
    pairs = np.float64(design.gates[:, :, None] * design.gates[:, None]) * counts[:, None, None]
    hessian = np.tensordot(pairs, by_entry, (0, 0)).transpose(0, 2, 1, 3)
    size = design.gates.shape[1] * design.sources.shape[1]
    return hessian.reshape(size, size), np.float64(counts * design.bias_gate**2) @ curvatures
