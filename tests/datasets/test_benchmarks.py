"""The named datasets: real files where they are at hand, and small ones in every layout."""

import json
import pickle
import shutil
import zipfile
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from jax_filler.datasets import NAMES, largest_component, load
from jax_filler.datasets.benchmarks.catalogue import SOURCES
from jax_filler.errors import InputError

PART = np.arange(12) // 4


def write_planetoid(folder, x, edge_index, y, stem="cora"):
    test, one_hot = [11, 9, 10], np.eye(3, dtype=np.int32)[y]
    graph = defaultdict(list, {int(source): [int(target)] for source, target in edge_index.T})
    features = {"allx": x[:9], "tx": x[test]}
    parts = {name: scipy.sparse.csr_matrix(rows) for name, rows in features.items()}
    parts |= {"ally": one_hot[:9], "ty": one_hot[test], "y": one_hot[:4], "graph": graph}
    for name, value in parts.items():
        (folder / f"ind.{stem}.{name}").write_bytes(pickle.dumps(value, protocol=3))
    (folder / f"ind.{stem}.test.index").write_text("11\n9\n10\n")


def write_wikics(folder, x, edge_index, y):
    first, second = (PART == 0).tolist(), (PART == 1).tolist()
    content = {"features": x.tolist(), "labels": y.tolist(), "links": edge_index[1:].T.tolist()}
    content |= {"train_masks": [first, second], "val_masks": [second, first]}
    content |= {"stopping_masks": [[False] * 12] * 2, "test_mask": (PART == 2).tolist()}
    (folder / "data.json").write_text(json.dumps(content))


def write_reddit(folder, x, edge_index, y):
    adjacency = scipy.sparse.coo_matrix((np.ones(12), edge_index))
    scipy.sparse.save_npz(folder / "reddit_graph.npz", adjacency)
    np.savez(folder / "reddit_data.npz", feature=x.astype(float), label=y, node_types=PART + 1)


def write_flickr(folder, x, edge_index, y):
    adjacency = scipy.sparse.csr_matrix((np.ones(12), edge_index))
    scipy.sparse.save_npz(folder / "adj_full.npz", adjacency)
    np.save(folder / "feats.npy", x.astype(float))
    classes = {node: int(y[node]) for node in reversed(range(12))}
    (folder / "class_map.json").write_text(json.dumps(classes))
    roles = dict(zip(["tr", "va", "te"], np.arange(12).reshape(3, 4).tolist(), strict=True))
    (folder / "role.json").write_text(json.dumps(roles))


def write_arxiv(folder, x, edge_index, y):
    tables = {"raw/node-feat": x, "raw/edge": edge_index.T, "raw/node-label": y}
    for part, name in enumerate(["train", "valid", "test"]):
        tables[f"split/time/{name}"] = np.flatnonzero(part == PART)
    for name, table in tables.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(folder / f"{name}.csv.gz", table, "%.9g", ",")


def write_actor(folder, x, edge_index, y, stem="film"):
    words = [",".join(map(str, [*np.flatnonzero(row), 3])) for row in x]
    lines = [f"{node}\t{words[node]}\t{y[node]}\n" for node in reversed(range(12))]
    (folder / "out1_node_feature_label.txt").write_text("id\tfeature\tlabel\n" + "".join(lines))
    np.savetxt(folder / "out1_graph_edges.txt", edge_index.T, "%d", "\t", header="id\tid")
    train, val, test = (np.arange(3)[:, None] == PART).astype(np.uint8)
    for index in range(10):
        path = folder / f"{stem}_split_0.6_0.2_{index}.npz"
        np.savez(path, train_mask=train, val_mask=val, test_mask=test)


def npz_writer(file):
    def write(folder, **arrays):
        np.savez(folder / file, **arrays, train_mask=PART == 0, test_mask=PART == 2)

    return write


@pytest.fixture
def graph(arrays):
    """With 0/1 features, which every format can hold."""
    arrays["x"] = (arrays["x"] > 0).astype(np.float32)
    arrays["x"][:, 3] = 1
    return arrays


def assert_equals_pyg(dataset, data):
    from torch_geometric.utils import remove_self_loops, to_undirected

    receivers, senders = to_undirected(remove_self_loops(data.edge_index)[0]).numpy()
    assert np.array_equal(dataset.graph.nodes, data.x.numpy())
    assert np.array_equal(dataset.graph.senders, senders)
    assert np.array_equal(dataset.graph.receivers, receivers)
    assert np.array_equal(dataset.labels, data.y.numpy())
    assert bool(dataset.own_splits) == ("train_mask" in data)
    for index, split in enumerate(dataset.own_splits):
        for ours, key in zip(split, ["train_mask", "val_mask", "test_mask"], strict=True):
            theirs = data[key].numpy()
            assert np.array_equal(ours, theirs[:, index] if theirs.ndim == 2 else theirs)


