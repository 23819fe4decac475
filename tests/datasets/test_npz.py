import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from numpy.lib import format as npy

from jax_filler.datasets import Schema, limits, load
from jax_filler.datasets.wording import unused_weights
from jax_filler.errors import InputError

PART = np.arange(12) // 4


@pytest.fixture
def load_with(tmp_path, arrays):
    """Loads the small graph with some arrays replaced, or removed by None."""

    def save_and_load(require_labels=True, **changes):
        kept = {key: value for key, value in (arrays | changes).items() if value is not None}
        np.savez_compressed(tmp_path / "mine.npz", **kept)
        return load(tmp_path / "mine.npz", require_labels=require_labels)

    return save_and_load


def csr_arrays(prefix, matrix):
    matrix = scipy.sparse.csr_array(matrix)
    return {prefix + key: getattr(matrix, key) for key in ("data", "indices", "indptr", "shape")}


def test_the_three_layouts_agree(load_with, arrays, contents):
    x, edge_index, y = arrays.values()
    nothing = dict.fromkeys(arrays)
    adjacency = csr_arrays("adj_", (np.full(12, 0.5), tuple(edge_index)))
    benchmark = load_with(**nothing, **adjacency, **csr_arrays("attr_", x), labels=y)
    yandex = load_with(**nothing, node_features=x, edges=edge_index.T, node_labels=y)
    assert contents(load_with()) == contents(benchmark) == contents(yandex)
    assert unused_weights("adj_data") in benchmark.notes
    assert (yandex.name, yandex.own_splits) == ("mine", ())


@pytest.mark.parametrize(
    ("key", "resave"),
    [
        ("x", lambda x: np.asfortranarray(x, ">f8")),
        ("edge_index", lambda edges: edges.T),
        ("edge_index", lambda edges: edges.astype(float)),
        ("edge_index", lambda edges: np.hstack([edges, edges[::-1]]).astype(np.uint64)),
        ("y", lambda y: y[:, None].astype(np.uint8)),
        ("y", lambda y: np.eye(3)[y]),
    ],
)
def test_other_ways_to_save_an_array(load_with, arrays, contents, key, resave):
    assert contents(load_with(**{key: resave(arrays[key])})) == contents(load_with())


@pytest.mark.parametrize(
    ("labels", "class_names"),
    [
        ([0, 1, -1], None),
        ([0, 1, -100], None),
        ([0, 1, np.nan], None),
        (["a", "b", ""], ("a", "b")),
        (["a", "b", "nan"], ("a", "b")),
        ([b"a", "é".encode(), b""], ("a", "é")),
        ([2019, 10**12, -1], ("2019", "1000000000000")),
    ],
)
def test_labels(load_with, labels, class_names):
    dataset = load_with(y=np.tile(labels, 4))
    assert dataset.labels.tolist() == [0, 1, -1] * 4
    assert (dataset.num_classes, dataset.class_names) == (2, class_names)
    np.testing.assert_array_equal(np.any(dataset.split, axis=0), dataset.labels >= 0)


def test_several_splits_as_columns_or_rows(load_with, contents):
    train = np.stack([PART == 0, PART == 1])
    rows = load_with(train_masks=train, val_masks=train[::-1], test_mask=PART == 2)
    columns = load_with(train_mask=train.T, val_mask=train[::-1].T, test_mask=PART == 2)
    assert contents(rows) == contents(columns)
    np.testing.assert_array_equal([split.train for split in rows.own_splits], train)


def test_what_is_not_used_is_named(load_with):
    notes = load_with(edge_weight=np.ones(12), class_names=np.array([{}, {}, {}])).notes
    assert unused_weights("edge_weight") in notes
    assert "Ignored 1 array: 'class_names'." in notes


