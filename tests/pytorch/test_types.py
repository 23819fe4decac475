"""Heterogeneous models."""

import copy

import pytest
import torch

import jax_filler as jf
from benchmarks import pyg_zoo as zoo
from jax_filler import pytorch
from jax_filler.support.pyg_modules import call_by_signature as call
from tests.pytorch.made import hardened, thinned, trained, typed

CITES = ("paper", "cites", "paper")
MODELS = [pytest.param(n, marks=[pytest.mark.slow] * (n != "HAN")) for n in zoo.TYPED_ZOO]
# Two fits differ by rounding, which a student's small ridge magnifies.
REFITTED = {"atol": 3e-4, "rtol": 0}


@pytest.mark.parametrize("name", MODELS)
def test_one_call_hardens_each_labelled_type_and_reports_what_it_then_gets(name):
    given, module = typed().clone(), copy.deepcopy(trained(name))
    for key, weight in module.named_parameters():
        if ".lin_r." in key:  # A SAGE layer's own state would leave a repair little to gain.
            weight.data.zero_()
    options = {"expect": "removal", "methods": ["backfill", "filler-local"], "max_loss_points": 10}
    result, reports = pytorch.harden(module, given, **options)
    torch.testing.assert_close(given.to_dict(), typed().to_dict(), rtol=0, atol=0)
    alone = given.edge_subgraph(dict.fromkeys(given.edge_types, torch.arange(0)))
    assert list(reports) == ["tag", "paper"]
    for node_type, report in reports.items():
        nodes, row = given[node_type], report.by_level[1.0]
        assert "FILLER needs one type of nodes." in report.notes
        # The blend's own score is from weights that were fitted without each node.
        for model, told, slack in ((module, row.before, 1e-6), (result, row.after, 0.1)):
            right = (call(model, alone)[node_type].argmax(1) == nodes.y)[nodes.val_mask]
            assert float(right.float().mean()) == pytest.approx(told, abs=slack)
        assert row.after > row.before + 0.2
        before, after = report.reliability[1.0]
        assert after.log_loss < before.log_loss


def test_a_types_degree_counts_each_relation_into_it_and_no_other_type_changes():
    module, given = trained("to_hetero SAGE"), thinned(typed(), 2)
    result, _ = pytorch.fit_backfill(module, typed(), node_type="paper", task="regression")
    before, after = call(module, given), call(result, given)
    student = call(result, given.edge_subgraph(dict.fromkeys(given.edge_types, torch.arange(0))))
    into = torch.cat([given[CITES].edge_index[1], given["tag", "on", "paper"].edge_index[1]])
    share = 3 / (3 + into.bincount(minlength=200)[:, None])
    torch.testing.assert_close(after["paper"], before["paper"].lerp(student["paper"], share))
    assert after["tag"].equal(before["tag"])


def test_a_second_type_keeps_the_first():
    module, given = trained("to_hetero SAGE"), thinned(typed())
    first, _ = pytorch.fit_backfill(module, typed(), node_type="paper")
    second, _ = pytorch.fit_backfill(first, typed(), node_type="tag")
    torch.testing.assert_close(
        call(second, given), call(hardened("to_hetero SAGE"), given), **REFITTED
    )
    assert call(second, given)["paper"].equal(call(first, given)["paper"])
    assert not call(second, given)["tag"].allclose(call(first, given)["tag"])


def test_a_request_may_lack_a_relation_or_a_types_output():
    result, edges = hardened("HeteroConv"), typed().edge_index_dict
    fewer = {key: value for key, value in edges.items() if key != CITES}
    found = result(typed().x_dict, fewer)
    plain = trained("HeteroConv")(typed().x_dict, fewer)["paper"].softmax(1)
    student = result(typed().x_dict, {k: v[:, :0] for k, v in edges.items()})["paper"].softmax(1)
    share = 3 / (3 + edges["tag", "on", "paper"][1].bincount()[:, None])
    torch.testing.assert_close(found["paper"].softmax(1), plain.lerp(student, share))
    assert list(result(typed().x_dict, {CITES: edges[CITES]})) == ["paper"]


def test_a_forward_of_the_data_leaves_a_request_without_a_relation_as_it_is():
    class OnData(zoo.Relational):
        def forward(self, data):
            return super().forward(data.x_dict, data.edge_index_dict)["paper"]

    module = copy.deepcopy(trained("HeteroConv"))
    module.__class__, request = OnData, copy.copy(typed())
    with pytest.raises(jf.InputError, match="gives one output"):
        pytorch.fit_backfill(module, typed())
    result, _ = pytorch.fit_backfill(module, typed(), node_type="paper")
    del request[CITES]
    torch.testing.assert_close(
        result(request), call(hardened("HeteroConv"), request)["paper"], **REFITTED
    )
    assert CITES not in request.edge_types


@pytest.mark.plumbing
def test_refusals_name_the_cause():
    module, only_papers = trained("HeteroConv"), lambda m, d: {"paper": call(m, d)["paper"]}
    for message, options in [
        ("one of tag, paper", {"node_type": "author"}),
        ("row for each 'tag' node", {"node_type": "tag", "call": only_papers}),
        ("labels into `y`", {"node_type": ["tag", "paper"], "labels": typed()["tag"].y}),
    ]:
        with pytest.raises(jf.InputError, match=message):
            pytorch.harden(module, typed(), **options)
    with pytest.raises(jf.InputError, match="one type of nodes"):
        pytorch.fit_filler(module, typed())
