"""A screened module gives what its original does without the edges that JAX's screen lists."""

import copy
import functools

import jax
import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as transforms
from torch import Tensor
from torch_geometric.data import Data

import jax_filler as jf
from jax_filler import pytorch
from jax_filler.support.pyg_modules import call_by_signature as call
from jax_filler.support.pyg_modules import private_copy
from tests import toy
from tests.pytorch import made
from tests.pytorch import test_deploy as deploy

pytestmark = pytest.mark.filterwarnings("ignore")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def clear(count=made.COUNT):
    """With features that tell the classes well."""
    given = made.data(count=count).clone()
    given.x = given.x + 2 * torch.eye(3, 6)[given.y]
    return given


def graph_of(given):
    return toy.graph_of(*given.edge_index.numpy(), given.x.numpy())


@functools.cache
def noisy(count=made.COUNT):
    plain = jf.add_edges(graph_of(clear(count)), 1, key=jax.random.key(3)).to_graphs_tuple()
    edges = torch.tensor(np.stack([np.r_[plain.senders, 0], np.r_[plain.receivers, 0]])).long()
    attributes = torch.rand(edges.shape[1], 2, generator=torch.Generator().manual_seed(0))
    return Data(clear(count).x, edges, attributes, clear(count).y)


@functools.cache
def cleaned(count=made.COUNT):
    params, _ = jf.fit_screen(None, {}, graph_of(clear()), backfill=0)
    suspects, given = jf.suspect_edges(params, graph_of(noisy(count))), noisy(count)
    assert len(suspects.positions) > given.num_edges / 5
    return given.edge_subgraph(torch.tensor(~np.isin(range(given.num_edges), suspects.positions)))


@functools.cache
def screened(name):
    task = "link" if name == "GAE" else None
    return pytorch.fit_screen(made.trained(name), clear(), backfill=0, task=task)[0]


@pytest.mark.parametrize(
    "name",
    ["edge attributes", *map(slow, ["forward(data)", "cached SGConv", "Sequential", "GAE"])],
)
def test_it_runs_without_the_suspect_edges(name):
    given, original = noisy().clone(), private_copy(made.trained(name))
    module = pytorch.restore(made.untrained(name), screened(name).state_dict())
    if name == "GAE":
        module, original = module.encoder, original.encoder
    torch.testing.assert_close(call(module, given), call(original, cleaned()))
    torch.testing.assert_close(call(module, clear()), call(original, clear()))
    assert given.edge_index.equal(noisy().edge_index)
    assert call(module, given.edge_subgraph(torch.arange(0))).isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_a_sparse_adjacency_gives_the_report_and_the_outputs_of_an_edge_index(layout):
    def sparse(given):
        given = given.clone()
        del given.edge_attr
        return transforms.ToSparseTensor(layout=layout)(given)

    options = {"expect": "noise", "methods": ["screen"], "max_loss_points": 5}
    (first, expected), (second, found) = (
        pytorch.harden(made.trained("OGB's SAGE"), given, **options)
        for given in (clear(), sparse(clear()))
    )
    assert found.candidates.keys() == expected.candidates.keys()
    toy.assert_close(found.candidates, expected.candidates)
    toy.assert_close(call(second, sparse(noisy())).detach(), call(first, noisy()).detach())
    torch.testing.assert_close(
        *(call(screened("OGB's SAGE"), g) for g in (sparse(noisy()), noisy()))
    )


@pytest.mark.slow
def test_harden_rehearses_wrong_edges_and_backfill_counts_those_that_stay():
    torch.manual_seed(0)
    module = made.zoo.train(made.untrained("GCNConv"), clear(), call, 5)
    hardened, report = pytorch.harden(module, clear(), expect=["noise", "removal"])
    estimate = report.by_shift["noise"][1.0]
    scores = [(call(m, noisy()).argmax(1) == clear().y).float().mean() for m in (module, hardened)]
    assert scores == pytest.approx([estimate.before, estimate.after], abs=0.07)
    both, _ = pytorch.fit_screen(module, clear())
    alone, _ = pytorch.fit_backfill(module, clear(), strength=1)
    torch.testing.assert_close(call(both, noisy()), call(alone, cleaned()))
    kept, _ = pytorch.fit_screen(alone, clear(), backfill=9)
    torch.testing.assert_close(call(kept, noisy()), call(both, noisy()))


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = gnn.GraphConv(6, 8), gnn.SAGEConv(8, 3)

    def forward(self, x: Tensor, edge_index: Tensor, edge_weight: Tensor | None = None) -> Tensor:
        return self.second(self.first(x, edge_index, edge_weight).relu(), edge_index)


@functools.cache
def weighted():
    torch.manual_seed(0)
    return (module := Weighted().eval()), pytorch.fit_screen(module, clear(), backfill=0)[0]


@pytest.mark.slow
@pytest.mark.plumbing
@pytest.mark.parametrize("way", [*deploy.EXPORTS, "pickle"])
def test_it_deploys_and_weights_that_the_fit_did_not_see_go_with_their_edges(way):
    def request(given):
        return given.x, given.edge_index, given.edge_attr[:, 0].contiguous()

    original, module = weighted()
    deployed = (deploy.EXPORTS | deploy.COPIES)[way](copy.deepcopy(module), request(clear()))
    with torch.no_grad():
        (found,) = torch.utils._pytree.tree_leaves(deployed(*request(noisy(150))))
        torch.testing.assert_close(found, original(*request(cleaned(150))), atol=1e-4, rtol=1e-4)


def test_what_it_cannot_screen_is_refused():
    weighted = transforms.GCNNorm()(Data(clear().x, clear().edge_index))
    with pytest.raises(jf.InputError, match="normalised beforehand"):
        pytorch.fit_screen(gnn.GCNConv(6, 3, normalize=False), weighted)
    with pytest.raises(jf.InputError, match="one type of nodes"):
        pytorch.harden(made.untrained("HGT"), made.typed(), expect="noise")