def test_no_labels_and_no_edges_for_prediction(load_with):
    dataset = load_with(require_labels=False, y=None, edge_index=np.array([]))
    assert (dataset.num_classes, set(dataset.labels), dataset.graph.n_edge) == (0, {-1}, 0)
    assert not np.any(dataset.split)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"edge_index": [[0], [12]]}, "joins nodes 0 and 12"),
        ({"edge_index": [[0, -1, 0], [1, 1, 2]]}, "edge 1 joins nodes -1 and 1"),
        ({"edge_index": [[0], [2**32 + 1]]}, "4294967297"),
        ({"edge_index": [[0], [1.5]]}, "whole numbers"),
        ({"edge_index": np.zeros((3, 5), int)}, r"\[2, edges\]"),
        ({"edge_index": None}, "has no edges"),
        ({"x": np.where(np.eye(12, 4, k=-5), np.nan, 0)}, "feature 0 of node 5 is nan"),
        ({"x": np.full((12, 4), 1e300)}, "finite as float32"),
        ({"x": np.full((12, 4), "a")}, "must be numbers"),
        ({"x": np.full((12, 4), None)}, "pickled"),
        ({"x": None}, "has no features"),
        ({"y": None}, "no node has a label"),
        ({"y": np.zeros(12)}, "one class"),
        ({"y": np.arange(11) % 2}, "features for 12 nodes"),
        ({"y": np.arange(36).reshape(12, 3)}, "--task"),
        ({"y": np.full(12, 1e20)}, "whole numbers or strings"),
        ({"class_names": ["a", "b"]}, "only 2 names"),
        ({"node_ids": ["a"] * 12}, "'a' 12 times"),
        ({"train_mask": [0, 5, 7]}, "true or false for each"),
        ({"train_mask": PART < 2, "test_mask": PART > 0}, "node 4 is in both"),
        ({"x": None, "attr_data": [1], "attr_shape": [10**7, 10**5]}, "the limit is"),
        ({"x": None, **csr_arrays("attr_", np.eye(12)), "attr_shape": [13, 12]}, "claimed shape"),
    ],
)
def test_errors_name_the_file_and_the_cause(load_with, changes, message):
    with pytest.raises(InputError, match=rf"mine\.npz.*{message}"):
        load_with(**changes)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("zip_agrees", [False, True])
def test_a_header_that_claims_an_impossible_shape(tmp_path, compression, zip_agrees):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**6, 1000)}
    npy.write_array_header_1_0(member := io.BytesIO(), header)
    with zipfile.ZipFile(tmp_path / "g.npz", "w", compression) as archive:
        archive.writestr("x.npy", member.getvalue() + bytes(64))
        if zip_agrees:
            archive.filelist[0].file_size = 5 * 10**9
    with pytest.raises(InputError, match=r"g\.npz (is damaged|does not fit)"):
        load(tmp_path / "g.npz")


@pytest.mark.parametrize(
    "split",
    [
        {"idx_train": range(6), "idx_val": [6, 7, 8], "idx_test": [9, 10, 11]},
        {"train_index": range(6), "valid_idx": [6, 7, 8], "testMask": np.arange(12) > 8},
        {"split": ["train"] * 6 + ["val"] * 3 + ["test"] * 3},
    ],
)
def test_a_split_under_other_names_is_read(tmp_path, arrays, split):
    np.savez(tmp_path / "graph.npz", **arrays, **split)
    assert (
        np.argmax(load(tmp_path / "graph.npz").split, axis=0).tolist()
        == [0] * 6 + [1] * 3 + [2] * 3
    )


@pytest.mark.parametrize("key", ["split", "my_train_part", "folds"])
def test_a_split_that_cannot_be_read_is_not_dropped(tmp_path, arrays, key):
    np.savez(tmp_path / "graph.npz", **arrays, **{key: np.arange(12) % 3})
    with pytest.raises(InputError, match=f"seems to have a split in '{key}'"):
        load(tmp_path / "graph.npz")


def test_an_array_past_the_limit_is_not_read(load_with, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 300)
    monkeypatch.delattr(np, "load")
    with pytest.raises(InputError, match="bytes in one array, but the limit is 300"):
        load_with()


@pytest.mark.parametrize(
    ("labels", "unlabelled"), [([0, 1, 99], 99), ([0, 1, 9.0], "9"), (["NA", "b", "TBD"], "tbd")]
)
def test_other_words_for_unlabelled(tmp_path, arrays, labels, unlabelled):
    np.savez(tmp_path / "g.npz", **arrays | {"y": np.tile(labels, 4)})
    assert load(tmp_path / "g.npz", unlabelled=unlabelled).labels.tolist() == [0, 1, -1] * 4


def test_a_models_columns_keep_an_archives_directions(tmp_path, arrays):
    np.savez(tmp_path / "g.npz", **arrays | {"edge_index": [[0, 1], [1, 2]]})
    columns = replace(Schema.of_numbers(["a"]), directed=True)
    assert load(tmp_path / "g.npz", columns=columns).graph.senders.tolist() == [0, 1]
