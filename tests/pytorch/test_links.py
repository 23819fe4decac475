"""Link models are repaired at their embeddings, and scored through their decoders."""

import copy

import numpy as np
import pytest
import torch
import torch_geometric.nn as gnn
from sklearn.metrics import roc_auc_score, root_mean_squared_error
from torch import nn

import jax_filler as jf
from benchmarks import pyg_zoo as zoo
from jax_filler import pytorch
from jax_filler.support.pyg_modules import call_by_signature as call
from tests.pytorch.made import RATES, hardened, link_split, trained, typed, typed_link_split

QUICK = "encode and decode"
MODELS = [pytest.param(name, marks=[pytest.mark.slow] * (name != QUICK)) for name in zoo.LINK_ZOO]


def without_edges(given):
    given = copy.copy(given)
    for store in given.edge_stores:
        store.edge_index = store.edge_index[:, :0]
    return given


def assert_reported(report, before, after, given, score):
    for level, graph in ((0.0, given), (1.0, without_edges(given))):
        row, found = report.by_level[level], [call(m, graph).detach() for m in (before, after)]
        assert row.before == pytest.approx(score(found[0]), abs=2e-3)
        # The blend's own score is from weights that were fitted without each pair.
        assert row.after == pytest.approx(score(found[1]), rel=0.05)


@pytest.mark.parametrize("name", MODELS)
def test_the_reports_scores_are_those_of_the_models_own_decoder(name):
    module, given = trained(name), link_split()[1]
    result, report = pytorch.harden(module, given, expect="removal")
    assert (report.task, report.metric.name, report.used_labels) == ("link", "roc-auc", True)
    assert report.chosen
    assert_reported(report, module, result, given, lambda s: roc_auc_score(given.edge_label, s))


def test_an_autoencoder_is_repaired_through_each_of_its_doors():
    module, x, edges = hardened("GAE"), link_split()[1].x, torch.zeros(2, 0, dtype=torch.long)
    z = module.encode(x, edges)
    assert not z.allclose(trained("GAE").encode(x, edges), atol=0.01)
    assert z.equal(module(x, edges))
    assert z.equal(module.encoder(x, edges))


@pytest.mark.parametrize("options", [{"split_labels": True}, {"neg_sampling_ratio": 0.0}])
def test_other_forms_of_labelled_pairs_give_a_like_score(options):
    module, settings = trained("GAE"), {"methods": [], "expect": "removal"}
    expected = pytorch.harden(module, link_split()[1], **settings)[1].by_level[0.0].before
    found = pytorch.harden(module, link_split(**options)[1], **settings)[1].by_level[0.0].before
    assert found == pytest.approx(expected, abs=1e-6 if "split_labels" in options else 0.1)


def test_plain_embeddings_are_scored_by_their_dot_product_or_by_given_pairs():
    encoder, given = trained("GAE").encoder, link_split()[1]
    settings = {"methods": [], "expect": "removal"}
    z, pairs = call(encoder, given).detach(), given.edge_label_index
    expected = roc_auc_score(given.edge_label, (z[pairs[0]] * z[pairs[1]]).sum(1))
    assert pytorch.harden(encoder, given, **settings)[1].by_level[0.0].before == pytest.approx(
        expected
    )
    true = pairs[:, given.edge_label == 1].T.numpy()
    split = jf.Split(*(np.full(len(true), part == 1) for part in range(3)))
    _, report = pytorch.harden(encoder, given, true, split, task="link", metric="mrr", **settings)
    assert 0.05 < report.by_level[0.0].before < 1


def test_a_recommender_gets_cold_users_and_cold_items_and_ratings_are_scored_as_values():
    module, given = trained("recommender"), typed_link_split()[1].clone()
    ratings = given[RATES].edge_label = (3 * given[RATES].edge_label - 1).long()
    result, reports = pytorch.harden(module, given, expect="removal", metric="rmse")
    assert list(reports) == ["paper", "tag"]
    papers, _ = pytorch.harden(module, given, expect="removal", metric="rmse", node_type="paper")
    for report, before, after in (
        (reports["paper"], module, papers),
        (reports["tag"], papers, result),
    ):
        assert_reported(report, before, after, given, lambda s: root_mean_squared_error(ratings, s))
    kernels = [key for key in hardened("recommender").state_dict() if key.endswith("_kernel")]
    assert kernels == ["encoder.backfill_paper_kernel", "encoder.backfill_tag_kernel"]


class WithEmbeddings(nn.Module):
    """Its network is given projections and learnt rows, and its two ends differ in width."""

    def __init__(self):
        super().__init__()
        self.papers, self.tags = nn.Linear(6, 8), nn.Embedding(150, 8)
        widths = {"paper": 4, "tag": 5}
        convs = {key: gnn.SAGEConv(8, widths[key[2]]) for key in typed().edge_types}
        self.gnn, self.scorer = gnn.HeteroConv(convs), nn.Bilinear(4, 5, 1)

    def forward(self, data):
        inputs = {"paper": self.papers(data["paper"].x), "tag": self.tags.weight * 1}
        z, pairs = self.gnn(inputs, data.edge_index_dict), data[RATES].edge_label_index
        return self.scorer(z["paper"][pairs[0]], z["tag"][pairs[1]])[:, 0]


def test_an_encoder_inside_forward_is_repaired_from_what_it_is_given():
    torch.manual_seed(0)
    module, given = WithEmbeddings().eval(), typed_link_split()[1]
    result, reports = pytorch.fit_backfill(module, given)
    assert [result.gnn.backfill_paper_bias.shape, result.gnn.backfill_tag_bias.shape] == [
        (4,),
        (5,),
    ]
    gaps = [(m(without_edges(given)) - module(given)).norm() for m in (module, result)]
    assert gaps[1] < 0.9 * gaps[0]
    assert reports["paper"].task == "link"


@pytest.mark.plumbing
def test_refusals_name_the_cause():
    class Inline(zoo.EncodeDecode):
        def forward(self, x, edge_index, edge_label_index):
            return self.decode(self.conv2(self.conv1(x, edge_index), edge_index), edge_label_index)

    module, (training, validation) = trained(QUICK), link_split()
    for message, arguments in [
        ("training pairs", (module, training)),
        ("needs a submodule or a method", (Inline(6), validation)),
        ("into the data's `edge_label_index`", (module, validation, [[0, 1]])),
    ]:
        with pytest.raises(jf.InputError, match=message):
            pytorch.harden(*arguments)
