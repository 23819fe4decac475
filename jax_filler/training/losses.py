"""Losses and scores, each averaged over the nodes of a mask."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_filler.graph.sharding import sum_over_devices

# XLA is slow at reductions over a short last axis, so up to this many classes they are spelled out.
_FEW_CLASSES = 16


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Where devices share a batch, the mean is over all of it."""
    total = sum_over_devices(jnp.where(mask, values, 0).sum())
    return total / jnp.maximum(sum_over_devices(mask.sum(dtype=jnp.float32)), 1)


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(_negative_log_likelihood(logits, labels), mask)


@jax.custom_jvp
def _negative_log_likelihood(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if logits.shape[1] > _FEW_CLASSES:
        own: Any = jnp.where(_one_hot(labels, logits), logits, 0).sum(axis=1)
    else:
        columns = enumerate(jnp.unstack(logits, axis=1))
        own = sum(jnp.where(labels == label, column, 0) for label, column in columns)
    return _log_sum_exp(logits) - own


@_negative_log_likelihood.defjvp
def _likelihood_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    logits, labels = primals
    slope = jnp.exp(logits - _log_sum_exp(logits)[:, None]) - _one_hot(labels, logits)
    return _negative_log_likelihood(logits, labels), (slope * tangents[0]).sum(axis=1)


def _log_sum_exp(logits: jax.Array) -> jax.Array:
    if logits.shape[1] > _FEW_CLASSES:
        return jax.nn.logsumexp(logits, axis=1)
    columns = jnp.unstack(logits, axis=1)
    largest = functools.reduce(jnp.maximum, columns)
    return largest + jnp.log(sum(jnp.exp(column - largest) for column in columns))


def _one_hot(labels: jax.Array, logits: jax.Array) -> jax.Array:
    # A comparison, not a gather: that one's gradient would be a scatter, which is slow on CPU.
    return labels[:, None] == jnp.arange(logits.shape[1])


def kl_divergence(target: jax.Array, logits: jax.Array, mask: jax.Array) -> jax.Array:
    """`KL(softmax(target) || softmax(logits))`. Gradients flow through both sides."""
    log_target = jax.nn.log_softmax(target)
    terms = jnp.exp(log_target) * (log_target - jax.nn.log_softmax(logits))
    return masked_mean(terms.sum(axis=1), mask)


def accuracy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(logits.argmax(axis=1) == labels, mask)
