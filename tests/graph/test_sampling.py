import collections
import dataclasses
import itertools

import jax
import numpy as np
import pytest
import scipy.stats

import jax_filler as jf
from jax_filler.graph import thin_edges
from jax_filler.graph.features import dense
from jax_filler.graph.sampling import Neighbours, Sampler
from tests import toy

DRAWS = 4000
PLAIN = toy.random_graph(nodes=24, edges=200, directed=True)
WHOLE = jf.prepare(PLAIN, sparse_features=True)
GRAPH = jf.drop_edges(WHOLE, 0.3, key=jax.random.key(0)).without_nodes(np.arange(24) == 5)
A = toy.adjacency(GRAPH)
DEGREE = A.sum(axis=1).astype(int)
FANOUT = (3, 2)
# The two busiest nodes, one with the fewest links, the isolated one, and padding.
BATCH = np.int32([*np.argsort(-DEGREE)[:2], np.where(DEGREE > 0, DEGREE, 99).argmin(), 23, -1])


@pytest.fixture(scope="module")
def drawn():
    """Many samples as `[draws, ...]`, the nodes that they reached, and their thinned versions."""
    neighbours = Neighbours.of(GRAPH)
    sampler = Sampler.of(GRAPH, neighbours, FANOUT, len(BATCH))

    def draw(key):
        sample, reached = sampler.sample(GRAPH, neighbours, BATCH, key)
        sample = dataclasses.replace(sample, nodes=dense(sample.nodes))
        return sample, reached, thin_edges(sample, 0.5, key)

    keys = jax.random.split(jax.random.key(1), DRAWS)
    return jax.device_get(jax.jit(lambda keys: jax.lax.map(draw, keys))(keys))


def senders_of(block, row):
    """For each draw, the sorted senders of the receiver `row`."""
    ids = np.take_along_axis(block.sender_ids, block.index.cols, axis=1)
    present = block.links & (block.index.rows == row)
    return [tuple(sorted(nodes[mask])) for nodes, mask in zip(ids, present, strict=True)]


def test_every_set_of_neighbours_is_equally_likely(drawn):
    for row in (0, 1):
        possible = list(itertools.combinations(np.flatnonzero(A[BATCH[row]]), FANOUT[0]))
        counts = collections.Counter(senders_of(drawn[0], row))
        assert len(possible) > 50
        assert set(counts) == set(possible)
        assert scipy.stats.chisquare(list(counts.values())).pvalue > 1e-3


def test_draws_are_independent_between_nodes_and_between_layers(drawn):
    sample = drawn[0]
    lowest = [senders[0] for senders in senders_of(sample, 0)]
    for block, row in ((sample, 1), (sample.earlier[0], 0)):
        other = [senders[0] for senders in senders_of(block, row)]
        table = scipy.stats.contingency.crosstab(lowest, other).count[:4, :4]
        assert scipy.stats.chi2_contingency(table).pvalue > 1e-3


def test_a_node_with_few_links_keeps_all_and_padding_has_none(drawn):
    assert 0 < DEGREE[BATCH[2]] <= FANOUT[0]
    assert set(senders_of(drawn[0], 2)) == {tuple(np.flatnonzero(A[BATCH[2]]))}
    assert set(senders_of(drawn[0], 3)) == set(senders_of(drawn[0], 4)) == {()}
    assert (drawn[0].node_mask == (BATCH >= 0)).all()


def test_each_node_is_listed_once_with_its_features_and_its_whole_degree(drawn):
    sample, reached, _ = drawn
    outer = sample.earlier[0]
    for draw in range(100):
        inner_count, count = reached[draw]
        nodes = outer.sender_ids[draw, :count]
        assert len(set(nodes)) == count
        assert 5 not in nodes
        toy.assert_same(nodes[:inner_count], sample.sender_ids[draw, :inner_count])
        toy.assert_same(sample.nodes[draw, :count], PLAIN.nodes[nodes])
        toy.assert_same(outer.degree[draw, :count], DEGREE[nodes])
        links = outer.links[draw]
        rows, cols = outer.index.rows[draw, links], outer.index.cols[draw, links]
        assert A[nodes[rows], nodes[cols]].all()
        per_row = np.bincount(rows, minlength=inner_count)
        toy.assert_same(per_row, np.minimum(DEGREE[nodes[:inner_count]], FANOUT[1]))


def test_the_weighted_sample_is_an_unbiased_estimate_of_the_adjacency(drawn):
    sample = drawn[0]
    weights = sample.links * np.take_along_axis(sample.link_scale, sample.index.rows, axis=1)
    estimate = np.zeros((len(BATCH), 24))
    senders = np.take_along_axis(sample.sender_ids, sample.index.cols, axis=1)
    np.add.at(estimate, (sample.index.rows, senders), weights / DRAWS)
    np.testing.assert_allclose(estimate[:4], A[BATCH[:4]], atol=0.1)


def test_dropedge_halves_the_links_and_the_degrees_on_average(drawn):
    sample, _, thinned = drawn
    assert not (thinned.links & ~sample.links).any()
    assert thinned.links.sum() / sample.links.sum() == pytest.approx(0.5, abs=0.02)
    np.testing.assert_allclose(thinned.degree[:, :4].mean(axis=0), DEGREE[BATCH[:4]] / 2, atol=0.06)