@pytest.mark.parametrize(
    ("name", "place", "write"),
    [
        ("cora", ".", write_planetoid),
        ("cora", "Planetoid/Cora/raw", write_planetoid),
        ("cora", ".dgl/cora_v2_d697a464", lambda f, **g: write_planetoid(f, **g, stem="cora_v2")),
        ("citeseer", "CiteSeer/raw", lambda f, **g: write_planetoid(f, **g, stem="citeseer")),
        ("pubmed", "pubmed_35464cad", lambda f, **g: write_planetoid(f, **g, stem="pubmed")),
        ("photo", "Amazon/Photo/raw", npz_writer("amazon_electronics_photo.npz")),
        ("computers", "amazon_co_buy_computer_b5999b2e", npz_writer("amazon_co_buy_computer.npz")),
        ("cs", "coauthor_cs", npz_writer("coauthor_cs.npz")),
        ("physics", "Physics/raw", npz_writer("ms_academic_phy.npz")),
        ("chameleon", ".", npz_writer("chameleon_filtered.npz")),
        ("squirrel", "squirrel_filtered", npz_writer("squirrel_filtered.npz")),
        ("wikics", "wiki_cs_58d9b421", write_wikics),
        ("actor", "Actor/raw", write_actor),
        ("actor", "actor_08cc9b02", lambda f, **g: write_actor(f, **g, stem="actor")),
        ("flickr", "raw", write_flickr),
        ("arxiv", "dataset/ogbn_arxiv_pyg", write_arxiv),
        ("reddit", "reddit_69f818f5", write_reddit),
    ],
)
def test_files_are_found_and_read_where_libraries_leave_them(tmp_path, graph, name, place, write):
    (tmp_path / place).mkdir(parents=True, exist_ok=True)
    write(tmp_path / place, **graph)
    files = set(tmp_path.rglob("*"))

    dataset = load(name, data_dir=tmp_path)

    np.testing.assert_array_equal(dataset.graph.nodes, graph["x"], strict=True)
    np.testing.assert_array_equal(dataset.labels, graph["y"].astype(np.int32), strict=True)
    assert set((dataset.graph.senders - dataset.graph.receivers) % 12) == {1, 11}
    assert dataset.graph.n_edge == 24
    assert [mask[[0, 4, 11]].tolist() for mask in dataset.own_splits[0]] == np.eye(3).tolist()
    assert f"are not the published {name}" in dataset.notes[0]
    assert set(tmp_path.rglob("*")) == files


@pytest.fixture
def pyg(monkeypatch):
    """PyG's datasets, unable to download."""
    datasets = pytest.importorskip("torch_geometric.datasets")
    monkeypatch.setattr("torch_geometric.data.Dataset._download", lambda self: None)
    return datasets


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "reader", "write"),
    [
        ("wikics", "WikiCS", write_wikics),
        ("reddit", "Reddit", write_reddit),
        ("flickr", "Flickr", write_flickr),
        ("actor", "Actor", write_actor),
    ],
)
def test_small_files_read_as_in_pyg(tmp_path, graph, pyg, name, reader, write):
    (tmp_path / "raw").mkdir()
    write(tmp_path / "raw", **graph)
    assert_equals_pyg(load(name, data_dir=tmp_path), getattr(pyg, reader)(str(tmp_path))[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "reader", "files"),
    [
        ("Cora", "Planetoid", "ind.cora.graph"),
        ("CiteSeer", "Planetoid", "ind.citeseer.graph"),
        ("Photo", "Amazon", "amazon_electronics_photo.npz"),
    ],
)
def test_real_files_read_as_in_pyg(tmp_path, real_data, pyg, name, reader, files):
    (tmp_path / name / "raw").mkdir(parents=True)
    for file in real_data(files).glob(files.replace("graph", "*")):
        shutil.copy(file, tmp_path / name / "raw")
    assert_equals_pyg(load(name, data_dir=tmp_path), getattr(pyg, reader)(str(tmp_path), name)[0])


@pytest.mark.parametrize(
    ("name", "file", "sizes", "own_splits"),
    [
        ("cs", "ms_academic_cs.npz", (18_333, 6_805, 15, 163_788), 0),
        ("actor", "actor.npz", (7_600, 932, 5, 53_318), 10),
        ("chameleon", "chameleon_filtered.npz", (890, 2_325, 5, 17_708), 10),
        ("squirrel", "squirrel_filtered.npz", (2_223, 2_089, 5, 93_996), 10),
        (None, "pubmed_assembled.npz", (19_717, 500, 3, 88_648), 1),
    ],
)
def test_real_files_have_the_published_sizes(real_data, name, file, sizes, own_splits):
    dataset = load(name or real_data(file) / file, data_dir=real_data(file))
    assert (*dataset.graph.nodes.shape, dataset.num_classes, len(dataset.graph.senders)) == sizes
    assert len(dataset.own_splits) == own_splits


