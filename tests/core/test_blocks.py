import dataclasses

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.graph.row_blocks import RowBlocks
from jax_filler.models import GAT
from tests import dense_reference, toy

KEY = jax.random.key(0)
PLAIN = toy.random_graph(nodes=40, edges=160, directed=True)
GRAPH = jf.prepare(PLAIN)


@pytest.mark.parametrize("seed", range(20))
def test_blocks_cover_all_rows_within_their_bounds(seed):
    rng = np.random.default_rng(seed)
    lengths = 1 + rng.pareto(1, rng.integers(1, 300)).astype(int)
    indptr, most = np.r_[0, lengths.cumsum()], rng.integers(1, 200)
    blocks = RowBlocks.cut(indptr, most)
    bounds = np.array(blocks.bounds)
    assert (bounds[0], bounds[-1]) == (0, len(lengths))
    assert 0 <= np.diff(bounds).min() <= np.diff(bounds).max() == blocks.rows
    assert np.diff(indptr[bounds]).max() == blocks.slots <= max(most, lengths.max())


@pytest.mark.parametrize("name", toy.FIVE)
def test_logits_equal_the_dense_reference_also_with_fewer_edges(name):
    model = toy.FIVE[name]
    params, graph = toy.random_params(model), jf.prepare(PLAIN, sparse_features=name == "gin")
    blocked = jf.in_blocks(model, graph, max_slots=30)
    assert blocked.blocks.count > 5
    for version in (graph, graph.with_links(graph.links & (np.arange(200) % 3 > 0))):
        expected = dense_reference.forward(model, params, toy.adjacency(version), PLAIN.nodes)
        toy.assert_close(predict(blocked, params, version), expected)


def test_blocks_give_the_plain_gradient():
    model = GAT((), 3, heads=1)
    params = toy.random_params(model)

    def gradient(model):
        return jax.jit(jax.grad(lambda p, graph: (model.apply(p, graph) ** 2).sum()))(params, GRAPH)

    toy.assert_close(gradient(jf.in_blocks(model, GRAPH, max_slots=30)), gradient(model))


def test_gats_scratch_does_not_grow_with_the_edges():
    model = GAT((), 3, output_heads=8)

    def scratch(edges, wrap):
        ends = np.random.default_rng(0).integers(200, size=(2, edges))
        graph = jf.prepare(toy.graph_of(*ends, toy.features(200)))
        lowered = jax.jit(wrap(graph).apply).lower(toy.random_params(model), graph)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    small, large = (
        scratch(edges, lambda graph: jf.in_blocks(model, graph, max_slots=4000))
        for edges in (80_000, 400_000)
    )
    assert large < 1.1 * small
    assert scratch(400_000, lambda graph: model) > 10 * large


def test_another_graph_is_never_answered_wrongly():
    model = toy.FIVE["gcn"]
    params, blocked = toy.random_params(model), jf.in_blocks(model, GRAPH, max_slots=30)
    with pytest.raises(jf.InputError, match="cut for 40 nodes and 160 edges"):
        predict(blocked, params, toy.ring(40))
    star = PLAIN._replace(receivers=np.zeros(160, int))
    assert np.isnan(predict(blocked, params, star)).all()
    with pytest.raises(jf.InputError, match="cut for other edges"):
        blocked.apply(params, star)


def test_the_wrapper_is_hashable_and_passes_on_full_precision():
    model = dataclasses.replace(toy.FIVE["gcn"], dtype="bfloat16")
    exact = jf.in_blocks(model, GRAPH).full_precision()
    assert {exact} == {jf.in_blocks(jf.in_blocks(toy.FIVE["gcn"], GRAPH), GRAPH)}
    with pytest.raises(jf.InputError, match="stack of layers"):
        jf.in_blocks(object(), GRAPH)
