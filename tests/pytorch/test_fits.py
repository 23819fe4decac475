"""The bridge's fits on graphs with one type of nodes, against those in JAX."""

import copy
import inspect
import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as transforms
from torch_geometric.data import Data

import jax_filler as jf
from benchmarks import pyg_zoo as zoo
from benchmarks.like_device import rounded
from jax_filler import pytorch
from jax_filler.core import predict
from jax_filler.support.pyg_modules import call_by_signature as call
from jax_filler.support.pyg_modules import private_copy
from tests import toy
from tests.pytorch.made import COUNT, data, for_task, hardened, thinned, trained

IMPORTED = ["GCNConv", "SAGEConv", "GINConv", "OGB's GCN", "OGB's SAGE", "models.GAT with ELU"]
IMPORTED += ["forward(data)", "models.GCN with BatchNorm"]
QUICK = ["GCNConv", "SAGEConv", "shared layer"]
graph_of = jf.adapters.graph_from_pyg


def mostly_slow(names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in names]


def assert_equals_jax(module, model, params, given, tolerance=1e-4):
    """Up to each row's level, which a final log-softmax changes."""
    expected, found = predict(model, params, graph_of(given)), call(module, given).detach()
    if found.shape[1] > 2:
        expected, found = jax.nn.softmax(expected), found.softmax(1)
    toy.assert_close(found.numpy(), np.asarray(expected), tolerance)


def kinds_in(module):
    return {
        key.split(".")[-1].split("_")[0] for key in module.state_dict()
    } & jf.core.corrections.KINDS.keys()


@pytest.mark.parametrize("name", mostly_slow(zoo.ZOO))
def test_each_model_hardens_and_is_left_as_it_was(name):
    module = copy.copy(trained(name)).train()
    before, given = copy.deepcopy(module.state_dict()), data().clone()
    methods = ["backfill", "filler-local"]
    result, report = pytorch.harden(module, data(), expect="removal", methods=methods)
    assert module.training
    assert type(module) is type(module.eval()) is not type(result)
    assert isinstance(result, type(module))
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(data().to_dict(), given.to_dict(), rtol=0, atol=0)
    assert inspect.signature(result.forward) == inspect.signature(module.forward)
    assert any("filler-local" in tried for tried in report.candidates) != (name == "shared layer")
    assert ("more than once" in "".join(report.notes)) == (name == "shared layer")
    # Without edges, the report's scores are those that the two modules really get.
    alone, row = given.edge_subgraph(torch.arange(0)), report.by_level[1.0]
    plain = private_copy(module)  # which has no cached adjacency
    # The blend's own score is from weights that were fitted without each node.
    for model, told, slack in ((plain, row.before, 1e-6), (result, row.after, 0.08)):
        right = (call(model, alone).argmax(1) == given.y)[given.val_mask].float().mean()
        assert float(right) == pytest.approx(told, abs=slack)
    assert not call(result, thinned(data())).allclose(call(result, data()))  # no cache


@pytest.mark.parametrize("name", mostly_slow(IMPORTED))
def test_two_fits_add_up_as_in_jax(name):
    model, params = jf.adapters.from_pyg(trained(name))
    params, _ = jf.fit_filler(model, params, graph_of(data()), local=True)
    params, _ = jf.fit_backfill(model, params, graph_of(data()), task="multiclass")
    assert_equals_jax(hardened(name), model, params, thinned(data()))


def test_harden_equals_that_in_jax_with_its_blend():
    model, params = jf.adapters.from_pyg(module := trained("OGB's SAGE"))
    split = jf.Split(data().train_mask.numpy(), data().val_mask.numpy(), np.zeros(COUNT, bool))
    params, expected = jf.harden(model, params, graph_of(data()), data().y.numpy(), split)
    result, report = pytorch.harden(module, data())
    assert report.chosen == expected.chosen != {}
    assert kinds_in(result) == {"blend"}
    assert_equals_jax(result, model, params, thinned(data()), 2e-3)


@pytest.mark.parametrize(("task", "width"), [("binary", 1), ("multilabel", 2), ("regression", 1)])
def test_each_tasks_blend_equals_that_in_jax(task, width):
    module, given = for_task(task, width)
    model, params = jf.adapters.from_pyg(module)
    split = jf.Split(given.train_mask.numpy(), given.val_mask.numpy(), np.zeros(COUNT, bool))
    options = {"expect": "removal", "max_loss_points": 1e3}
    params, _ = jf.harden(model, params, graph_of(given), given.y.numpy(), split, **options)
    result, report = pytorch.harden(module, given, **options)
    assert "backfill" in report.chosen
    given.x[:20] *= 1.2  # some leave the range that the students have seen
    assert_equals_jax(result, model, params, thinned(given), 5e-3)


