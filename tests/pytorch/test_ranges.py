import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE

from jax_filler import pytorch
from jax_filler.pytorch.repaired import equations
from tests.pytorch.made import data


class Squashed(torch.nn.Module):
    def __init__(self, width, is_softmax):
        super().__init__()
        self.sage, self.is_softmax = GraphSAGE(6, 8, 2, width), is_softmax

    def forward(self, x: torch.Tensor, edge_index: torch.Tensor):
        logits = 20 * self.sage(x, edge_index)
        return logits.softmax(1) if self.is_softmax else logits.sigmoid()


@pytest.mark.parametrize(
    ("width", "is_softmax", "task"),
    [
        (3, False, None),
        (1, False, None),
        (3, False, "multiclass"),
        (3, False, "regression"),
        (3, True, "regression"),
    ],
)
def test_probabilities_stay_probabilities(width, is_softmax, task):
    torch.manual_seed(0)
    module, x, edges = Squashed(width, is_softmax).eval(), data().x, data().edge_index
    hardened, _ = pytorch.fit_backfill(module, Data(x, edges), task=task)
    request = x, edges[:, ::9]
    found = hardened(*request)
    assert 0 <= found.min() < found.max() <= 1
    assert not found.allclose(module(*request), atol=0.05)
    assert not is_softmax or found.sum(1).allclose(torch.ones(len(x)))
    if width > 1 and task is not None:
        exported = torch.export.export(hardened, request).module()
        for served in (torch.jit.script(hardened), exported):
            torch.testing.assert_close(served(*request), found)


@pytest.mark.parametrize("squash", ["softmax", "sigmoid", "fractions"])
def test_outputs_that_no_repair_changes_come_back(squash):
    given = torch.tensor([[0.9, 0.8, 0.1], [0.0, 0.2, 0.1]])
    given = 3 * given - 1 if squash == "fractions" else given  # which only looked bounded
    found = equations.as_given(equations.as_outputs(given, squash), given, squash)
    torch.testing.assert_close(found, given)
