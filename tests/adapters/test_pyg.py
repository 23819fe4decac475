import functools

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.adapters import from_pyg, graph_from_pyg
from tests import toy

from_weights = functools.partial(from_pyg, activation="relu")
torch = pytest.importorskip("torch")
gnn = pytest.importorskip("torch_geometric.nn")
Data, Batch = (getattr(pytest.importorskip("torch_geometric.data"), n) for n in ("Data", "Batch"))
torch.set_num_threads(1)  # Its threads spin while they wait, which is slow on a busy machine.
Linear, ReLU, Sequential = torch.nn.Linear, torch.nn.ReLU, torch.nn.Sequential


Ogb = pytest.importorskip("benchmarks.pyg_zoo").Ogb


class Net(torch.nn.Module):
    def __init__(self, *convs, **named):
        super().__init__()
        for name, conv in (named or {f"conv{i}": c for i, c in enumerate(convs, 1)}).items():
            self.add_module(name, conv)

    def forward(self, x, edge_index):
        *hidden, last = self.children()
        for conv in hidden:
            x = torch.nn.functional.dropout(conv(x, edge_index).relu(), 0.5, self.training)
        return last(x, edge_index)


def as_data(graph):
    ends = np.stack([graph.senders, graph.receivers]).astype(np.int64)
    return Data(x=torch.tensor(graph.nodes), edge_index=torch.tensor(ends))


def randomised(net):
    """No bias stays zero and no statistic stays one."""
    torch.manual_seed(0)
    for name, values in net.state_dict().items():
        if values.is_floating_point():
            values.uniform_(0.5 if "running_var" in name else -1, 1)
    return net.eval()


def own_logits(net, data):
    return net(data.x, data.edge_index).detach().numpy()


def gin(*layers):
    return gnn.GINConv(Sequential(*layers), train_eps=True)


NETS = {
    "gcn": lambda: Net(gnn.GCNConv(5, 4), gnn.GCNConv(4, 3, bias=False)),
    "sage": lambda: Net(gnn.SAGEConv(5, 4), gnn.SAGEConv(4, 3, root_weight=False)),
    "gat": lambda: Net(
        gnn.GATConv(5, 2, heads=2, residual=True, negative_slope=0.1),
        gnn.GATConv(4, 3, heads=3, concat=False, negative_slope=0.1),
    ),
    "gin of unequal widths": lambda: Net(
        gin(Linear(5, 6), torch.nn.BatchNorm1d(6), ReLU(), Linear(6, 4)),
        gin(Linear(4, 4), ReLU(), Linear(4, 3)),
    ),
    "gat with ELU and BatchNorm": lambda: gnn.GAT(
        5, 4, 2, 3, heads=2, act="elu", norm="batch_norm"
    ),
    "gin with BatchNorm": lambda: gnn.GIN(5, 4, 2, 3, norm="batch_norm"),
    "OGB's GCN": lambda: Ogb(functools.partial(gnn.GCNConv, cached=True), 5, 3),
    "OGB's SAGE": lambda: Ogb(gnn.SAGEConv, 5, 3),
    "PyG's own GIN": lambda: gnn.GIN(5, 4, num_layers=2, out_channels=3),
}


@pytest.mark.parametrize("make", NETS.values(), ids=NETS)
def test_logits_equal_pygs(make, graph):
    net, data = randomised(make()), as_data(graph)
    model, params = from_pyg(net)
    logits = jax.jit(model.apply)(params, jf.prepare(graph_from_pyg(data)))
    logits = jax.nn.log_softmax(logits) if isinstance(net, Ogb) else logits
    np.testing.assert_allclose(logits, own_logits(net, data), atol=1e-4)


def test_given_loops_count_in_blocks_and_in_a_predictor(graph):
    net, data = randomised(NETS["sage"]()), as_data(graph)
    (model, params), given = from_pyg(net), graph_from_pyg(data)
    in_blocks = jf.in_blocks(model, given, max_slots=20).apply(params, given)
    for found in (in_blocks, jf.Predictor(model, params, given).predict(np.arange(16))):
        np.testing.assert_allclose(found, own_logits(net, data), atol=1e-4)


