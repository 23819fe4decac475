"""The cross-entropy of each node's logits, which is the loss of the multiclass head.

On a CPU, XLA is slow at reductions over a short last axis. So with few classes, the reductions are
written there as elementwise operations on the columns.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_filler.ops.rows import map_rows

_FEW_CLASSES = 16


@jax.custom_jvp
def negative_log_likelihood(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `-log softmax(logits)[label]` for each row of `logits [nodes, classes]`."""
    log_total, of_label = _total_and_label_logit(logits, labels)
    return log_total - of_label


@negative_log_likelihood.defjvp
def _likelihood_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    logits, labels = primals
    log_total, of_label = _total_and_label_logit(logits, labels)
    slope = jnp.exp(logits - log_total[:, None]) - _one_hot(labels, logits)
    return log_total - of_label, (slope * tangents[0]).sum(axis=1)


def _total_and_label_logit(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each row's log-sum-exp, and its logit at the label."""
    if logits.shape[1] > _FEW_CLASSES:
        return _reduced(logits, labels)
    by_platform = functools.partial(lax.platform_dependent, cpu=_spelled_out, default=_reduced)
    return map_rows(by_platform, logits, labels)


def _reduced(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    of_label = jnp.where(_one_hot(labels, logits), logits, 0).sum(axis=1)
    return jax.nn.logsumexp(logits, axis=1), of_label


def _spelled_out(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    columns = jnp.unstack(logits, axis=1)
    largest = functools.reduce(jnp.maximum, columns)
    entries = jnp.asarray(logits).at[jnp.arange(len(logits)), labels]
    of_label = entries.get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return largest + jnp.log(sum(jnp.exp(column - largest) for column in columns)), of_label


def _one_hot(labels: jax.Array, logits: jax.Array) -> jax.Array:
    # Comparing avoids a gather, whose gradient would be a scatter.
    return labels[:, None] == jnp.arange(logits.shape[1])
