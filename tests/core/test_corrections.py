import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.core import (
    corrections_of,
    list_sites,
    predict,
    run_layers,
    uncorrected,
    with_correction,
)
from jax_filler.models import GCN, MLP, SGC
from tests import dense_reference as dense
from tests import toy

PLAIN = toy.random_graph(directed=True)


def corrected(model, local=False):
    """With a random FILLER correction and a random buffer."""
    params, graph = toy.random_params(model), jf.prepare(PLAIN)
    rng, fillers, buffers = np.random.default_rng(1), {}, {}
    scale = {"exponent": np.float32(1.5)} | ({"degree_weight": np.float32(0.4)} if local else {})

    def random(*shape):
        return np.float32(rng.normal(0, 0.3, shape))

    for site in list_sites(model, params, graph):
        kernels = [random(width, site.width) for width in site.input_widths]
        buffers[site.name] = {f"kernel_{i}": kernel for i, kernel in enumerate(kernels)}
        buffers[site.name]["bias"] = random(site.width)
        fillers[site.name] = {"kernel": random(*kernels[-1].shape), **scale}
    return with_correction(with_correction(params, "filler", fillers), "buffer", buffers)


@pytest.mark.parametrize(
    ("model", "local"),
    [
        (toy.FIVE["gcn"], False),
        (toy.FIVE["sage"], False),  # folded into the layer's own skip
        (toy.FIVE["sage"], True),
        (SGC((8,), 3, separate_linear=True), True),
    ],
)
def test_both_corrections_equal_the_dense_formulas(model, local):
    params = corrected(model, local)
    graph = jf.prepare(PLAIN, sparse_features=True)
    expected = dense.forward(model, params, toy.adjacency(PLAIN), PLAIN.nodes)
    toy.assert_close(predict(model, params, graph), expected)


def test_a_kind_is_replaced_or_removed_without_touching_the_rest():
    model = toy.FIVE["gcn"]
    params, arrays = corrected(model), {"layer_0": {"kernel": np.ones((6, 8))}}
    replaced = with_correction(params, "filler", arrays)
    toy.assert_same(corrections_of(replaced, "filler"), arrays)
    toy.assert_same(*(jf.without_correction(each, "filler") for each in (replaced, params)))
    toy.assert_same(params, corrected(model))

    one_by_one = jf.without_correction(jf.without_correction(params, "buffer"), "filler")
    toy.assert_same(one_by_one, toy.random_params(model))
    toy.assert_same(jf.without_correction(params), toy.random_params(model))


def test_an_unknown_kind_is_an_error_and_not_skipped():
    model = toy.FIVE["gcn"]
    params = {**toy.random_params(model), "corrections": {"layer_0": {"bufer": {}}}}
    with pytest.raises(jf.InputError, match="Did you mean 'buffer'"):
        predict(model, params, PLAIN)
    with pytest.raises(jf.InputError, match="Unknown kind of correction"):
        jf.without_correction(params, "all")


def test_sites_are_the_layers_that_read_the_graph():
    def sites(model):
        return list_sites(model, toy.random_params(model), jf.prepare(PLAIN))

    assert sites(GCN((8,), 3)) == (("layer_0", (6,), 8, True), ("layer_1", (6, 8), 3, False))
    assert [site.name for site in sites(SGC((), 3, separate_linear=True))] == ["layer_1"]
    with pytest.raises(jf.InputError, match="No layer of MLP reads the graph"):
        sites(MLP((8,), 3))


def test_a_hook_sees_inputs_before_dropout_and_the_layers_give_the_same_logits():
    model, key = GCN((8,), 3, input_dropout=0.5), jax.random.key(0)

    @jax.jit
    def run(params, graph):
        seen = []

        def hook(site):
            seen.append((site.h, z := uncorrected(site)))
            return z

        logits = model.forward(params, graph, hook, key)
        return seen, logits, run_layers(model.layers(params, key), graph, uncorrected)

    ((features, z), (hidden, _)), logits, by_layers = run(
        toy.random_params(model), jf.prepare(PLAIN)
    )
    toy.assert_same(features, PLAIN.nodes)
    toy.assert_same(hidden, np.maximum(z, 0))
    toy.assert_close(by_layers, logits)


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: jf.in_blocks(model, PLAIN)])
def test_corrections_of_another_model_are_errors_and_not_skipped(wrap):
    model = toy.FIVE["sage"]
    base = toy.random_params(model)
    deeper, wider = (corrected(GCN(hidden, 3))["corrections"] for hidden in ((8, 3), (1,)))
    for corrections, message in [
        (deeper, "correction for 'layer_2', but this model's sites are layer_0, layer_1"),
        (wider, "does not fit a site from width 6 to 8"),
        ({"layer_0": {"filler": {"kernel": np.zeros((6, 8))}}}, r"holds kernel \[6, 8\], which"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            predict(wrap(model), {**base, "corrections": corrections}, PLAIN)
    with pytest.raises(jf.InputError, match="correction for 'layer_2'"):
        jf.filler_step(model, {**base, "corrections": deeper}, PLAIN)


def test_a_kinds_name_is_not_taken_over_and_it_describes_itself():
    with pytest.raises(jf.InputError, match="The name 'filler' belongs to"):
        jf.register_kind(type("Mine", (jf.Kind,), {"name": "filler"}))
    lines = jf.describe_corrections(corrected(GCN((), 3), local=True)).splitlines()
    assert lines == ["layer_0: filler-local", "layer_0: Aggregation Buffer"]


def test_flaxs_own_way_to_pass_a_dropout_key_turns_dropout_on():
    model = toy.FIVE["gcn"]

    @jax.jit
    def logits(seed):
        rngs = None if seed is None else {"dropout": jax.random.key(seed)}
        return model.apply(toy.random_params(model), PLAIN, rngs=rngs)

    toy.assert_same(logits(0), logits(0))
    assert min(np.abs(logits(0) - logits(other)).max() for other in (1, None)) > 0.01


def test_the_buffers_loss_passes_no_gradient_to_another_correction():
    model = toy.FIVE["gcn"]

    def loss(corrections):
        params = {**toy.random_params(model), "corrections": corrections}
        return jf.buffer_loss(
            model,
            params,
            PLAIN,
            np.ones(len(PLAIN.nodes), bool),
            task="multiclass",
            key=jax.random.key(0),
        )[0]

    gradient = {"corrections": jax.jit(jax.grad(loss))(corrected(model)["corrections"])}
    assert all(leaf.any() for leaf in jax.tree.leaves(corrections_of(gradient, "buffer")))
    assert not any(arrays["kernel"].any() for arrays in corrections_of(gradient, "filler").values())
