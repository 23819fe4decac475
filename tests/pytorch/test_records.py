"""What a hardened module records of its training graph and of its base weights."""

import copy
import functools
import io
import pickle

import pytest
import torch

import jax_filler as jf
from jax_filler import pytorch
from jax_filler.methods.profile import with_profile
from tests.pytorch import made
from tests.pytorch.made import data, thinned, typed

NAME = "SAGEConv"


@functools.cache
def profiled():
    return pytorch.harden(made.hardened(NAME), data(), methods=())[0]


def test_drift_takes_each_copy_of_a_module_and_agrees_with_jax():
    loaded = copy.deepcopy(profiled())
    type(loaded)._profiles_json = ""
    loaded.load_state_dict(profiled().state_dict())
    graph = jf.adapters.graph_from_pyg
    params = with_profile({}, jf.prepare(graph(data())))
    later = thinned(data())
    later.x = later.x + 10 * torch.eye(6)[2]
    expected = jf.drift(params, graph(later))
    assert list(expected.outside) == [2]
    for hardened in (
        profiled(),
        profiled().state_dict(),
        pytorch.restore(made.untrained(NAME), profiled().state_dict()),
        pickle.loads(pickle.dumps(profiled())),
        copy.deepcopy(profiled()).half(),
        pytorch.fit_backfill(profiled(), data())[0],
        loaded,
    ):
        assert not jf.drift(hardened, data())
        assert jf.drift(hardened, later) == jf.drift(hardened, graph(later)) == expected


def test_drift_compares_one_type_of_nodes():
    hardened, _ = pytorch.harden(made.trained(next(iter(made.zoo.TYPED_ZOO))), typed(), methods=())
    assert not jf.drift(hardened, typed(), node_type="tag")
    found = jf.drift(hardened, thinned(typed()), node_type="tag")
    edges = [given[made.RATES].num_edges for given in (typed(), thinned(typed()))]
    assert found.mean_degree == pytest.approx([n / typed()["tag"].num_nodes for n in edges])
    with pytest.raises(jf.InputError, match=r"node_type.*tag"):
        jf.drift(hardened, typed())
    with pytest.raises(jf.InputError, match="HeteroData"):
        jf.drift(hardened, data(), node_type="tag")


def test_what_cannot_take_a_module_names_pytorch():
    with pytest.raises(jf.InputError, match="PyTorch module has no profile"):
        jf.drift(made.hardened(NAME), data())
    with pytest.raises(jf.InputError, match=r"PyTorch.*from_pyg"):
        jf.Predictor(profiled(), profiled().state_dict(), data())


def test_other_base_weights_are_refused_before_anything_changes():
    module, other = copy.deepcopy(profiled()), made.untrained(NAME).state_dict()
    before = copy.deepcopy(module.state_dict())
    repair = {key: value for key, value in before.items() if key not in other}
    exchanged = copy.deepcopy(module)
    for weight in exchanged.parameters():
        weight.data.neg_()
    for load in (
        lambda: module.load_state_dict(before | other),
        lambda: module.load_state_dict(other),
        lambda: module.load_state_dict(other, strict=False),
        lambda: exchanged.load_state_dict(repair, strict=False),
        lambda: pytorch.restore(made.untrained(NAME), before | other),
        lambda: torch.nn.Sequential(module).load_state_dict({f"0.{k}": other[k] for k in other}),
    ):
        with pytest.raises(jf.InputError, match="harden that again"):
            load()
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    module.load_state_dict(made.trained(NAME).state_dict(), strict=False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_fine_tuned_module_is_saved_and_loaded_in_any_precision(dtype):
    tuned = made.zoo.train(copy.deepcopy(profiled()), data(), made.call, 10)
    torch.save(tuned.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()))
    cast = {k: v.to(dtype) if k in dict(tuned.named_parameters()) else v for k, v in state.items()}
    module = copy.deepcopy(profiled())
    module.load_state_dict(cast)
    for found in (module, pytorch.restore(made.untrained(NAME).to(dtype), state).float()):
        expected = made.call(tuned.eval(), data())
        torch.testing.assert_close(made.call(found, data()), expected, atol=0.2, rtol=0.05)
