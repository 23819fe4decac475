import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest

import jax_filler as jf


@pytest.fixture(scope="session")
def graph():
    """Directed, weighted and unsorted, with a self loop, a repeated edge and an isolated node."""
    rng = np.random.default_rng(0)
    senders, receivers = rng.integers(0, 15, (2, 44), dtype=np.int32)
    senders[:3], receivers[:3] = (3, 1, 1), (3, 2, 2)
    return jraph.GraphsTuple(
        nodes=(rng.normal(size=(16, 5)) * (rng.random((16, 5)) < 0.6)).astype(np.float32),
        edges=rng.uniform(0.5, 1.5, (44, 1)).astype(np.float32),
        senders=senders,
        receivers=receivers,
        globals=None,
        n_node=np.array([16], np.int32),
        n_edge=np.array([44], np.int32),
    )


@pytest.fixture(scope="session")
def sparser(graph):
    return jf.drop_edges(graph, 0.5, key=jax.random.key(1))


@pytest.fixture(scope="session")
def weighted_mean():
    """The aggregation of most test models."""

    def aggregate(h, senders, receivers, weights):
        total = jax.ops.segment_sum(h[senders] * weights, receivers, len(h))
        return total / (1 + jax.ops.segment_sum(jnp.ones_like(weights), receivers, len(h)))

    return aggregate