def test_weights_and_adj_t():
    from torch_geometric.transforms import ToSparseTensor

    net, data = randomised(gnn.GCN(6, 4, 2, 3)), as_data(toy.random_graph(directed=True))
    data.edge_weight = 3 * torch.rand(data.num_edges)
    expected, (model, params) = net(data.x, data.edge_index, data.edge_weight), from_pyg(net)
    for own in (data, ToSparseTensor(layout=torch.sparse_csr)(data)):
        found = model.apply(params, jf.prepare(graph_from_pyg(own), weights=True))
        np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


def test_weights_alone_need_their_activation_also_under_pyg_1s_names():
    state = randomised(gnn.GCN(5, 4, 2, 3, norm="batch_norm")).state_dict()
    with pytest.raises(jf.InputError, match=r"`activation`.*GCNConv.*BatchNorm straight"):
        from_pyg(state)
    today = from_weights(state)
    older = {key.replace(".lin.", "."): v.T if ".lin." in key else v for key, v in state.items()}
    assert_same(from_weights(older), today)


def assert_same(first, second):
    assert first[0] == second[0]
    jax.tree.map(np.testing.assert_array_equal, first[1], second[1])


def test_safetensors_file_of_more_than_ten_layers(tmp_path):
    from safetensors.torch import save_file

    net = randomised(Net(*(gnn.GCNConv(4, 4) for _ in range(11))))
    save_file(net.state_dict(), tmp_path / "net.safetensors")
    model, params = from_weights(tmp_path / "net.safetensors", dropout=0.1)
    assert model == jf.models.GCN(hidden=(4,) * 10, num_classes=4, dropout=0.1, counts_loops=True)
    for position, conv in enumerate(net.children()):
        kernel = params["params"][f"layer_{position}"]["kernel"]
        np.testing.assert_array_equal(kernel, conv.lin.weight.detach().T)


def test_older_gat_keys():
    state = randomised(Net(gnn.GATConv(5, 2, heads=2), gnn.GATConv(4, 3))).state_dict()
    older = {
        key.replace(".lin.", name): values
        for key, values in state.items()
        for name in (".lin_src.", ".lin_dst.")
    }
    assert_same(from_weights(older), from_weights(state))
    names = {"lin_src": "lin_l", "lin_dst": "lin_r", "att_src": "att_l", "att_dst": "att_r"}
    oldest = {".".join(names.get(p, p) for p in key.split(".")): v for key, v in older.items()}
    assert_same(from_weights(oldest), from_weights(state))
    with pytest.raises(jf.InputError, match="bipartite"):
        from_weights(older | {"conv1.lin_dst.weight": torch.ones(4, 5)})


def test_order_comes_from_widths_or_is_asked_for():
    widths = {"start": (5, 4), "middle": (4, 4), "end": (4, 3)}
    convs = {name: gnn.GCNConv(*pair) for name, pair in widths.items()}
    state = dict(sorted(Net(**convs).state_dict().items()))
    assert_same(from_weights(state), from_pyg(Net(*convs.values())))
    state = Net(**convs, extra=gnn.GCNConv(4, 4)).state_dict()
    with pytest.raises(jf.InputError, match="In which order"):
        from_weights(state)
    assert from_weights(state, layers=["start", "extra", "middle", "end"])[0].hidden == (4, 4, 4)
    with pytest.raises(jf.InputError, match="'end' gives 3 features, but 'extra' takes 4"):
        from_weights(state, layers=["start", "middle", "end", "extra"])


REFUSED = {
    "no place for 'norms.0": lambda: gnn.GCN(5, 4, 2, norm="layer_norm"),
    "does more than stack.*harden": lambda: randomised(
        gnn.GCN(5, 4, 2, norm="batch_norm", act_first=True)
    ),
    "outputs differ": lambda: gnn.GraphSAGE(5, 4, 2, act="softplus"),
    "no place for 'lin.weight', 'lin.bias'": lambda: Net(conv=gnn.GCNConv(5, 4), lin=Linear(4, 3)),
    "no place for 'conv1.lin.weight'": lambda: Net(gnn.SAGEConv(5, 4, project=True)),
    "no place for 'conv1.att_edge'": lambda: Net(gnn.GATConv(5, 4, edge_dim=2)),
    "no place for 'conv1.att'": lambda: Net(gnn.GATv2Conv(5, 4)),
    "have no GCNConv": lambda: Net(gnn.GraphConv(5, 4)),
    "layers of one kind": lambda: Net(gnn.GCNConv(5, 4), gnn.SAGEConv(4, 3)),
    "'conv1' concatenates them": lambda: Net(gnn.GATConv(5, 4, heads=2)),
    "but 'conv1' does not": lambda: Net(gnn.GATConv(5, 4, 2, concat=False), gnn.GATConv(4, 3)),
    "several heads and no bias": lambda: Net(gnn.GATConv(5, 4, heads=2, bias=False)),
    "ReLU between each two": lambda: Net(gin(Linear(5, 4), Linear(4, 3))),
    "aggr='max'": lambda: Net(gnn.SAGEConv(5, 4, aggr="max")),
    "improved=True": lambda: Net(gnn.GCNConv(5, 4, improved=True)),
    "add_self_loops=False": lambda: Net(gnn.GATConv(5, 4, add_self_loops=False)),
    "is a SGConv": lambda: Net(gnn.SGConv(5, 4, bias=False)),
    "has a Tanh": lambda: Net(gin(Linear(5, 4), torch.nn.Tanh(), Linear(4, 3))),
    "not a tensor": lambda: {"model": Net(gnn.GCNConv(5, 4)).state_dict()},
    "is a pickle": lambda: "weights.pt",
    "No such file": lambda: "absent.safetensors",
}


