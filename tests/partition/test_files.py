import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_filler as jf
from tests import toy
from tests.partition.cases import PLAIN, graphs

SAMPLE = Path(__file__).parents[1] / "samples" / "parts-3"


@pytest.mark.parametrize("sparse_features", [False, True])
def test_the_files_give_what_partition_does(tmp_path, sparse_features):
    jf.save_parts(tmp_path / "new", PLAIN, 4, sparse_features=sparse_features)
    loaded = jf.load_parts(tmp_path / "new", jax.devices())
    toy.assert_same(loaded, graphs(sparse_features=sparse_features)[1])


def test_stored_parts_still_open():
    """They are of `toy.ring(12)`, with the weights 1 to 24 and sparse features."""
    parts = jf.load_parts(SAMPLE, jax.devices()[:2])
    whole, model = jf.prepare(toy.ring(12), weights=np.arange(1, 25)), jf.models.GCN((), 3)
    params = toy.random_params(model)
    toy.assert_close(model.apply(params, parts), model.apply(params, whole))


def test_stored_parts_keep_their_test_period():
    """They are of the tables in `years`, split by their column `year`."""
    parts = jf.load_parts(SAMPLE.with_name("parts-3-by-time"), jax.devices()[:2])
    whole = jf.prepare(jf.datasets.load(SAMPLE.with_name("years"), time="year").graph)
    found, expected = (jf.graph.past_only(graph)[0] for graph in (parts, whole))
    toy.assert_same((toy.adjacency(found), found.nodes), (toy.adjacency(expected), expected.nodes))
    assert found.num_nodes == 160


def test_wrong_files_are_named(tmp_path):
    paths, devices = jf.save_parts(tmp_path, PLAIN, 2), jax.devices()[:2]
    with pytest.raises(jf.InputError, match="has 2 parts already"):
        jf.save_parts(tmp_path, PLAIN, 2)
    with pytest.raises(jf.InputError, match="2 or more"):
        jf.save_parts(tmp_path, PLAIN, 1)
    with pytest.raises(jf.InputError, match=r"lacks part-0-of-4.*It has part-0-of-2"):
        jf.load_parts(tmp_path, jax.devices())
    with pytest.raises(jf.InputError, match="not a model"):
        jf.load(paths[0])
    other = jf.save_parts(tmp_path / "other", PLAIN._replace(nodes=PLAIN.nodes + 1), 2)
    for source, cause in ((other[1], "another graph"), (paths[0], "renamed")):
        shutil.copy(source, paths[1])
        with pytest.raises(jf.InputError, match=cause):
            jf.load_parts(tmp_path, devices)
    paths[0].write_bytes(paths[0].read_bytes()[:-1] + b"\xff")
    with pytest.raises(jf.InputError, match="damaged"):
        jf.load_parts(tmp_path, devices)
