"""Each architecture beside PyTorch Geometric's layers, on the same weights."""

import numpy as np
import pytest

from jax_filler.core import predict
from tests import toy


@pytest.fixture(scope="module")
def pyg():
    return pytest.importorskip("torch_geometric.nn")


def as_pyg(pyg, name, weights, is_last):
    import torch

    if name == "gin":
        (width, inner), features = weights["kernel_0"].shape, len(weights["bias_1"])
        maps = torch.nn.Linear(width, inner), torch.nn.ReLU(), torch.nn.Linear(inner, features)
        layer = pyg.GINConv(torch.nn.Sequential(*maps), train_eps=True)
        names = {"eps": "epsilon", "nn.0.weight": "kernel_0", "nn.2.weight": "kernel_1"}
        names |= {"nn.0.bias": "bias_0", "nn.2.bias": "bias_1"}
    elif name == "sage":
        layer = pyg.SAGEConv(*weights["kernel"].shape)
        names = {"lin_l.weight": "kernel", "lin_l.bias": "bias", "lin_r.weight": "self_kernel"}
    elif name == "gat":
        heads, features = weights["sender_attention"].shape
        layer = pyg.GATConv(len(weights["kernel"]), features, heads=heads, concat=not is_last)
        names = {"lin.weight": "kernel", "bias": "bias"}
        names |= {"att_src": "sender_attention", "att_dst": "receiver_attention"}
    elif name == "sgc":
        layer = pyg.SGConv(*weights["kernel"].shape, K=2, bias=False)
        names = {"lin.weight": "kernel"}
    else:
        layer = pyg.GCNConv(*weights["kernel"].shape)
        names = {"lin.weight": "kernel", "bias": "bias"}

    def converted(theirs, like):
        array = np.asarray(weights[names[theirs]])
        return torch.tensor(array.T if theirs.endswith("weight") else array).reshape(like.shape)

    layer.load_state_dict({key: converted(key, like) for key, like in layer.state_dict().items()})
    return layer.eval()


@pytest.mark.parametrize("directed", [False, True])
@pytest.mark.parametrize("name", toy.FIVE)
def test_logits_equal_pygs(pyg, name, directed):
    import torch

    model, graph = toy.FIVE[name], toy.random_graph(directed=directed)
    layers = toy.random_params(model)["params"]
    if name == "sgc":
        # SGConv adds its bias after the last hop, and FILLER's definition of SGC has none.
        layers = {"layer_0": {**layers["layer_0"], "bias": np.zeros(toy.CLASSES, np.float32)}}

    h, edges = torch.tensor(graph.nodes), torch.tensor(np.stack([graph.senders, graph.receivers]))
    for position, weights in enumerate(layers.values(), 1):
        is_last = position == len(layers)
        h = as_pyg(pyg, name, weights, is_last)(h, edges)
        h = h if is_last else h.relu()
    toy.assert_close(predict(model, {"params": layers}, graph), h.detach().numpy())
