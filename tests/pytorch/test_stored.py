import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

import jax_filler as jf
from jax_filler import pytorch
from jax_filler.pytorch.repaired import record
from tests.samples import make_state_dicts as samples

SAMPLES = Path(__file__).parents[1] / "samples"


def read(name, version=1):
    state = safetensors.torch.load_file(SAMPLES / f"state-dict-{version}-{name}.safetensors")
    x, edges, outputs = (state.pop(f"sample.{key}") for key in ("x", "edges", "outputs"))
    return state, samples.as_data(name, x, edges), outputs


OLDER = [(name, v) for name in samples.MODULES if name != "blend" for v in (1, 2, "2-released")]


@pytest.mark.parametrize(("name", "version"), [*OLDER, ("blend", "2-released"), ("blend", 3)])
def test_each_releases_state_dict_gives_what_it_gave(name, version):
    state, data, expected = read(name, version)
    first = pytorch.restore(samples.MODULES[name](), state)
    second = pytorch.restore(samples.MODULES[name](), first.state_dict())
    first.load_state_dict(state)  # Before version 3, it has no fingerprint.
    for module in (first, second):
        torch.testing.assert_close(
            samples.outputs(name, module, data), expected, atol=2e-5, rtol=1e-4
        )


def test_a_released_pickle_opens_and_new_ones_call_the_same_function():
    _, data, expected = read("blend", "2-released")
    module = torch.load(SAMPLES / "pickle-2-released.pt", weights_only=False)
    torch.testing.assert_close(module(data.x, data.edge_index), expected, atol=2e-5, rtol=1e-4)
    assert b"jax_filler.pytorch.repaired\nrepaired\n" in pickle.dumps(module, protocol=2)


def test_an_old_repair_of_one_type_is_replaced_by_a_new_one_of_that_type():
    state, data, _ = read("types")
    old = pytorch.restore(samples.MODULES["types"](), state)
    new, _ = pytorch.fit_backfill(old, data, node_type="paper")
    assert [key for key in new.state_dict() if key.endswith("_kernel")] == ["backfill_paper_kernel"]


def test_refusals_name_the_cause():
    (state, _, _), module = read("both"), samples.MODULES["both"]()
    today = pytorch.restore(module, state).state_dict()
    newer = bytes(today[record.BUFFER].tolist()).replace(b'"version": 3', b'"version": 4')
    for message, given, weights in [
        ("another architecture", samples.MODULES["filler"](), state),
        ("not the state dict of a hardened", module, module.state_dict()),
        ("Upgrade", module, today | {record.BUFFER: torch.tensor(list(newer))}),
        ("lacks the repair's", module, {k: v for k, v in today.items() if k != "backfill_bias"}),
        ("before TorchScript", torch.jit.script(torch.nn.Linear(1, 1)), state),
        ("A part of this module", torch.nn.Sequential(pytorch.restore(module, state)), state),
    ]:
        with pytest.raises(jf.InputError, match=message):
            pytorch.restore(given, weights)
