import copy
import functools
import inspect
import io
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.pyg_modules import call_by_signature as call
from tests import toy

torch = pytest.importorskip("torch")
pyg = pytest.importorskip("torch_geometric")
bridge = pytest.importorskip("jax_filler.pytorch")
zoo = pytest.importorskip("benchmarks.pyg_zoo")
torch.set_num_threads(1)
COUNT = 200
IMPORTED = ["GCNConv", "SAGEConv", "GINConv", "OGB's GCN", "OGB's SAGE", "models.GAT with ELU"]
IMPORTED += ["forward(data)", "models.GCN with BatchNorm"]


@functools.cache
def data(sparse=False):
    rng, nodes = np.random.default_rng(0), np.arange(COUNT)
    labels = nodes % 3
    ends = np.nonzero(np.tril(rng.random((COUNT, COUNT)) < 0.08 * (labels[:, None] == labels), -1))
    edges = torch.tensor(np.c_[ends, ends[::-1]])
    x = rng.normal(size=(COUNT, 6)) + np.eye(3, 6)[labels]
    x = x * (rng.random(x.shape) < 0.15) * [1, 1, 1, 1, 1, 100] if sparse else x
    return pyg.data.Data(
        x=torch.tensor(x).float(),
        edge_index=edges,
        edge_attr=torch.tensor(rng.random((edges.shape[1], 2))).float(),
        y=torch.tensor(labels),
        train_mask=torch.tensor(nodes < 60),
        val_mask=torch.tensor(nodes >= 160),
    )


def thinned(given):
    return given.edge_subgraph(torch.arange(given.num_edges) % 5 == 0)


@functools.cache
def trained(name):
    torch.manual_seed(0)
    return zoo.train(zoo.ZOO[name](6, 3), data(), call, 10)


@functools.cache
def with_both(name="SAGEConv"):
    """Both corrections, whatever validation nodes say of them."""
    with pytest.MonkeyPatch.context() as patch:
        both = (("filler-local", 1.0), ("backfill", 3.0))[name == "shared layer" :]
        patch.setattr("jax_filler.methods.harden.call.choose", lambda *_: (both, {}))
        for method, strength in both:
            repairs = sys.modules["jax_filler.methods.harden.repairs"].REPAIRS
            patch.setitem(repairs, method, repairs[method]._replace(strengths=(strength,)))
        return bridge.harden(trained(name), data(), expect="removal")


@pytest.mark.parametrize("name", zoo.ZOO)
def test_each_model_hardens_and_is_left_as_it_was(name):
    module = trained(name).train()
    before, given = copy.deepcopy(module.state_dict()), data().clone()
    hardened, report = with_both(name)
    assert module.training
    assert "forward" not in vars(module)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close(data().to_dict(), given.to_dict(), rtol=0, atol=0)
    assert inspect.signature(hardened.forward) == inspect.signature(module.forward)
    assert any("filler_kernel" in key for key in hardened.state_dict()) != (name == "shared layer")
    assert ("more than once" in "".join(report.notes)) == (name == "shared layer")
    assert not call(hardened, data()).allclose(call(module.eval(), data()))
    assert not call(hardened, thinned(data())).allclose(call(hardened, data()))  # no cache
    same, _ = bridge.harden(hardened, data(), methods=[], expect="removal")
    assert call(same, data()).equal(call(module, data()))


@pytest.mark.parametrize("name", IMPORTED)
def test_it_equals_the_jax_path(name):
    model, base = jf.adapters.from_pyg(trained(name).eval())
    graph, shifted = (jf.adapters.graph_from_pyg(own) for own in (data(), thinned(data())))
    params = jf.pin_mean_degree(jf.fit_filler(model, base, graph, local=True)[0], graph)
    student = jf.corrections_of(jf.fit_backfill(model, base, graph)[0], "backfill")
    expected = predict(model, jf.with_correction(params, "backfill", student), shifted)
    found = call(with_both(name)[0], thinned(data())).softmax(1).detach().numpy()
    toy.assert_close(found, np.asarray(jax.nn.softmax(expected)))


def test_the_papers_filler_equals_the_jax_path_also_through_adj_t():
    model, base = jf.adapters.from_pyg(module := trained("GCNConv").eval())
    params, _ = jf.fit_filler(model, base, jf.adapters.graph_from_pyg(data()))
    expected = np.asarray(predict(model, params, jf.adapters.graph_from_pyg(thinned(data()))))
    as_adj_t = pyg.transforms.ToSparseTensor(layout=torch.sparse_csr)
    for convert in (lambda own: own, as_adj_t):
        hardened, _ = bridge.fit_filler(module, convert(data()))
        toy.assert_close(call(hardened, convert(thinned(data()))).detach().numpy(), expected)


