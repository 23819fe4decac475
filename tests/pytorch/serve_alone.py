"""A model in plain torch, hardened in one environment and served in another that has only torch.

Usage: python -m tests.pytorch.serve_alone write|serve FOLDER
"""

import sys
from pathlib import Path

import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 3)

    def forward(self, x, edge_index):
        return self.linear(x.index_add(0, edge_index[1], x[edge_index[0]]))


def write(folder):
    from torch_geometric.data import Data

    from jax_filler.pytorch import fit_backfill

    torch.manual_seed(0)
    module, data = Net(), Data(torch.randn(200, 6), torch.randint(200, (2, 600)))
    hardened, _ = fit_backfill(module, data, task="multiclass")
    request = data.x[:50], torch.randint(50, (2, 30))
    assert not hardened(*request).allclose(module(*request), atol=0.1)
    torch.save(hardened, Path(folder, "whole.pt"))
    torch.save((hardened.state_dict(), request, hardened(*request)), Path(folder, "state.pt"))


def serve(folder):
    from jax_filler.pytorch import restore

    state, request, expected = torch.load(Path(folder, "state.pt"), weights_only=True)
    whole = torch.load(Path(folder, "whole.pt"), weights_only=False)
    for module in (restore(Net(), state), whole, torch.jit.script(whole)):
        assert module(*request).allclose(expected, atol=1e-5)
    assert sys.modules.get("jax") is None


if __name__ == "__main__":
    {"write": write, "serve": serve}[sys.argv[1]](sys.argv[2])