def test_another_module_of_the_same_widths_gets_its_own_fit_and_compiles_nothing(caplog):
    first, _ = pytorch.fit_filler(trained("SAGEConv"), data(), iterations=1, step_size=1.0)
    other = copy.deepcopy(trained("SAGEConv"))
    other.conv1.lin_l.weight.data *= -2  # what the edges contribute, and so FILLER's kernel
    with jax.log_compiles():
        second, _ = pytorch.fit_filler(other, data(), iterations=1, step_size=1.0)
    assert "Compiling" not in caplog.text
    torch.testing.assert_close(second.conv1.filler_kernel, -2 * first.conv1.filler_kernel)


def test_only_a_train_mask_teaches_and_a_later_period_reaches_no_fit():
    given, module = data().clone(), trained("SAGEConv")
    given.test_mask = torch.arange(COUNT) >= 150
    given.val_mask &= ~given.test_mask
    given.time = given.val_mask + 2 * given.test_mask
    result, report = pytorch.harden(module, given)
    assert report.as_arrived
    assert "taught student" in report.sources
    given.x[given.test_mask], given.y[given.test_mask] = 1.0, 0
    assert pytorch.harden(module, given)[0].blend_kernel.equal(result.blend_kernel)
    del given.train_mask, given.time
    assert "taught student" not in pytorch.harden(module, given)[1].sources


def test_a_hardened_module_is_compared_with_its_refreshed_self():
    deployed, first = pytorch.harden(trained("SAGEConv"), data(), expect="removal")
    refreshed, report = pytorch.harden(deployed, data(), expect="removal", methods=[])
    alone = data().edge_subgraph(torch.arange(0))
    right = (call(deployed, alone).argmax(1) == data().y)[data().val_mask].float().mean()
    assert first.deployed is None
    assert report.deployed["removal"][1.0].before == pytest.approx(float(right))
    assert report.by_level == first.by_level
    assert call(refreshed, alone).equal(call(deployed, alone))


def test_a_fit_replaces_its_own_kind_and_the_blend_and_keeps_the_rest():
    both = hardened("SAGEConv")
    calibrated, _ = pytorch.harden(both, data(), methods=[], expect="removal")
    assert kinds_in(calibrated) == {"filler", "backfill", "blend"}
    assert calibrated.conv1.filler_mean_degree == pytest.approx(data().num_edges / COUNT)
    again, _ = pytorch.fit_filler(calibrated, data(), local=True)
    assert kinds_in(again) == {"filler", "backfill"}
    torch.testing.assert_close(call(again, thinned(data())), call(both, thinned(data())))
    weaker, _ = pytorch.fit_backfill(both, data(), strength=0.0)
    filled, _ = pytorch.fit_filler(trained("SAGEConv"), data(), local=True)
    torch.testing.assert_close(call(weaker, thinned(data())), call(filled, thinned(data())))


def test_the_papers_filler_equals_the_jax_path_also_through_adj_t():
    model, params = jf.adapters.from_pyg(module := trained("GCNConv"))
    params, _ = jf.fit_filler(model, params, graph_of(data()))
    expected = np.asarray(predict(model, params, graph_of(thinned(data()))))
    for convert in (copy.copy, transforms.ToSparseTensor(layout=torch.sparse_csr)):
        result, _ = pytorch.fit_filler(module, convert(data()))
        toy.assert_close(call(result, convert(thinned(data()))).detach().numpy(), expected)


@pytest.mark.parametrize(("task", "width"), [("binary", 1), ("multilabel", 2), ("regression", 1)])
def test_the_task_comes_from_y_without_a_val_mask_and_equals_the_jax_path(task, width):
    module, given = for_task(task, width)
    del given.val_mask
    model, params = jf.adapters.from_pyg(module)
    params, _ = jf.fit_backfill(model, params, graph_of(given), task=task)
    result, report = pytorch.fit_backfill(module, given)
    assert report.task == task
    given.x[:20] *= 1.2  # some leave the range that the student has seen
    assert_equals_jax(result, model, params, thinned(given))


@pytest.mark.plumbing
def test_without_y_only_a_softmax_makes_outputs_classes_and_a_doubt_is_asked_about():
    unlabelled = Data(data().x, data().edge_index)
    for name, task in [
        ("SAGEConv", "regression"),
        ("softmax output", "multiclass"),
        ("OGB's SAGE", "multiclass"),
    ]:
        assert pytorch.fit_backfill(trained(name), unlabelled)[1].task == task
    for module, y in [
        (trained("SAGEConv"), data().y.float()),
        (zoo.ZOO["SAGEConv"](6, 16), data().y),
    ]:
        with pytest.raises(jf.InputError, match="Pass task="):
            pytorch.fit_backfill(module, Data(data().x, data().edge_index, y=y))


def test_probabilities_stay_probabilities():
    found = call(pytorch.harden(trained("softmax output"), data())[0], thinned(data()))
    torch.testing.assert_close(found.sum(1), torch.ones(COUNT))


