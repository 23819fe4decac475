"""The models of the collection through the ways of copying, saving and exporting."""

import copy
import functools
import io
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from jax_filler import pytorch
from jax_filler.support.pyg_modules import call_by_signature as call
from jax_filler.support.pyg_modules import private_copy
from tests.pytorch import made, serve_alone

# Exporters warn of much in PyG's layers.
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.plumbing]
# The last export. The ONNX exporter begins by making the same one, so it can be spared that.
PROGRAMS = {}


def request_of(name, count):
    """The arguments of `forward` for a thin graph of this size. Models of pairs get some."""
    given = (
        made.typed(count)
        if name in ("recommender", *made.zoo.TYPED_ZOO)
        else made.data(count=count)
    )
    given, pairs = made.thinned(given, 3), torch.arange(count // 3 * 2).view(2, -1)
    if name == "forward(data)":
        return (given,)
    if name == "edge attributes":
        return given.x, given.edge_index, given.edge_attr
    plain = (
        (given.x_dict, given.edge_index_dict)
        if hasattr(given, "node_types")
        else (given.x, given.edge_index)
    )
    return (
        (*plain, pairs)
        if name in ("recommender", "forward of pairs", "encode and decode")
        else plain
    )


def fresh(request):
    return copy.deepcopy(request)  # a model may write to it


class Service(nn.Module):
    """As one deploys a link model that has no `forward`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, edge_index: Tensor, pairs: Tensor) -> Tensor:
        return self.model.decode(self.model.encode(x, edge_index), pairs)


def served(name, module):
    return Service(module).eval() if name == "encode and decode" else module


def through_file(save, load):
    file = io.BytesIO()
    save(file)
    return load(io.BytesIO(file.getvalue()))


def by_script(module, request):
    return through_file(functools.partial(torch.jit.save, torch.jit.script(module)), torch.jit.load)


def by_trace(module, request):
    traced = torch.jit.trace(module, request, strict=False, check_trace=False)
    return through_file(functools.partial(torch.jit.save, traced), torch.jit.load)


def by_compile(module, request):
    torch.compiler.reset()
    compiled = torch.compile(module, backend="eager", fullgraph=True, dynamic=True)
    compiled(*request)
    return compiled


def growing(request):
    """The axis of nodes, edges or pairs of each tensor."""
    return pytree.tree_map(lambda tensor: int(not tensor.is_floating_point()), request)


def dynamic(request):
    return pytree.tree_map(lambda axis: {axis: torch.export.Dim.DYNAMIC}, growing(request))


def by_export(module, request):
    PROGRAMS.clear()
    PROGRAMS[module] = torch.export.export(module, request, dynamic_shapes=dynamic(request))
    return PROGRAMS[module].module()


def in_onnxruntime(model, names):
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    used = {found.name for found in session.get_inputs()}

    def run(*request):
        feeds = {
            n: t.numpy()
            for n, t in zip(names, pytree.tree_leaves(request), strict=True)
            if n in used
        }
        return [torch.tensor(array) for array in session.run(None, feeds)]

    return run


def input_names(request):
    return [f"input_{k}" for k in range(len(pytree.tree_leaves(request)))]


def by_onnx(module, request):
    pytest.importorskip("onnxscript")
    names = input_names(request)
    options = {"dynamic_shapes": dynamic(request), "input_names": names, "verbose": False}
    is_direct = module not in PROGRAMS or module is made.blended(QUICK[0])
    given = module if is_direct else PROGRAMS.pop(module)
    program = torch.onnx.export(given, request, dynamo=True, optimize=False, **options)
    return in_onnxruntime(program.model_proto.SerializeToString(), names)


def by_traced_onnx(module, request):
    pytest.importorskip("onnx")
    names, file = input_names(request), io.BytesIO()
    axes = {
        n: {a: f"{n}_size"}
        for n, a in zip(names, pytree.tree_leaves(growing(request)), strict=True)
    }
    options = {"input_names": names, "dynamic_axes": axes, "opset_version": 18}
    torch.onnx.export(module, (*request, {}), file, dynamo=False, **options)
    return in_onnxruntime(file.getvalue(), names)


def in_type(dtype):
    def way(module, request):
        module = copy.deepcopy(module).to(dtype)
        if not isinstance(request[0], Tensor | dict):
            return lambda data: module(data.apply(lambda x: x.to(dtype), "x"))
        cast = functools.partial(
            pytree.tree_map, lambda t: t.to(dtype) if t.is_floating_point() else t
        )
        return lambda *request: module(*cast(request))

    return way


COPIES = {
    "copy.deepcopy": lambda module, _: copy.deepcopy(module),
    "pickle": lambda module, _: pickle.loads(pickle.dumps(module)),
    "torch.save": lambda module, _: through_file(
        functools.partial(torch.save, module), functools.partial(torch.load, weights_only=False)
    ),
    ".to(torch.float64)": in_type(torch.float64),
    ".half()": in_type(torch.float16),
}
EXPORTS = {
    "torch.jit.script": by_script,
    "torch.jit.trace": by_trace,
    "torch.compile": by_compile,
    "torch.export.export": by_export,
    "torch.onnx.export": by_onnx,
    "torch.onnx.export(dynamo=False)": by_traced_onnx,
}
QUICK = ("SAGEConv",)
EVERY_WAY = (*QUICK, "to_hetero SAGE", "forward of pairs")
# The models that do not take a way even before they are hardened.
ORIGINAL_FAILS = {
    *(
        (name, "torch.jit.script")
        for name in (
            "GCNConv",
            "OGB's GCN",
            "Sequential",
            "to_hetero SAGE",
            "HeteroConv",
            "forward of pairs",
            "GAE",
        )
    ),
    ("to_hetero SAGE", "torch.jit.trace"),
    ("HGT", "torch.jit.trace"),
    ("forward(data)", "torch.export.export"),
    ("max aggregation", "torch.onnx.export(dynamo=False)"),
}


def check(way, name, module, tolerance=1e-4):
    """The deployed module serves a graph of another size, as the module itself does."""
    module = served(name, module)
    deployed, request = way(module, fresh(request_of(name, 200))), request_of(name, 150)
    with torch.no_grad():
        expected, found = (pytree.tree_leaves(m(*fresh(request))) for m in (module, deployed))
    for left, right in zip(found, expected, strict=True):
        assert (left.float() - right).abs().max() <= tolerance * right.abs().max()


def cases(ways):
    """Every way for a few unlike models, and for each other model two ways, which take turns."""
    ways, slow = (
        list(ways),
        {name: [] if name in QUICK else [pytest.mark.slow] for name in made.ALL},
    )
    return [
        pytest.param(name, way, marks=slow[name])
        for place, name in enumerate(made.ALL)
        for turn, way in enumerate(ways)
        if name in EVERY_WAY or (turn - place) % len(ways) in (0, len(ways) // 2)
    ]


@pytest.mark.parametrize(("name", "way"), cases(COPIES | EXPORTS))
def test_it_deploys_wherever_its_original_does(name, way):
    deploy, tolerance = (COPIES | EXPORTS)[way], 2e-2 if way == ".half()" else 1e-4
    if (name, way) in ORIGINAL_FAILS:
        assert fails(deploy, name, tolerance)
    else:
        check(deploy, name, (made.blended if name in EVERY_WAY else made.hardened)(name), tolerance)


def fails(deploy, name, tolerance):
    try:
        check(deploy, name, private_copy(made.trained(name)), tolerance)
    except Exception:
        return True
    return False


@pytest.mark.parametrize(("name", "way"), cases(["restore"]))
def test_a_state_dict_restores_what_the_repair_changed(name, way):
    def restored(module, request):
        file = safetensors.torch.save(made.hardened(name).state_dict())
        return served(name, pytorch.restore(made.untrained(name), safetensors.torch.load(file)))

    check(restored, name, made.hardened(name), 0)
    with pytest.raises(AssertionError):
        check(
            lambda *_: served(name, private_copy(made.trained(name))),
            name,
            made.hardened(name),
            3e-2,
        )


def test_the_manual_lists_each_way():
    page = (Path(__file__).parents[2] / "docs/reference/pytorch.md").read_text("utf-8")
    table = page[page.index("## Deploying") :].split("\n## ")[0]
    listed = {
        way
        for row in re.findall(r"^\| (`.*?) \|", table, re.M)
        for way in re.findall("`(.*?)`", row)
    }
    assert listed == {*COPIES, *EXPORTS, "restore"}


@pytest.mark.slow
def test_inductor_compiles_it_whole():
    def compiled(module, request):
        return torch.compile(module, fullgraph=True, dynamic=True)

    check(compiled, "SAGEConv", made.blended("SAGEConv"))


@pytest.mark.parametrize(("task", "width"), [("binary", 1), ("multilabel", 2), ("regression", 1)])
@pytest.mark.parametrize("way", ["torch.jit.script", "torch.onnx.export(dynamo=False)"])
def test_each_task_and_sparse_features_export(task, width, way):
    check(EXPORTS[way], "SAGEConv", for_task(task, width))


@functools.cache
def for_task(task, width):
    return pytorch.harden(*made.for_task(task, width), expect="removal", max_loss_points=1e3)[0]


def test_half_precision_keeps_a_node_without_features_and_a_narrow_column_finite():
    given, module = made.data(True), copy.deepcopy(for_task("multilabel", 2)).half()
    assert module(0 * given.x.half(), given.edge_index).isfinite().all()
    given = made.data().clone()
    given.x[:, 0] *= 1e-6  # whose scale is beyond float16
    module, _ = pytorch.fit_backfill(made.trained("SAGEConv"), given)
    assert module.half()(given.x.half(), given.edge_index).isfinite().all()


def test_a_script_refuses_an_exported_method_that_skips_the_repair():
    class Exported(made.zoo.Plain):
        def forward(self, x: Tensor, edge_index: Tensor) -> tuple[Tensor, Tensor]:
            return x, self.conv2(self.embed(x, edge_index), edge_index)

        @torch.jit.export
        def embed(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return self.conv1(x, edge_index).relu()

        @torch.jit.export
        def classes(self, x: Tensor, edge_index: Tensor) -> Tensor:
            return self.forward(x, edge_index)[1].argmax(1)

    given = made.data()
    module, _ = pytorch.fit_backfill(
        Exported(gnn.SAGEConv, 6, 3), given, call=lambda m, d: call(m, d)[1]
    )
    scripted, request = torch.jit.script(module), (given.x, given.edge_index[:, :9])
    torch.testing.assert_close(scripted(*request), module(*request))
    assert scripted.classes(*request).equal(module.classes(*request))
    with pytest.raises(torch.jit.Error, match="skip this hardened module's repair"):
        scripted.embed(*request)


def test_a_module_that_refers_to_itself_is_copied():
    module, given = copy.deepcopy(made.trained("SAGEConv")), made.thinned(made.data())
    module.describe, module.conv1.parents = module.extra_repr, [module]
    hardened, _ = pytorch.fit_backfill(module, made.data())
    for way in ("copy.deepcopy", "pickle"):
        assert call(COPIES[way](hardened, None), given).equal(call(hardened, given))


def test_a_script_reads_a_sparse_adjacency():
    given, module = made.thinned(made.data()), made.blended("SAGEConv")
    adj_t = torch.sparse_coo_tensor(
        given.edge_index.flip(0), torch.ones(given.num_edges), (200, 200)
    )
    expected = module(given.x, given.edge_index)
    for runner in (module, torch.jit.script(module)):
        torch.testing.assert_close(runner(given.x, adj_t.to_sparse_csr()), expected)


def test_threads_do_not_share_a_repair():
    given, module = made.thinned(made.data()), copy.deepcopy(made.hardened("SAGEConv"))
    expected, both_inside, found = call(module, given), threading.Barrier(2, timeout=60), []
    module.conv2.register_forward_pre_hook(lambda *_: (both_inside.wait(), None)[1])
    threads = [threading.Thread(target=lambda: found.append(call(module, given))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.testing.assert_close(found, [expected, expected])


def test_loading_and_serving_import_torch_alone(tmp_path):
    serve_alone.write(tmp_path)
    hidden = ["jax", "jaxlib", "numpy", "scipy", "torch_geometric", "flax", "lazy_loader"]
    code = f"import runpy, sys; sys.modules.update(dict.fromkeys({hidden})); "
    code += f"runpy.run_path({serve_alone.__file__!r})['serve']({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])
