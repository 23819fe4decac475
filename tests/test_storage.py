import json
import os
import re
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import pytest
import safetensors.numpy

import jax_filler as jf
from jax_filler.datasets import FeatureTransform
from jax_filler.heads import recorded_task, with_task
from jax_filler.storage import container

SAMPLES = Path(__file__).parent / "samples"
WEIGHTS = {"params": {"layer_0": {"kernel": np.arange(6, dtype=np.float32).reshape(2, 3)}}}
CORRECTIONS = {"a/b": {"filler": {"kernel": np.ones((2, 3), "f"), "new_setting": np.float32(2)}}}
HARDENED = WEIGHTS | {"corrections": CORRECTIONS}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def assert_same_tree(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert getattr(one, "dtype", type(one)) == getattr(other, "dtype", type(other))
        if isinstance(one, jax.Array) and jnp.issubdtype(one.dtype, jax.dtypes.prng_key):
            one, other = jax.random.key_data(one), jax.random.key_data(other)
        np.testing.assert_array_equal(one, other, strict=True)


@pytest.mark.parametrize("architecture", jf.models.ARCHITECTURES.values())
def test_everything_comes_back(path, architecture):
    model = architecture(hidden=[8, 16], num_classes=2, dropout=np.float32(0.25), skip=True)
    transform = FeatureTransform.fit("standardise", [[1, 2], [3, 7]])
    names = {"class_names": ("=A1", "007"), "feature_names": ("größe", 'a "b"\n')}
    jf.save(path, HARDENED, model=model, preprocessing=transform, **names)
    saved = jf.load(path)
    assert (saved.model, saved.preprocessing) == (model, transform)
    assert (saved.class_names, saved.feature_names) == tuple(names.values())
    assert_same_tree(saved.params, HARDENED)


@pytest.mark.parametrize("task", ["binary", "link"])
@pytest.mark.parametrize("correction_only", [False, True])
def test_the_task_travels_with_the_params(path, task, correction_only):
    jf.save(path, with_task(HARDENED, task), correction_only=correction_only)
    for template in (WEIGHTS, with_task(WEIGHTS, "multiclass")):
        saved = jf.load(path, **{"base" if correction_only else "like": template})
        assert saved.task == recorded_task(saved.params) == task
    with pytest.raises(jf.InputError, match=f"trained for the task '{task}'"):
        jf.save(path, with_task(HARDENED, task), task="regression")


def test_weights_named_task_are_no_record(path):
    tree = {"task": np.ones(2, "f"), "encoder": np.zeros(1, "f")}
    jf.save(path, tree, task="binary")
    assert_same_tree(jf.load(path).params, tree)


@pytest.mark.parametrize("task", jf.heads.HEADS)
@pytest.mark.parametrize("ending", ["", "-task-not-given"])
def test_files_of_version_2_get_a_record_of_their_task(task, ending):
    saved = jf.load(SAMPLES / f"models-2/{task}{ending}.safetensors")
    assert saved.task == recorded_task(saved.params) == task


def test_a_correction_of_version_2_fits_its_base():
    base = jf.load(SAMPLES / "models-2/regression.safetensors").params
    saved = jf.load(SAMPLES / "version-2-correction.safetensors", base=base)
    assert (saved.task, bool(jf.core.corrections_of(saved.params, "filler"))) == (
        "regression",
        True,
    )


def random_tree(rng, depth):
    if depth == 0:
        dtype = rng.choice(["float32", "float64", "int64", "uint8", "bool", "bfloat16"])
        return np.asarray(rng.integers(0, 99, rng.integers(0, 4, rng.integers(3)))).astype(dtype).T
    children = [random_tree(rng, rng.integers(depth)) for _ in range(rng.integers(4))]
    names = rng.permutation(["a", "a/b", "a%2Fb", "b", "", "~", "0", "__metadata__"]).tolist()
    forms = [
        dict(zip(names, children, strict=False)),
        dict(enumerate(children)),
        children,
        (*children, None, 0.5, "text"),
    ]
    return forms[rng.integers(len(forms))]


def test_any_tree_of_plain_containers_comes_back(path):
    rng = np.random.default_rng(0)
    for _ in range(30):
        tree = (np.float32(1), random_tree(rng, 4), random_tree(rng, 4))
        jf.save(path, tree)
        assert_same_tree(jf.load(path).params, tree)


def test_nnx_state_needs_a_template(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # it breaks on some jax releases

    def state(seed, width=3):
        module = nnx.Dict(weight=nnx.Param(np.full(width, seed, "f")), rngs=nnx.Rngs(seed))
        return nnx.state(module)

    jf.save(path, state(1))
    assert_same_tree(jf.load(path, like=state(2)).params, state(1))
    with pytest.raises(jf.InputError, match="as `like`"):
        jf.load(path)
    with pytest.raises(jf.InputError, match=r"shape \(3,\) in .*, but \(4,\) in `like`"):
        jf.load(path, like=state(2, width=4))
    with pytest.raises(jf.InputError, match="`like` has 'base/other'"):
        jf.load(path, like={"other": np.ones(1)})


def test_equinox_module_with_a_correction(path):
    eqx = pytest.importorskip("equinox")

    class Net(eqx.Module):
        weight: np.ndarray
        dropout: eqx.nn.Dropout
        activation: object = jnp.tanh

    params = {"params": Net(np.ones(2, "f"), eqx.nn.Dropout(0.1)), "corrections": CORRECTIONS}
    jf.save(path, params)
    like = {"params": Net(np.zeros(2, "f"), eqx.nn.Dropout(0.9))}
    assert_same_tree(jf.load(path, like=like).params, params)


def test_correction_alone_fits_only_its_base(path):
    jf.save(path, HARDENED, correction_only=True)
    assert all(name.startswith("corrections/") for name in safetensors.numpy.load_file(path))
    stale = jax.device_put(WEIGHTS) | {"corrections": {"old": {"buffer": {}}}}
    assert_same_tree(jf.load(path, base=stale).params, HARDENED)
    for change in (lambda w: np.nextafter(w, 9), lambda w: w.reshape(3, 2)):
        with pytest.raises(jf.InputError, match="fitted on other base weights"):
            jf.load(path, base=jax.tree.map(change, WEIGHTS))
    with pytest.raises(jf.InputError, match="holds a correction alone"):
        jf.load(path)


GCN = jf.models.GCN


@pytest.mark.parametrize(
    ("params", "options", "message"),
    [
        (WEIGHTS, {"correction_only": True}, "no correction to save"),
        (WEIGHTS, {"model": GCN((4,), 2, activation=jnp.sin)}, "activation is a function"),
        (WEIGHTS, {"model": object()}, "Only a built-in model"),
        (WEIGHTS, {"model": GCN((4,), 2), "class_names": ["a"]}, "2 classes"),
        (WEIGHTS, {"feature_names": "abc"}, "list of names"),
        ({"params": {"w": object()}}, {}, "Cannot save base/params/w"),
        (GCN((4,), 2), {}, "pytree of arrays"),
    ],
)
def test_what_cannot_be_saved(path, params, options, message):
    with pytest.raises(jf.InputError, match=message):
        jf.save(path, params, **options)
    assert not path.exists()


def test_failed_write_keeps_the_old_file(path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    jf.save(path, WEIGHTS)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(jf.InputError, match=r"Cannot write .*model\.safetensors: No space left"):
        jf.save(path, HARDENED)
    assert list(path.parent.iterdir()) == [path]
    assert_same_tree(jf.load(path).params, WEIGHTS)


def test_no_cut_or_changed_byte_goes_unnoticed(path):
    jf.save(path, HARDENED, model=GCN((4,), 2))
    whole = path.read_bytes()
    for position in range(0, len(whole), 7):
        changed = whole[:position] + bytes([whole[position] ^ 2]) + whole[position + 1 :]
        for damaged in (whole[:position], changed):
            path.write_bytes(damaged)
            with pytest.raises(jf.InputError, match=r"model\.safetensors"):
                jf.load(path)


def test_a_version_that_never_existed_is_damage(path):
    jf.save(path, WEIGHTS)
    path.write_bytes(re.sub(rb'(?<="jax_filler\.format":")\d', b"0", path.read_bytes()))
    with pytest.raises(jf.InputError, match=r"damaged.*version 0"):
        jf.load(path)


def with_header(shape, size):
    header = json.dumps({"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    return struct.pack("<Q", len(header)) + header.encode() + bytes(4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_header([2**20, 2**20], 2**42), "damaged"),
        (with_header([2**62, 2**62], 4), "damaged"),
        (struct.pack("<Q", 2**60) + b"{}", "damaged"),
        (with_header([1], 4), "did not write it"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"", "is empty"),
        (None, "No such file"),
    ],
    ids=["size", "overflow", "header length", "foreign", "html", "empty", "absent"],
)
def test_other_files_are_named_for_what_they_are(path, content, message):
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(jf.InputError, match=message):
        jf.load(path)


def test_newer_files_ask_for_an_upgrade(path, monkeypatch):
    jf.save(path, WEIGHTS, model=GCN((4,), 2))
    contents, arrays = container.read(path)
    contents["model"]["settings"]["gating"] = True
    container.write(path, contents, arrays)
    with pytest.raises(jf.InputError, match=r"uses 'gating'.*Upgrade"):
        jf.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT_VERSION", 99)
        jf.save(path, WEIGHTS)
    with pytest.raises(jf.InputError, match=r"format version 99.*Upgrade"):
        jf.load(path)


@pytest.fixture(scope="module")
def sample():
    """The samples' graph and logits. Released files must open for ever: never remake them."""
    recorded = json.loads((SAMPLES / "version-1.json").read_text())
    nodes = np.float32(recorded["nodes"])
    senders, receivers = np.int32(recorded["senders"]), np.int32(recorded["receivers"])
    counts = np.int32([len(nodes)]), np.int32([len(senders)])
    return jraph.GraphsTuple(nodes, None, receivers, senders, None, *counts), recorded["logits"]


@pytest.mark.parametrize("name", ["gcn", "sage", "sgc", "gat", "gin", "mlp", "correction"])
def test_files_of_version_1_give_their_logits(sample, name):
    graph, logits = sample
    base = jf.load(SAMPLES / "version-1-gcn.safetensors").params if name == "correction" else None
    saved = jf.load(SAMPLES / f"version-1-{name}.safetensors", base=base)
    graph = jf.prepare(graph._replace(nodes=saved.preprocessing(graph.nodes)))
    found = jax.jit(saved.model.apply)(saved.params, graph)
    np.testing.assert_allclose(found, logits[name], atol=1e-4)


def test_attached_params_of_version_1_give_their_logits(sample):
    def conv(weights, graph, h):
        return jraph.segment_sum(h[graph.senders], graph.receivers, len(h)) @ weights["net/~/w"][0]

    graph, logits = sample
    model, _ = jf.adapters.from_layers({"conv": conv}, {"net/~/w": (np.ones((3, 2), "f"),)}, graph)
    params = jf.load(SAMPLES / "version-1-attached.safetensors").params
    np.testing.assert_allclose(model.apply(params, graph), logits["attached"], atol=1e-4)