def test_gradients_pass_through_the_repair():
    module, x = hardened("SAGEConv"), data().x.clone().requires_grad_()
    edges = thinned(data()).edge_index
    (found,) = torch.autograd.grad(module(x, edges)[:, 0].sum(), x)
    (exact,) = torch.autograd.grad(copy.deepcopy(module).double()(x.double(), edges)[:, 0].sum(), x)
    torch.testing.assert_close(found, exact, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("precision", [pytest.param("tf32", marks=pytest.mark.slow), "bfloat16"])
def test_an_accelerators_rounding_changes_no_fit_and_no_import(precision):
    expected = call(hardened("GCNConv"), thinned(data()))
    with rounded(precision):
        found = hardened.__wrapped__("GCNConv")
        jf.adapters.from_pyg(trained("GCNConv"))
    torch.testing.assert_close(call(found, thinned(data())), expected, atol=1e-3, rtol=1e-3)


def test_a_module_in_bfloat16_is_hardened():
    given = data().clone().apply(lambda x: x.bfloat16(), "x")
    module = copy.deepcopy(trained("GCNConv")).bfloat16()
    result = pytorch.fit_backfill(pytorch.fit_filler(module, given, local=True)[0], given)[0]
    found, expected = call(result, thinned(given)), call(hardened("GCNConv"), thinned(data()))
    assert found.dtype == torch.bfloat16
    assert (found.softmax(1) - expected.softmax(1)).abs().mean() < 0.01


@pytest.mark.plumbing
def test_refusals_name_the_cause():
    class Careless(zoo.Plain):
        def forward(self, x, edge_index):
            return super().forward(torch.nn.functional.dropout(x), edge_index), x

    module, careless = trained("GCNConv"), Careless(gnn.GCNConv, 6, 3)
    several = copy.copy(data()).update({"val_mask": torch.ones(COUNT, 2, dtype=torch.bool)})
    for message, arguments, options in [
        ("returns several things", (careless, data()), {}),
        ("edges unchanged", (module, data()), {"call": lambda m, d: m(d.x, d.edge_index + 0)}),
        (
            "change with the edges",
            (module, data()),
            {"call": lambda m, d: m(d.x + d.num_edges, d.edge_index)},
        ),
        ("outputs unchanged", (module, data()), {"call": lambda m, d: call(m, d).exp()}),
        ("several splits", (module, several), {}),
        ("Expected a PyG Data", (module, toy.path()), {}),
        ("Expected a torch", (module.state_dict(), data()), {}),
        ("must list", (module, data()), {"methods": ["buffer"]}),
        ("is for a HeteroData", (module, data()), {"node_type": "paper"}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            pytorch.harden(*arguments, **options)
    with pytest.raises(jf.FitError, match="random"):
        pytorch.fit_backfill(careless, data(), call=lambda m, d: call(m, d)[0])


def run(code):
    environment = {k: v for k, v in os.environ.items() if k != "XLA_PYTHON_CLIENT_PREALLOCATE"}
    options = {"capture_output": True, "text": True, "timeout": 300, "env": environment}
    return subprocess.run([sys.executable, "-c", code], **options)


@pytest.mark.slow
@pytest.mark.plumbing
def test_jax_starts_without_preallocation_and_no_setting_stays_changed():
    done = run("""import os, jax, torch
from jax.extend.backend import register_backend_factory
from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
from torch_geometric.data import Data
from torch_geometric.nn import GCN
# It is asked for its client when a GPU's plug-in would be, and reads the same options.
spy = lambda: print(generate_pjrt_gpu_plugin_options())
register_backend_factory("spy", spy, fail_quietly=True)
before = dict(os.environ)
from jax_filler.pytorch import fit_backfill
assert os.environ == before
fit_backfill(GCN(2, 2, 1), Data(torch.randn(30, 2), torch.randint(30, (2, 50))))
assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ""")
    assert done.returncode == 0, done.stderr
    assert "'preallocate': False" in done.stdout


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose the cores")
def test_a_call_to_the_host_with_large_arrays_ends_on_one_core():
    done = run("""import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np; from jax_filler.unstable import call_host
rows = jax.ShapeDtypeStruct((4000, 500), "float32")
twice = jax.jit(lambda x: call_host(lambda x: 2 * np.asarray(x), rows, x @ x[:500]))
assert twice(np.ones(rows.shape, "float32"))[0, 0] == 1000""")
    assert done.returncode == 0, done.stderr


def test_without_torch_the_import_says_what_to_install():
    done = run("import sys; sys.modules['torch'] = None; import jax_filler.pytorch")
    assert "pip install 'jax-filler[torch]'" in done.stderr


def test_a_module_on_another_device_than_jax_is_fitted_alike_through_the_host(monkeypatch):
    module, given = trained("GCNConv"), data()
    expected, _ = pytorch.fit_filler(module, given)
    monkeypatch.setattr("jax_filler.pytorch.fit.model.TorchModel._shares_memory", lambda _: False)
    found, _ = pytorch.fit_filler(module, given)
    torch.testing.assert_close(found.state_dict(), expected.state_dict())
