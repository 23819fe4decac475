"""The bridge reads a model as it is written, and no way into it skips the repair."""

import copy

import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as transforms
from torch_geometric.data import Data
from torch_geometric.utils import degree

import jax_filler as jf
from benchmarks import pyg_zoo as zoo
from jax_filler import pytorch
from jax_filler.pytorch.fit.data import GivenData
from jax_filler.support.pyg_modules import call_by_signature as call
from tests.pytorch.made import COUNT, data, hardened, thinned, trained

NO_EDGES = torch.zeros(2, 0, dtype=torch.long)


def with_both(module, given, **options):
    filled, _ = pytorch.fit_filler(module, given, local=True, **options)
    return pytorch.fit_backfill(filled, given, **options)[0]


def like_sage(kind, conv=gnn.SAGEConv):
    module = kind(conv, 6, 3).eval()
    module.load_state_dict(trained("SAGEConv").state_dict())
    return module


class Flipping(zoo.Plain):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index.flip(0))


def test_a_network_that_is_written_for_the_other_direction_is_repaired_alike():
    edges = data().edge_index[:, data().edge_index[0] < data().edge_index[1]]
    forwards, backwards = (Data(data().x, e, y=data().y) for e in (edges, edges.flip(0)))
    expected = call(with_both(trained("SAGEConv"), forwards), thinned(forwards, 2))
    by_flow = like_sage(zoo.Plain, lambda *widths: gnn.SAGEConv(*widths, flow="target_to_source"))
    for module in (by_flow, like_sage(Flipping)):
        found = call(with_both(module, backwards), thinned(backwards, 2))
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


def test_where_layers_listen_both_ways_a_node_that_only_sends_is_not_taken_for_isolated():
    module = zoo.Plain(lambda *widths: gnn.DirGNNConv(gnn.SAGEConv(*widths)), 6, 3).eval()
    result, _ = pytorch.fit_backfill(module, data(), task="regression", strength=1.0)
    star = torch.stack([torch.zeros(99, dtype=torch.long), torch.arange(1, 100)])
    student = result(data().x, NO_EDGES)[0]
    expected = 0.99 * module(data().x, star)[0] + 0.01 * student
    torch.testing.assert_close(result(data().x, star)[0], expected)


class Overwriting(zoo.Plain):
    def forward(self, data):
        data.x = self.conv1(data.x.mul_(2).div_(2), data.edge_index).relu()
        data.x = self.conv2(data.x, data.edge_index)
        data.edge_index.zero_()
        return data.x


def test_a_forward_that_writes_to_its_data_is_repaired_alike_and_harms_nothing():
    given = data().clone()
    result = with_both(like_sage(Overwriting), given)
    with pytest.raises(jf.InputError):
        pytorch.harden(like_sage(Overwriting), given, task="binary")
    torch.testing.assert_close(given.to_dict(), data().to_dict(), rtol=0, atol=0)
    expected = call(hardened("SAGEConv"), thinned(given))
    torch.testing.assert_close(result(thinned(given).clone()), expected, atol=1e-3, rtol=1e-3)


def by_receiver(given):
    weights = given.get("edge_weight", torch.ones(given.num_edges))
    sums = torch.zeros(COUNT).index_add(0, given.edge_index[1], weights)
    return copy.copy(given).update({"edge_weight": weights / sums[given.edge_index[1]]})


def as_adj_t(given):
    return transforms.ToSparseTensor(layout=torch.sparse_csr)(transforms.GCNNorm()(given))


@pytest.mark.parametrize(
    ("normalise", "is_weighted"),
    [
        *((rule, flag) for rule in (transforms.GCNNorm(), by_receiver) for flag in (False, True)),
        (transforms.GCNNorm(add_self_loops=False), False),
        (as_adj_t, True),
    ],
)
def test_weights_that_were_normalised_beforehand_are_normalised_anew(normalise, is_weighted):
    raw = Data(data().x, data().edge_index)
    if is_weighted:
        raw.edge_weight = data().edge_attr[:, 0] + 0.1
    source, layer = GivenData(normalise(raw), None, None, False), gnn.GCNConv(6, 3, normalize=False)

    def kept(edges):
        senders, receivers, _ = jf.support.pyg_modules.ends_of(edges)
        return (senders == receivers) | ((senders + receivers) % 4 == 0)

    found = source.shifted({key: kept(edges) for key, edges in source.edges.items()})
    expected = normalise(raw.edge_subgraph(kept(raw.edge_index)))
    torch.testing.assert_close(call(layer, found), call(layer, expected))