@pytest.mark.parametrize(("task", "width"), [("binary", 1), ("multilabel", 2), ("regression", 1)])
def test_other_tasks_and_sparse_features_equal_the_jax_path(task, width):
    torch.manual_seed(0)
    module, given = zoo.ZOO["SAGEConv"](6, width), data(sparse=True)
    model, base = jf.adapters.from_pyg(module)
    params, _ = jf.fit_backfill(model, base, jf.adapters.graph_from_pyg(given), task=task)
    expected = predict(model, params, jf.adapters.graph_from_pyg(thinned(given)))
    found = call(bridge.fit_backfill(module, given, task=task)[0], thinned(given))
    toy.assert_close(found.detach().numpy(), np.asarray(expected))


def test_probabilities_stay_probabilities():
    found = call(with_both("softmax output")[0], thinned(data()))
    torch.testing.assert_close(found.sum(1), torch.ones(COUNT))


def test_the_result_is_an_ordinary_module():
    (hardened, _), given, file = with_both(), thinned(data()), io.BytesIO()
    expected = call(hardened, given)
    torch.save(hardened.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    restored = bridge.restore(zoo.ZOO["SAGEConv"](6, 3), state)
    assert restored.forward(edge_index=given.edge_index, x=given.x).equal(expected)
    doubled = copy.deepcopy(hardened).to(torch.float64)
    torch.testing.assert_close(doubled(given.x.double(), given.edge_index).float(), expected)
    compiled = torch.compile(restored, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(given.x, given.edge_index), expected)
    with pytest.raises(jf.InputError, match="another architecture"):
        bridge.restore(zoo.ZOO["GCNConv"](6, 3), state)


def test_a_heterogeneous_graph_is_backfilled_on_the_predicted_type():
    given, nodes = pyg.data.HeteroData(), torch.arange(COUNT)
    given["tag"].x = torch.eye(9)
    given["paper"].update({key: data()[key] for key in ("x", "y", "train_mask", "val_mask")})
    given["tag", "on", "paper"].edge_index = torch.stack([nodes % 9, nodes])
    given["paper", "has", "tag"].edge_index = torch.stack([nodes, nodes % 9])
    torch.manual_seed(0)
    module = pyg.nn.to_hetero(pyg.nn.GraphSAGE((-1, -1), 16, 2, 3), given.metadata())
    zoo.train(module, data(), lambda own, _: call(own, given)["paper"], 20)
    _, report = bridge.harden(module, given)
    assert report.by_level[0.0].before > report.by_level[1.0].before
    assert "one type of nodes" in report.notes[0]
    hardened, _ = bridge.fit_backfill(module, given)
    assert not call(hardened, given)["paper"].allclose(call(module, given)["paper"])
    assert call(hardened, given)["tag"].equal(call(module, given)["tag"])


def test_a_loader_gives_what_one_pass_does():
    def loader(whole):
        for seeds in torch.arange(COUNT).split(64):
            near = pyg.utils.k_hop_subgraph(seeds, 2, whole.edge_index, num_nodes=COUNT)[0]
            batch = whole.subgraph(torch.cat([seeds, near[~torch.isin(near, seeds)]]))
            yield batch.update({"batch_size": len(seeds)})

    module = trained("SAGEConv")
    first, second = (bridge.fit_backfill(module, data(), loader=own)[0] for own in (loader, None))
    torch.testing.assert_close(call(first, data()), call(second, data()), atol=1e-4, rtol=0)
    with pytest.raises(jf.InputError, match="cover every node"):
        bridge.harden(module, data(), loader=lambda whole: [next(loader(whole))])


def test_refusals_name_the_cause():
    class Careless(zoo.Plain):
        def forward(self, x, edge_index):
            return super().forward(torch.nn.functional.dropout(x), edge_index), x

    module, careless = trained("GCNConv"), Careless(pyg.nn.GCNConv, 6, 3)
    several = copy.copy(data()).update({"val_mask": torch.ones(COUNT, 2, dtype=torch.bool)})
    for message, arguments, options in [
        ("returns several things", (careless, data()), {}),
        ("x unchanged", (module, data()), {"call": lambda m, d: m(2 * d.x, d.edge_index)}),
        ("outputs unchanged", (module, data()), {"call": lambda m, d: call(m, d).exp()}),
        ("several splits", (module, several), {}),
        ("Expected a PyG Data", (module, toy.path()), {}),
        ("Expected a torch", (module.state_dict(), data()), {}),
        ("must list", (module, data()), {"methods": ["buffer"]}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            bridge.harden(*arguments, **options)
    with pytest.raises(jf.FitError, match="random"):
        bridge.fit_backfill(careless, data(), call=lambda m, d: call(m, d)[0])


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="cannot choose the cores")
def test_a_call_to_the_host_with_large_arrays_ends_on_one_core():
    code = """import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, numpy as np; from jax_filler.unstable import call_host
rows = jax.ShapeDtypeStruct((4000, 500), "float32")
twice = jax.jit(lambda x: call_host(lambda x: 2 * np.asarray(x), rows, x @ x[:500]))
assert twice(np.ones(rows.shape, "float32"))[0, 0] == 1000"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_without_torch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import jax_filler.pytorch"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'jax-filler[torch]'" in done.stderr
