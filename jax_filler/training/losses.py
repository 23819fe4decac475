"""Losses and scores, each averaged over the nodes of a mask."""

import jax
import jax.numpy as jnp

from jax_filler.graph.sharding import sum_over_devices
from jax_filler.ops.classes import negative_log_likelihood


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Where devices share a batch, the mean is over all of it."""
    total = sum_over_devices(jnp.where(mask, values, 0).sum())
    return total / jnp.maximum(sum_over_devices(mask.sum(dtype=jnp.float32)), 1)


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(negative_log_likelihood(logits, labels), mask)


def kl_divergence(target: jax.Array, logits: jax.Array, mask: jax.Array) -> jax.Array:
    """`KL(softmax(target) || softmax(logits))`. Gradients flow through both sides."""
    log_target = jax.nn.log_softmax(target)
    terms = jnp.exp(log_target) * (log_target - jax.nn.log_softmax(logits))
    return masked_mean(terms.sum(axis=1), mask)


def accuracy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(logits.argmax(axis=1) == labels, mask)
