"""The convex problem behind the blend: a weight for each source under each gate, and a bias.

    outputs[e] = offset[e] + sum over g, s of weights[g, s] gates[e, g] sources[e, s]
                 + bias_gate[e] bias

The fit minimises the log loss, or for values the squared error, with a normal prior around zero.
It never writes out the products of gates and sources, which would take several times the memory.
The solver's few numbers are on the host, and all work on the entries runs where they are.
"""

import dataclasses
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
import scipy.linalg

from jax_filler.heads.multilabel import sigmoid
from jax_filler.ops.host import Array, array_module, beside, numpy_or_jit, widened

# In logits, or for values in standard deviations of the target.
_BIAS_SPREAD = 0.5
# The solver works in units of a parameter's standard error, and stops within this share of one.
_TOLERANCE = 0.002
# NumPy copies so many numbers of the sources at a time.
_BLOCK = 2**18


class Design(NamedTuple):
    """The linear model whose weights are fitted.

    Attributes:
        offset: `[entries, width]`, the outputs with all weights at zero.
        sources: `[entries, sources, width]`, what the weights multiply.
        gates: `[entries, gates]`, each entry's factor on each row of the weights.
        bias_gate: `[entries]`, its factor on the bias. It is zero where there is to be no bias.
    """

    offset: Array
    sources: Array
    gates: Array
    bias_gate: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """The loss of each entry's outputs.

    Attributes:
        form: what the outputs are: the logits of one softmax, a logit each, or values.
        wanted: `[entries, width]`, the right probabilities or values, and NaN where unknown.
        units: for values, `[width]`: the size of an error that counts as one.
    """

    form: Literal["softmax", "sigmoid", "squares"] = dataclasses.field(metadata={"static": True})
    wanted: Array
    units: Array = 1.0

    def __call__(self, outputs: Array) -> tuple[Array, Array]:
        """Returns the losses `[entries]`, and their gradients `[entries, width]`."""
        xp = array_module(outputs)
        if self.form == "softmax":
            shifted = outputs - outputs.max(axis=1, keepdims=True)
            shares = xp.exp(shifted)
            totals = xp.einsum("ec->e", shares)
            losses = xp.log(totals) - xp.einsum("ec,ec->e", self.wanted, shifted)
            return losses, shares / totals[:, None] - self.wanted
        if self.form == "sigmoid":
            losses = xp.logaddexp(0, outputs) - self.wanted * outputs
            slopes = sigmoid(outputs) - self.wanted
        else:
            errors = (outputs - self.wanted) / self.units
            losses, slopes = errors**2 / 2, errors / self.units
        is_known = ~xp.isnan(self.wanted)
        return losses.sum(axis=1, where=is_known), xp.where(is_known, slopes, 0)

    def curvatures(self, outputs: Array) -> Array:
        """Estimates the second derivatives `[entries, width]`, kept above zero at a mistake."""
        xp = array_module(outputs)
        if self.form == "squares":
            return ~xp.isnan(self.wanted) / xp.square(self.units).astype(np.float32)
        shares = self.wanted + 0.8 * self(outputs)[1]
        return shares if self.form == "softmax" else xp.nan_to_num(shares * (1 - shares))


class Weights(NamedTuple):
    """A solution: the `weights [gates, sources]` and the `bias [width]`."""

    weights: Array
    bias: Array

    def outputs(self, design: Design) -> Array:
        """Returns the design's outputs `[entries, width]` under these weights."""
        factors = design.gates @ self.weights.astype(np.float32)
        bias = design.bias_gate[:, None] * self.bias.astype(np.float32)
        return design.offset + (factors[:, None] @ design.sources)[:, 0] + bias


def minimise(
    design: Design, loss: Loss, counts: Sequence[np.ndarray], spread: float
) -> list[Weights]:
    """Finds the weights of the least loss, once for each way to count the entries.

    It runs L-BFGS in coordinates of about unit Hessian. The fits after the first differ little
    from it, so they all start at its result, and share the Hessian there.

    Args:
        design: the linear model.
        loss: the loss of its outputs.
        counts: for each fit `[entries]`, how much each one weighs. An entry with 0 has no effect.
            If that is so in all fits, it need not even be finite.
        spread: the standard deviation of the weights' prior.
    """
    if not (is_used := np.any(counts, axis=0)).all():
        design = _only_rows(design, is_used)
    first, *others = beside(design.offset, [np.asarray(each, np.float32) for each in counts])
    _, sources, width = design.sources.shape
    zeros = Weights(np.zeros((design.gates.shape[1], sources)), np.zeros(width))
    found = _Solver(design, loss, spread, zeros, first)(first)
    return [found, *(map(_Solver(design, loss, spread, found, first), others) if others else ())]


