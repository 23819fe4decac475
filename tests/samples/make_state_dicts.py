"""Writes `state-dict-VERSION-*.safetensors` with the jax_filler that is installed: hardened
PyTorch modules, each with an input and its output under `sample.`. Usage: FOLDER VERSION [NAMES].

Those named `2-released` are as the release of version 2 wrote them; `2` came before its landmarks.
The one named `blend` has a screen and `harden`'s defaults, and is also written whole, as
`pickle-VERSION.pt`.
"""

import sys

import safetensors.torch
import torch
import torch_geometric.nn as gnn
from torch_geometric.data import Data, HeteroData

RELATIONS = [("tag", "on", "paper"), ("paper", "cites", "paper"), ("paper", "has", "tag")]


class Probabilities(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gnn = gnn.GCN(2, 4, 2, 3)

    def forward(self, data):
        return self.gnn(data.x, data.edge_index).softmax(1), data.x


MODULES = {
    "both": lambda: gnn.GraphSAGE(2, 4, 2, 3),
    "filler": lambda: gnn.GAT(2, 4, 2, 3),
    "blend": lambda: gnn.GraphSAGE(2, 4, 1, 3),
    "softmax": Probabilities,
    "multilabel": lambda: gnn.GraphSAGE(2, 4, 2, 3),
    "types": lambda: gnn.to_hetero(gnn.GraphSAGE(2, 4, 2, 1), (["paper", "tag"], RELATIONS)),
}


def as_data(name, x, edges):
    if name != "types":
        return Data(x, edges)
    data = HeteroData(paper={"x": x}, tag={"x": -x})
    for k, relation in enumerate(RELATIONS):
        data[relation].edge_index = edges[:, k::3]
    return data


def outputs(name, module, data):
    if name == "types":
        return module(data.x_dict, data.edge_index_dict)["paper"]
    return module(data)[0] if name == "softmax" else module(data.x, data.edge_index)


def main(folder, version, *names):
    from jax_filler import pytorch

    torch.manual_seed(0)
    for name in names or MODULES:
        module, x, edges = MODULES[name]().eval(), torch.randn(60, 2), torch.randint(60, (2, 150))
        if name in ("softmax", "multilabel"):  # sparse, in unequal units
            x = x * (torch.rand(60, 2) < 0.15) * torch.tensor([1, 1000])
            for weight in module.parameters():
                weight.data /= 10
        if name == "blend":  # Edges join like nodes, so that a screen can tell the others.
            x, edges = x + 4 * torch.eye(3, 2).repeat(20, 1), edges // 3 * 3 + edges[0] % 3
        data = as_data(name, x, edges)
        options = {
            "softmax": {"call": lambda module, data: module(data)[0], "task": "multiclass"},
            "multilabel": {"task": "multilabel"},
            "types": {"node_type": "paper", "task": "regression"},
        }.get(name, {"task": "multiclass"})
        if name == "filler":
            hardened = pytorch.fit_filler(module, data)[0]
        elif name == "blend":
            hardened = pytorch.fit_screen(module, data, backfill=0, **options)[0]
            hardened = pytorch.fit_filler(hardened, data, local=True)[0]
            data.y, data.val_mask = torch.arange(60) % 3, torch.arange(60) > 19
            data.train_mask = ~data.val_mask
            hardened = pytorch.harden(hardened, data, expect="removal", max_loss_points=100)[0]
            torch.save(hardened, f"{folder}/pickle-{version}.pt")
            edges = torch.cat([torch.randint(60, (2, 20)), edges], 1)
        else:
            hardened = pytorch.fit_backfill(module, data, **options)[0]
        if name == "both":
            hardened = pytorch.fit_filler(hardened, data, local=True)[0]
            data.y, data.val_mask = torch.arange(60) % 3, torch.arange(60) > 9
            hardened = pytorch.harden(hardened, data, methods=[], max_loss_points=100)[0]
        few = edges[:, :40]
        found = outputs(name, hardened, as_data(name, x, few))
        assert not found.allclose(outputs(name, module, as_data(name, x, few)), atol=1e-3), name
        sample = {"sample.x": x, "sample.edges": few, "sample.outputs": found}
        tensors = {k: v.detach().contiguous() for k, v in (hardened.state_dict() | sample).items()}
        safetensors.torch.save_file(tensors, f"{folder}/state-dict-{version}-{name}.safetensors")


if __name__ == "__main__":
    main(*sys.argv[1:])
