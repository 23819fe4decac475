"""What each release's `harden` wrote still gives the outputs that it gave then."""

from pathlib import Path

import pytest
import safetensors.numpy

import jax_filler as jf
from jax_filler.core import as_arrays, predict
from tests import toy
from tests.samples import make_hardened

FOLDER = Path(make_hardened.__file__).with_name("hardened-3")
KINDS = {
    "dense-backfill": {"backfill", "calibration"},
    "dense-filler": {"filler", "calibration"},
    "dense-screen": {"screen", "calibration"},
    "dense-stored": {"backfill", "calibration"},
    "dense-values": {"backfill", "filler"},
    "words-backfill": {"backfill", "calibration"},
    "items-backfill": {"backfill", "length"},
    "items-stored": {"backfill", "length"},
}


@pytest.mark.parametrize("name", KINDS)
def test_a_hardened_model_of_version_3_gives_its_outputs(name):
    saved = jf.load(FOLDER / f"{name}.safetensors")
    assert {kind for site in saved.params["corrections"].values() for kind in site} == KINDS[name]
    graph = make_hardened.graphs(FOLDER)[name.partition("-")[0]]
    found = predict(saved.model, saved.params, make_hardened.changed(graph))
    toy.assert_close(found[4::5], safetensors.numpy.load_file(FOLDER / "outputs.safetensors")[name])
    assert as_arrays(saved.params["profile"])["nodes"] == graph.num_nodes
