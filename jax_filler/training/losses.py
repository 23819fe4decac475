"""Losses and scores, each averaged over the nodes of a mask."""

import jax
import jax.numpy as jnp

from jax_filler.graph.sharding import sum_over_devices


def masked_mean(values: jax.Array, mask: jax.Array) -> jax.Array:
    """Where devices share a batch, the mean is over all of it."""
    total = sum_over_devices(jnp.where(mask, values, 0).sum())
    return total / jnp.maximum(sum_over_devices(mask.sum(dtype=jnp.float32)), 1)


def cross_entropy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    # A comparison, not a gather: its gradient would be a scatter, which is slow on CPU.
    is_label = labels[:, None] == jnp.arange(logits.shape[1])
    return masked_mean(-jnp.where(is_label, jax.nn.log_softmax(logits), 0).sum(axis=1), mask)


def kl_divergence(target: jax.Array, logits: jax.Array, mask: jax.Array) -> jax.Array:
    """`KL(softmax(target) || softmax(logits))`. Gradients flow through both sides."""
    log_target = jax.nn.log_softmax(target)
    terms = jnp.exp(log_target) * (log_target - jax.nn.log_softmax(logits))
    return masked_mean(terms.sum(axis=1), mask)


def accuracy(logits: jax.Array, labels: jax.Array, mask: jax.Array) -> jax.Array:
    return masked_mean(logits.argmax(axis=1) == labels, mask)