class _Solver:
    """Minimises from a `start`, in units that come from the Hessian there under the `counts`."""

    def __init__(
        self, design: Design, loss: Loss, spread: float, start: Weights, counts: Array
    ) -> None:
        self._problem, self._start, size = (design, loss), start, start.weights.size
        bias_spreads = np.full(len(start.bias), _BIAS_SPREAD) * np.asarray(loss.units)
        self._spreads = np.r_[np.full(size, spread), bias_spreads]
        hessian, bias_hessian = (
            np.asarray(h, float) for h in _hessians(design, loss, counts, start)
        )
        # A direction that rounding hides in the Hessian of collinear sources stays with the prior.
        hessian = hessian + np.diag(spread**-2 + 1e-5 * np.diag(hessian))
        self._turn = scipy.linalg.solve_triangular(scipy.linalg.cholesky(hessian), np.eye(size))
        self._bias_steps = (bias_hessian + bias_spreads**-2) ** -0.5

    def __call__(self, counts: Array) -> Weights:
        from scipy.optimize import minimize  # slow to import

        options, zeros = {"gtol": _TOLERANCE, "ftol": 1e-10, "maxiter": 200}, 0 * self._spreads
        found = minimize(self._at, zeros, (counts,), jac=True, method="L-BFGS-B", options=options)
        return self._weights_at(found.x)

    def _weights_at(self, step: np.ndarray) -> Weights:
        (weights, bias), size = self._start, len(self._turn)
        change = (self._turn @ step[:size]).reshape(weights.shape)
        return Weights(weights + change, bias + self._bias_steps * step[size:])

    def _at(self, step: np.ndarray, counts: Array) -> tuple[float, np.ndarray]:
        """Returns the loss with the prior's, and its gradient, in the solver's coordinates."""
        found, size = self._weights_at(step), len(self._turn)
        total, slopes = jax.device_get(_loss_and_slopes(*self._problem, counts, found))
        scaled = np.r_[found.weights.ravel(), found.bias] / self._spreads
        slope = np.r_[slopes.weights.ravel(), slopes.bias] + scaled / self._spreads
        turned = np.r_[self._turn.T @ slope[:size], self._bias_steps * slope[size:]]
        return float(total) + scaled @ scaled / 2, turned


@numpy_or_jit()
def _only_rows(design: Design, mask: Array) -> Design:
    return Design(*(array_module(array).where(mask, array.T, 0).T for array in design))


@numpy_or_jit()
def _loss_and_slopes(
    design: Design, loss: Loss, counts: Array, found: Weights
) -> tuple[Array, Weights]:
    losses, slopes = loss(found.outputs(design))
    by_source = (design.sources @ slopes[:, :, None])[:, :, 0] * counts[:, None]
    gradient = Weights(design.gates.T @ by_source, (counts * design.bias_gate) @ slopes)
    return widened(losses) @ counts, gradient


@numpy_or_jit()
def _hessians(design: Design, loss: Loss, counts: Array, at: Weights) -> tuple[Array, Array]:
    """Returns the Hessian of the weights, and the diagonal of the Hessian of the bias."""
    xp, curvatures = array_module(design.offset), loss.curvatures(at.outputs(design))

    def of_block(sources: Array, curvatures: Array) -> Array:
        if loss.form == "softmax":  # which ignores what a source adds to all classes alike
            sources = sources - sources @ curvatures[:, :, None]
        return (sources * curvatures[:, None]) @ sources.transpose(0, 2, 1)

    count = 1 + design.sources.size // _BLOCK if xp is np else 1
    blocks = (xp.array_split(rows, count) for rows in (design.sources, curvatures))
    by_entry = xp.concatenate(list(map(of_block, *blocks)))
    pairs = widened(design.gates[:, :, None] * design.gates[:, None]) * counts[:, None, None]
    hessian = xp.tensordot(pairs, by_entry, (0, 0)).transpose(0, 2, 1, 3)
    size = design.gates.shape[1] * design.sources.shape[1]
    return hessian.reshape(size, size), widened(counts * design.bias_gate**2) @ curvatures
