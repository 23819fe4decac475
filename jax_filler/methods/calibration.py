"""A last correction, after which a probability of 0.8 is right four times in five.

    logits = exp(a + b w) logits + c + d w        w = k / (k + degree)

`w` is the share of backfill's student, whose probabilities are too flat. Unless `c` and `d` are
used, which are a bias for each class, no node changes its class.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, log_softmax

from jax_filler import core
from jax_filler.core import Arrays, Site, SiteShape
from jax_filler.heads import Head, Multiclass
from jax_filler.heads.metrics import library_of

# Standard deviations of a prior around no change, which keeps a fit on few nodes sane.
_LOG_SCALE_SPREAD, _BIAS_SPREAD = 1.0, 0.5
_BRIER_WEIGHT = 4
# So few parameters need no more data than this.
_ENOUGH_ROWS, _ENOUGH_ENTRIES = 1000, 250_000


@core.register_kind
class Calibration(core.Kind):
    """`half_degree` is `k`, `log_scale` is `[a, b]`, and `bias` is `[c, d]`.

    With `keeps_level`, as for a softmax, outputs that were log-probabilities stay so.
    """

    name = "calibration"
    at_output = is_fitted_last = True
    settings = ("half_degree", "keeps_level")

    def apply(self, arrays: Arrays, site: Site, value: jax.Array) -> jax.Array:
        arrays = jax.lax.stop_gradient(arrays)
        moved = calibrated(arrays, value, site.graph.own(site.graph.degree))
        before, after = (jax.nn.logsumexp(logits, 1, keepdims=True) for logits in (value, moved))
        moved += arrays["keeps_level"] * (before - after)
        return jnp.where(site.graph.node_mask[:, None], moved, value)

    def check(self, arrays: Arrays, site: SiteShape) -> bool:
        shapes = {name: jnp.shape(array) for name, array in arrays.items()}
        return shapes == dict.fromkeys(self.settings, ()) | {
            "log_scale": (2,),
            "bias": (2, site.width),
        }

    def at_strength(self, arrays: Arrays, strength: float) -> Arrays:
        return {**arrays, **{name: strength * arrays[name] for name in ("log_scale", "bias")}}


def calibrated(arrays: Arrays, logits: Any, degree: Any) -> Any:
    """For NumPy's arrays or JAX's. A softmax of the result is right; its level is arbitrary."""
    share, (a, b), (c, d) = _share(arrays, degree), arrays["log_scale"], arrays["bias"]
    return library_of(logits, share).exp(a + b * share) * logits + (c + d * share)


def no_calibration(head: Head, width: int, half_degree: float = 1.0) -> dict[str, Any]:
    """Arrays that change nothing."""
    return {
        "half_degree": np.float32(half_degree),
        "keeps_level": np.float32(isinstance(head, Multiclass) and width > 1),
        "log_scale": np.zeros(2, np.float32),
        "bias": np.zeros((2, width), np.float32),
    }


def fit_calibration(
    head: Head,
    logits: np.ndarray,
    targets: np.ndarray,
    degree: np.ndarray,
    *,
    half_degree: float,
    nodes: int,
    has_bias: bool,
    spares_linked_nodes: bool,
) -> Arrays:
    """Minimises the log loss plus a multiple of the Brier score, on some picked rows.

    Both are least for the true probabilities. The log loss alone yields to the few nodes whose
    class the student all but rules out, and leaves all others underconfident.

    Args:
        head: of a task that has probabilities.
        logits: `[rows, width]`.
        targets: the head's, for those rows.
        degree: of each row's node.
        half_degree: `k`.
        nodes: how many different nodes the rows are of, which says how much they weigh.
        has_bias: whether to fit `c` and `d`.
        spares_linked_nodes: whether `a` and `c` stay 0, so that little changes where `w` is small.
    """
    from scipy.optimize import minimize  # slow to import

    width = logits.shape[1]
    arrays = no_calibration(head, width, half_degree)
    stride = max(len(logits) // max(_ENOUGH_ROWS, _ENOUGH_ENTRIES // width), 1)
    logits, targets, degree = logits[::stride], targets[::stride], degree[::stride]
    is_softmax = bool(arrays["keeps_level"])
    if is_softmax:
        logits = logits - logits.max(axis=1, keepdims=True)
        truth, is_known = targets[:, None] == np.arange(width), np.ones((1, 1), bool)
    else:
        targets = targets.reshape(len(logits), width)
        truth, is_known = targets == 1, targets >= 0
    share = _share(arrays, degree)
    basis, weight = np.c_[np.ones_like(share), share], min(nodes / len(logits), 1) / _BRIER_WEIGHT
    # Parameters are counted in units of their prior, and one that is not fitted has the unit 0.
    unit = np.outer([not spares_linked_nodes, 1], [_LOG_SCALE_SPREAD, *[_BIAS_SPREAD] * width])
    unit = unit[:, : 1 + width * has_bias]

    def loss_and_slope(flat: np.ndarray) -> tuple[float, np.ndarray]:
        terms = (basis @ (unit * flat.reshape(unit.shape))).astype(np.float32)
        scaled = np.exp(np.minimum(terms[:, :1], 20)) * logits
        moved = scaled + terms[:, 1:] if has_bias else scaled
        loss, errors = (_softmax_loss if is_softmax else _sigmoid_loss)(moved, truth, is_known)
        slopes = np.c_[(errors * scaled).sum(axis=1), errors[:, : width * has_bias]]
        return weight * loss + flat @ flat / 2, (weight * unit * (basis.T @ slopes)).ravel() + flat

    found = minimize(loss_and_slope, np.zeros(unit.size), jac=True, method="L-BFGS-B", tol=1e-5).x
    fitted = unit * found.reshape(unit.shape)
    arrays["log_scale"][:] = fitted[:, 0]
    arrays["bias"][:, : width * has_bias] = fitted[:, 1:]
    return arrays


def _softmax_loss(logits: np.ndarray, truth: np.ndarray, _: np.ndarray) -> tuple[float, np.ndarray]:
    """The sum over the rows, and its slope in each logit."""
    logs = log_softmax(logits, axis=1)
    errors = (shares := np.exp(logs)) - truth
    loss = _BRIER_WEIGHT * (errors**2).sum(dtype=float) - logs[truth].sum(dtype=float)
    brier_slope = 2 * shares * (errors - (shares * errors).sum(axis=1, keepdims=True))
    return loss, errors + _BRIER_WEIGHT * brier_slope


def _sigmoid_loss(
    logits: np.ndarray, truth: np.ndarray, is_known: np.ndarray
) -> tuple[float, np.ndarray]:
    """As `_softmax_loss` of two classes, for each known entry."""
    errors = np.where(is_known, (shares := expit(logits)) - truth, 0)
    losses = np.logaddexp(0, np.where(truth, -logits, logits)) + 2 * _BRIER_WEIGHT * errors**2
    slope = errors * (1 + 4 * _BRIER_WEIGHT * shares * (1 - shares))
    return losses.sum(where=is_known, dtype=float), slope


def _share(arrays: Arrays, degree: Any) -> Any:
    return (arrays["half_degree"] / (arrays["half_degree"] + degree))[:, None]