@pytest.mark.parametrize(("message", "make"), REFUSED.items(), ids=REFUSED)
def test_what_cannot_be_represented_is_refused(message, make):
    with pytest.raises(jf.InputError, match=message):
        from_pyg(make())


def test_check_catches_what_weights_do_not_record(graph):
    net, data = randomised(NETS["gcn"]()), as_data(graph)
    check = graph_from_pyg(data), net(data.x, data.edge_index).log_softmax(dim=1)
    from_pyg(net.state_dict(), check=check)
    with torch.autocast("cpu", torch.bfloat16):  # as an accelerator rounds
        rounded = net(data.x, data.edge_index)
    from_pyg(net.state_dict(), check=(check[0], rounded))
    with pytest.raises(jf.InputError, match="differ from PyG's"):
        from_pyg(net.state_dict(), activation="tanh", check=check)


def test_graphs_keep_edge_data_and_batches(graph):
    data = as_data(graph)
    data.edge_attr = torch.rand(data.num_edges, 2)
    empty = Data(x=torch.ones(2, 5), edge_index=data.edge_index[:, :0], edge_attr=torch.ones(0, 2))
    converted = graph_from_pyg(Batch.from_data_list([data, empty, data]))
    assert converted.n_node.tolist() == [16, 2, 16]
    assert converted.n_edge.tolist() == [data.num_edges, 0, data.num_edges]
    np.testing.assert_array_equal(converted.senders[data.num_edges :], data.edge_index[0] + 18)
    np.testing.assert_array_equal(converted.edges[data.num_edges :], data.edge_attr)

    data.x, data.edge_weight = data.x.to_sparse(), torch.ones(data.num_edges)
    np.testing.assert_array_equal(graph_from_pyg(data).nodes, graph.nodes)
    assert graph_from_pyg(data).edges.keys() == {"edge_attr", "edge_weight"}
    data.edge_index[1, 0] = 2**32 + 1
    with pytest.raises(jf.InputError, match=r"receivers\[0\] is 4294967297"):
        graph_from_pyg(data)
    with pytest.raises(jf.InputError, match="with `x`"):
        graph_from_pyg(Data(edge_index=data.edge_index))


def test_model_trained_on_cora_gives_the_same_logits_and_gains_from_filler(cora):
    torch.manual_seed(0)
    data, labels = as_data(cora.graph), torch.tensor(cora.labels).long()
    train, test = torch.tensor(cora.split.train), cora.split.test
    net = Net(gnn.GCNConv(1433, 16), gnn.GCNConv(16, 7))
    optimiser = torch.optim.Adam(net.parameters(), lr=0.01, weight_decay=5e-4)
    for _ in range(50):
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(net(data.x, data.edge_index)[train], labels[train])
        loss.backward()
        optimiser.step()

    model, params = from_weights(net.eval().state_dict())
    graph, apply = jf.prepare(graph_from_pyg(data)), jax.jit(model.apply)
    np.testing.assert_allclose(apply(params, graph), own_logits(net, data), atol=1e-4)

    hardened, _ = jf.fit_filler(model, params, graph)
    before, after = (
        np.mean(
            np.argmax(np.asarray(apply(p, graph.without_edges())), 1) == cora.labels, where=test
        )
        for p in (params, hardened)
    )
    assert after > before + 0.02
