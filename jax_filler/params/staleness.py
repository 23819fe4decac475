"""Tells whether a repair still stands beside the base weights that it was fitted for.

The *base* weights are the trained model's own, and a repair's *corrections* are terms that were
fitted on top of them. The corrections are *stale* if the base weights have since been replaced. To
detect that, a fit records a *sketch*: 256 entries of each weight matrix, or of a table of stored
outputs. Fine-tuning adds to those entries or shrinks them, whereas training anew leaves little of
them.

A sketch has the arrays `entries [matrices, 256]` and `axes`, the number of axes of the first
weight. A table's sketch also has its number of `rows`.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.errors import InputError
from jax_filler.params.layout import SKETCH, Params, StoredTable, base_weights, sketch_of
from jax_filler.params.settings import with_settings

# Multiples of the golden ratio spread evenly, and depend on no release's random numbers.
_PLACES = np.arange(1, 257) * 0.6180339887498949 % 1
# Corrections are stale below this likeness. Fine-tuned weights stay near 1, and those from another
# initialisation lie near 0.
_LEAST_LIKENESS = 0.5
# A matrix that has since grown by this factor was all but unused, and so tells nothing.
_UNUSED_GROWTH = 4
# So few numbers are alike or unlike by chance.
_FEWEST_ENTRIES = 16


def with_sketch(params: Params) -> Params:
    """Returns `params` with a sketch of their present base weights. They must have no seed axis.

    If the weights are traced or lie on other hosts, `params` comes back unchanged.
    """
    if not (weights := _weights(params)):
        return params
    arrays: dict[str, ArrayLike] = {"axes": weights[0].ndim}  # which shows a seed axis added later
    if table := StoredTable.of(params):
        rows = len(weights[0])
        arrays |= {"rows": rows, "entries": _table_entries(table, rows)[0][None]}
    else:
        arrays["entries"] = _matrix_entries(weights)
    return {**params, SKETCH: with_settings(arrays)}


def with_blank_sketch(params: Params) -> Params:
    """Returns `params` with a sketch of zeros, unless they have a sketch already.

    They then have the structure that a fit gives them, and so can be the template from which fitted
    params are restored. A sketch of zeros never counts as stale. The weights may be traced, since
    only their shapes are read.
    """
    if SKETCH in params or not (weights := _floats(params)):
        return params
    blank = np.zeros((sum(map(_is_sketched, weights)), len(_PLACES)))
    return {**params, SKETCH: with_settings({"axes": weights[0].ndim, "entries": blank})}


def as_fitted(params: Params) -> Params:
    """Returns one seed's `params` with a sketch, if they have corrections to go with it."""
    return with_sketch(params) if params.get("corrections") else params


def is_stale(params: Params) -> bool:
    """Whether the corrections were fitted for other base weights, and not just fine-tuned since.

    It is false where that cannot be told: without a sketch, under a trace, or with a seed axis.
    """
    return likeness(params) < _LEAST_LIKENESS


def check_not_stale(params: object) -> None:
    if isinstance(params, Mapping) and is_stale(params):
        raise InputError(
            "The corrections in these params were fitted for other base weights, so nodes with few "
            "edges would get the old model's answers. Harden the new weights again, or take the "
            "corrections out with `without_correction(params)`."
        )


def likeness(params: Params) -> float:
    """Compares the weights with their sketch: near 1 for the same ones, and near 0 for others.

    The least alike matrix decides. The result is 1 wherever the comparison cannot be made.
    """
    if not params.get("corrections") or (sketch := sketch_of(params)) is None:
        return 1.0
    # `axes` is a scalar, unless the params of several seeds have been stacked.
    if any(map(unstable.is_traced, sketch.values())) or np.ndim(sketch["axes"]):
        return 1.0
    weights = _weights(params)
    if not weights or weights[0].ndim != round(float(sketch["axes"])):
        return 1.0
    if not (then := np.asarray(sketch["entries"], float)).any():
        return 1.0
    if "rows" in sketch and (table := StoredTable.of(params)):
        now, is_known = _table_entries(table, round(float(sketch["rows"])))
        is_compared = is_known & (then[0] != 0)  # the row of a new node is zero
        return _table_likeness(then[0, is_compared], now[is_compared])
    if (now := _matrix_entries(weights)).shape != then.shape:
        return 0.0
    return min(map(_matrix_likeness, then, now), default=1.0)


def _weights(params: Params) -> list[jax.Array | np.ndarray]:
    """Returns the base model's float arrays, or none if any cannot be read on this host."""
    weights = _floats(params)
    is_unreadable = any(unstable.is_traced(w) or _is_on_other_hosts(w) for w in weights)
    return [] if is_unreadable else weights


def _floats(params: Params) -> list[jax.Array | np.ndarray]:
    base: object
    if table := StoredTable.of(params):
        base = table.outputs
    elif "params" in params:
        base = params["params"]
    else:
        base = base_weights(params)
    leaves = jax.tree.leaves(base)
    arrays = (leaf for leaf in leaves if isinstance(leaf, jax.Array | np.ndarray))
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]


def _is_on_other_hosts(leaf: object) -> bool:
    return isinstance(leaf, jax.Array) and not (
        leaf.is_fully_addressable or leaf.is_fully_replicated
    )


def _is_sketched(weight: jax.Array | np.ndarray) -> bool:
    return weight.ndim > 1 and weight.size >= _FEWEST_ENTRIES


def _matrix_entries(weights: list[jax.Array | np.ndarray]) -> np.ndarray:
    """Samples `[matrices, places]` entries, in NumPy, as indexing a device array would compile."""
    matrices = filter(_is_sketched, weights)
    rows = [np.asarray(matrix).flat[(_PLACES * matrix.size).astype(int)] for matrix in matrices]
    return np.array(rows, float).reshape(-1, len(_PLACES))


def _matrix_likeness(then: np.ndarray, now: np.ndarray) -> float:
    """Compares one matrix's sketched entries `then` with the same entries `now`.

    The result is `then . now / (|then| min(|then|, |now|))`. That is their cosine if the matrix has
    shrunk, and how much of the old matrix is still in it if it has grown.
    """
    old, new = np.linalg.norm(then), np.linalg.norm(now)
    if not 0 < new < _UNUSED_GROWTH * old:
        return 1.0
    return float(then @ now / (old * min(old, new)))


def _table_entries(table: StoredTable, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Samples entries of the first `count` rows, and says if the table knows each one's node."""
    outputs, known = np.asarray(table.outputs), np.asarray(table.known)
    rows, columns = np.divmod((_PLACES * count * outputs.shape[1]).astype(int), outputs.shape[1])
    present = np.minimum(rows, len(outputs) - 1)
    return outputs[present, columns].astype(float), (known[present] > 0) & (rows == present)


def _table_likeness(then: np.ndarray, now: np.ndarray) -> float:
    """Returns `1 - mean((now - then)^2) / (2 var(then))` for a table's sketched entries.

    That is their correlation if both have the same mean and variance.
    """
    if len(then) < _FEWEST_ENTRIES or not then.var():
        return 1.0
    return float(1 - np.mean((now - then) ** 2) / (2 * then.var()))