def test_other_weights_for_a_layer_that_does_not_normalise_need_their_transform():
    def weigh(given):
        given = transforms.AddSelfLoops()(given)
        given.edge_weight = (1 + degree(given.edge_index[1])[given.edge_index[1]]).log() ** -2
        return given

    torch.manual_seed(0)
    raw = Data(**{k: v for k, v in data().to_dict().items() if k != "edge_attr"})
    module = zoo.train(gnn.GCN(6, 16, 2, 3, normalize=False), weigh(raw), call, 10)
    with pytest.raises(jf.InputError, match="`transform` that makes the weights"):
        pytorch.harden(module, weigh(raw))
    with pytest.raises(jf.InputError, match="which nodes are linked"):
        pytorch.harden(module, raw, transform=transforms.TwoHop())
    _, report = pytorch.harden(module, raw, transform=weigh, methods=["backfill"], expect="removal")
    alone = call(module, weigh(Data(raw.x, NO_EDGES)))
    right = (alone.argmax(1) == raw.y)[raw.val_mask].float().mean()
    assert report.by_level[1.0].before == pytest.approx(float(right))


class Served(zoo.Plain):
    def forward(self, x, edge_index):
        return self.logits(x, edge_index).log_softmax(1)

    def logits(self, x, edge_index):
        return self.conv2(self.encode(x, edge_index), edge_index)

    def encode(self, x, edge_index):
        return self.conv1(x, edge_index).relu()

    @torch.no_grad()
    def inference(self, edge_index, features):
        return self.conv2(self.conv1(features, edge_index).relu(), edge_index).softmax(1)

    def classes(self, x, edge_index):
        return self(x, edge_index).argmax(1)


def test_each_way_in_is_repaired_or_says_how_to_have_it_repaired():
    module, x, edges = like_sage(Served), data().x, thinned(data()).edge_index
    result, _ = pytorch.fit_backfill(module, data())
    assert result.classes(x, edges).equal(result(x, edges).argmax(1))
    for way in (result.logits, result.encode, result.conv1, result.conv1.forward):
        with pytest.raises(jf.InputError, match=r"skip this hardened module's repair.*call=\["):
            way(x, edges)
    calls = [
        call,
        lambda m, d: m.logits(d.x, d.edge_index),
        lambda m, d: m.inference(d.edge_index, d.x),
    ]
    everywhere = pytorch.restore(
        module, pytorch.fit_backfill(module, data(), call=calls)[0].state_dict()
    )
    expected = result(x, edges)
    torch.testing.assert_close(everywhere(x, edges), expected)  # once, though it calls `logits`
    torch.testing.assert_close(everywhere.logits(x, edges).log_softmax(1), expected)
    torch.testing.assert_close(everywhere.inference(features=x, edge_index=edges), expected.exp())
    with pytest.raises(jf.InputError, match="`encode` does not give the predictions"):
        pytorch.fit_backfill(module, data(), call=[call, lambda m, d: m.encode(d.x, d.edge_index)])


def test_filler_alone_is_in_the_layers_and_so_in_every_method():
    module, x, edges = like_sage(Served), data().x, thinned(data()).edge_index
    result, _ = pytorch.fit_filler(module, data(), local=True)
    torch.testing.assert_close(result.inference(edges, x), result(x, edges).exp())
    assert not result(x, edges).allclose(module(x, edges), atol=0.01)
    inside = edges[:, edges[1] < 50]  # as layer-wise inference calls a layer
    pinned, _ = pytorch.harden(result, Data(x, data().edge_index), methods=[])
    torch.testing.assert_close(pinned.conv1((x, x[:50]), inside), pinned.conv1(x, edges)[:50])