def test_demo_is_a_fixed_connected_citation_like_graph(contents):
    demo = load()
    degrees = np.bincount(demo.graph.receivers)
    assert demo.name == NAMES[0]
    assert contents(demo) == contents(load("demo"))
    assert largest_component(demo) is demo
    assert degrees.max() > 10 * np.median(degrees)
    assert demo.graph.nodes.mean() < 0.1


def test_edges_matter_in_the_demo():
    demo = load()
    features, labels, (train, _, test) = demo.graph.nodes, demo.labels, demo.split
    edges = (demo.graph.receivers, demo.graph.senders)
    adjacency = scipy.sparse.csr_array((np.ones(demo.graph.n_edge[0]), edges))
    adjacency += scipy.sparse.eye_array(len(labels))
    smooth = scipy.sparse.diags_array(1 / adjacency.sum(axis=1)) @ adjacency

    def nearest_centroid_accuracy(x):
        x = x - x[train].mean(axis=0)
        centroids = x[train].T @ np.eye(demo.num_classes)[labels[train]]
        return np.mean((x[test] @ centroids).argmax(axis=1) == labels[test])

    with_edges = nearest_centroid_accuracy(smooth @ (smooth @ features))
    assert with_edges > nearest_centroid_accuracy(features) + 0.15


def test_a_folder_of_its_own_beats_a_namesakes_files(tmp_path, graph):
    for place, scale in [("raw", 2), ("Flickr", 1)]:
        (tmp_path / place).mkdir()
        write_flickr(tmp_path / place, **graph | {"x": graph["x"] * scale})
    assert load("flickr", data_dir=tmp_path).graph.nodes.max() == 1


def test_a_zip_in_the_data_folder_is_unpacked_elsewhere(tmp_path, graph, monkeypatch):
    write_arxiv(tmp_path / "made" / "arxiv", **graph)
    (tmp_path / "mine").mkdir()
    shutil.make_archive(tmp_path / "mine" / "arxiv", "zip", tmp_path / "made")
    monkeypatch.setenv("JAX_FILLER_DATA", str(tmp_path / "mine"))
    np.testing.assert_array_equal(load("arxiv").graph.nodes, graph["x"])
    assert [zipfile.is_zipfile(file) for file in (tmp_path / "mine").iterdir()] == [True]


def test_stand_ins_are_marked_even_when_cached(tmp_path, graph, monkeypatch):
    write_flickr(tmp_path, **graph)
    assert load("flickr", data_dir=tmp_path).stand_in  # by its size
    monkeypatch.setitem(SOURCES, "flickr", replace(SOURCES["flickr"], num_nodes=12))
    assert not load("flickr", data_dir=tmp_path).stand_in
    (tmp_path / "STAND_IN.txt").touch()
    assert load("flickr", data_dir=tmp_path).stand_in


def test_a_pickle_cannot_call_anything_else(tmp_path, graph):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    write_planetoid(tmp_path, **graph)
    (tmp_path / "ind.cora.graph").write_bytes(pickle.dumps(MakesAFile()))
    with pytest.raises(
        InputError, match=r"ind\.cora\.graph is damaged.*open, which is not allowed"
    ):
        load("cora", data_dir=tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("cora", write_planetoid),
        ("wikics", write_wikics),
        ("flickr", write_flickr),
        ("arxiv", write_arxiv),
        ("reddit", write_reddit),
    ],
)
def test_a_damaged_file_is_named(tmp_path, graph, name, write):
    write(tmp_path, **graph)
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        whole = file.read_bytes()
        for damaged in [whole[: len(whole) // 2], b"<!DOCTYPE html><p>Quota exceeded", b""]:
            file.write_bytes(damaged)
            with pytest.raises(InputError, match=file.name):
                load(name, data_dir=tmp_path)
        file.write_bytes(whole)


@pytest.mark.parametrize(
    ("name", "data_dir", "message"),
    [
        ("coraa", None, "Did you mean 'cora'"),
        ("graph.npz", None, "no file or folder graph.npz"),
        ("cora", "no/such/folder", "does not exist"),
    ],
)
def test_wrong_names(name, data_dir, message):
    with pytest.raises(InputError, match=message):
        load(name, data_dir=data_dir)
