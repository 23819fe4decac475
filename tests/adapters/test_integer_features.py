"""Models that look their nodes up, or compute on them as integers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from tests import toy

RING, KEY = toy.ring(20), jax.random.key(0)
IDS = RING._replace(nodes=np.c_[np.arange(20) % 5, np.arange(20) % 2])
WEIGHTS = toy.randomised({"table": np.ones((5, 3))})
READERS = {
    "lookup": lambda weights, nodes: jnp.asarray(weights["table"])[nodes[:, 0]],
    "bits": lambda weights, nodes: (nodes ^ 3) @ weights["table"][:2],
    "as floats": lambda weights, nodes: nodes @ weights["table"][:2],
}


def conv(graph, h):
    return h + jax.ops.segment_sum(h[graph.senders], graph.receivers, len(h))


def attach(name, graph=IDS):
    def apply(weights, graph):
        return jf.adapters.site("conv", conv)(graph, READERS[name](weights, graph.nodes))

    return apply, *jf.adapters.from_apply(apply, WEIGHTS, graph)


@pytest.mark.parametrize("name", READERS)
@pytest.mark.slow
def test_it_attaches_and_hardens(name):
    apply, model, params = attach(name)
    sparser = jf.drop_edges(IDS, 0.5, key=KEY)
    assert sparser.to_graphs_tuple().nodes.dtype == np.int32
    toy.assert_close(model.apply(params, sparser), apply(WEIGHTS, sparser.to_graphs_tuple()))
    assert jf.fit_filler(model, params, IDS, local=True)[1].layers["conv"].remaining_gap < 0.9


def test_ids_that_float32_cannot_hold_are_never_rounded_in_silence():
    large = IDS._replace(nodes=IDS.nodes + 2**24)
    with pytest.raises(jf.InputError, match="must be below 16,777,216"):
        attach("bits", large)
    _, model, params = attach("bits")
    assert np.isnan(model.apply(params, large)).all()
