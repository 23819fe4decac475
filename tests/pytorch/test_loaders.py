"""`loader=`. PyG's samplers need pyg-lib or torch-sparse, which `tools/check_loaders.sh` brings."""

import itertools
import os

import pytest
import torch
import torch_geometric.nn as gnn
import torch_geometric.transforms as transforms
import torch_geometric.typing as has
from torch_geometric.loader import LinkNeighborLoader, NeighborLoader
from torch_geometric.utils import k_hop_subgraph

import jax_filler as jf
from jax_filler import pytorch
from jax_filler.support.pyg_modules import call_by_signature as call
from tests.pytorch import made
from tests.pytorch.made import COUNT, RATES, data, thinned, trained

ALL = [-1, -1]
needs_samplers = pytest.mark.skipif(
    not (has.WITH_PYG_LIB or has.WITH_TORCH_SPARSE or os.environ.get("REQUIRE_PYG_SAMPLERS")),
    reason="needs pyg-lib or torch-sparse",
)


def assert_as_in_one_pass(module, given, loader, **options):
    """With all neighbours in each batch, the choice, the scores and the result are the same."""
    options |= {"methods": ["backfill"], "expect": "removal"}
    (first, found), (second, expected) = (
        pytorch.harden(module, given, loader=batches, **options) for batches in (loader, None)
    )
    if not isinstance(found, dict):
        found, expected = {None: found}, {None: expected}
    for name, report in found.items():
        assert report.chosen == expected[name].chosen
        assert len(report.candidates) > 1
        for candidate, scores in expected[name].candidates.items():
            assert report.candidates[candidate] == pytest.approx(scores, abs=1e-3)
    request = thinned(given)
    # The blend's solver stops within 0.002 standard errors, and a weight's is at most 7.
    torch.testing.assert_close(call(first, request), call(second, request), atol=0.014, rtol=0)


def test_any_loader_that_puts_its_seeds_first_will_do():
    def loader(whole):
        for seeds in torch.arange(COUNT).split(100):
            near = k_hop_subgraph(seeds, 2, whole.edge_index, num_nodes=COUNT)[0]
            batch = whole.subgraph(torch.cat([seeds, near[~torch.isin(near, seeds)]]))
            yield batch.update({"batch_size": len(seeds)})

    assert_as_in_one_pass(trained("SAGEConv"), data(), loader)
    with pytest.raises(jf.InputError, match="cover every node"):
        pytorch.harden(trained("SAGEConv"), data(), loader=lambda whole: [next(loader(whole))])


@needs_samplers
def test_neighbor_loader():
    assert_as_in_one_pass(
        trained("SAGEConv"), data(), lambda d: NeighborLoader(d, ALL, batch_size=64, shuffle=True)
    )


@needs_samplers
def test_neighbor_loader_on_each_type():
    def loader(whole):
        return itertools.chain.from_iterable(
            NeighborLoader(whole, ALL, input_nodes=name, batch_size=64) for name in whole.node_types
        )

    assert_as_in_one_pass(trained("to_hetero SAGE"), made.typed(), loader)


@needs_samplers
def test_link_neighbor_loader():
    def loader(whole):
        labels = {"edge_label_index": whole.edge_label_index, "edge_label": whole.edge_label}
        return LinkNeighborLoader(whole, [-1] * 3, batch_size=64, **labels)  # a GCN reads degrees

    assert_as_in_one_pass(trained("forward of pairs"), made.link_split()[1], loader)


@needs_samplers
def test_link_neighbor_loader_between_two_types():
    def loader(whole):
        pairs = RATES, whole[RATES].edge_label_index
        return LinkNeighborLoader(whole, ALL, edge_label_index=pairs, batch_size=64)

    assert_as_in_one_pass(trained("recommender"), made.typed_link_split()[1], loader)


@needs_samplers
def test_layer_wise_inference_and_a_served_batch_give_what_one_pass_does():
    def inference(module, given):
        return module.inference(NeighborLoader(given, [-1], batch_size=64))

    def loader(given):
        return NeighborLoader(given, ALL, batch_size=64)

    torch.manual_seed(0)
    module, request = gnn.GraphSAGE(6, 8, 2, 3), thinned(data(), 2)
    with pytest.raises(jf.InputError, match="skip this hardened module's repair"):
        inference(pytorch.fit_backfill(module, data())[0], request)
    filled, _ = pytorch.fit_filler(module, data(), local=True)
    pinned, _ = pytorch.harden(filled, data(), methods=[], expect="removal", call=[call, inference])
    result, _ = pytorch.fit_backfill(pinned, data(), call=[call, inference], loader=loader)
    torch.testing.assert_close(inference(result, request), call(result, request))
    torch.testing.assert_close(
        call(result, next(iter(loader(request))))[:64], call(result, request)[:64]
    )


@needs_samplers
def test_torch_sparses_adjacency_is_read_also_by_a_script():
    convert, module = transforms.ToSparseTensor(), trained("models.GCN with BatchNorm")
    filled, _ = pytorch.fit_filler(module, convert(data()), local=True)
    result, _ = pytorch.fit_backfill(filled, convert(data()))
    expected = call(made.hardened("models.GCN with BatchNorm"), thinned(data()))
    for served in (result, torch.jit.script(result)):
        found = served(data().x, convert(thinned(data())).adj_t)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
