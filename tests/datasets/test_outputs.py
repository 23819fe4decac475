"""Other systems' outputs: their formats, their ids, and the features that new nodes can use."""

import csv
import gzip
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from jax_filler.datasets import from_tables, limits
from jax_filler.datasets.tables.leaks import features_for_new_nodes
from jax_filler.datasets.tables.outputs import OutputOptions, OutputTable
from jax_filler.errors import InputError

IDS = ["#topic", '"Red"_Hill', "5", "Milltown,_North", "Zoë", "a;=1"]
VECTORS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
NO_EDGES = pd.DataFrame({"source": [], "target": []})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def graph_of(ids, **columns):
    return from_tables(pd.DataFrame({"id": ids, **columns}), NO_EDGES, require_labels=False)


def opened(path, names=IDS, **options):
    return OutputTable(Path(path), graph_of(names), None, OutputOptions(**options), [])


def assert_holds_the_vectors(table):
    np.testing.assert_array_equal(table.values[np.argsort(table.nodes)], VECTORS[np.argsort(IDS)])


def test_word2vec_text_comes_from_gensim_and_goes_back_to_it():
    keyed_vectors = pytest.importorskip("gensim.models").KeyedVectors
    stored = keyed_vectors(3)
    stored.add_vectors(["</s>", *IDS], np.r_[VECTORS[:1], VECTORS])
    stored.save_word2vec_format("stored.txt")
    assert_holds_the_vectors(table := opened("stored.txt"))
    for out in (Path("new.txt"), Path("new.emb")):
        table.write(out, out.suffix, table.nodes, table.values)
        np.testing.assert_array_equal(keyed_vectors.load_word2vec_format(out)[IDS], VECTORS)


def test_a_word2vec_name_may_have_a_space_and_a_cut_file_is_refused():
    Path("v.emb").write_text("2 2\nUpper Milltown 1 2\nb 3 4 \n")
    assert opened("v.emb", ["Upper Milltown", "b"]).values.tolist() == [[1, 2], [3, 4]]
    for text, message in (("3 2\nb 1 2\n", "promises 3 rows"), ("2 2\nb 1 2\nc 3", "row 3")):
        Path("v.emb").write_text(text)
        with pytest.raises(InputError, match=message):
            opened("v.emb", ["b", "c"])


def test_an_npy_file_needs_the_list_of_its_ids():
    np.save("v.npy", VECTORS)
    np.save("ids.npy", IDS)
    Path("ids.txt").write_text("\r\n".join(IDS) + "\r\n", "utf-8-sig", newline="")
    for ids in ("ids.npy", "ids.txt"):
        assert_holds_the_vectors(opened("v.npy", ids=Path(ids)))
    with pytest.raises(InputError, match="--output-ids FILE"):
        opened("v.npy")
    Path("ids.txt").write_text("\n".join(["id", *IDS]), "utf-8")
    with pytest.raises(InputError, match=r"6 rows, but ids\.txt names 7"):
        opened("v.npy", ids=Path("ids.txt"))


def test_a_folder_of_parquet_parts_is_one_table():
    stored = pd.DataFrame({"emb": list(VECTORS), "nid": IDS})
    Path("parts").mkdir()
    Path("parts/_SUCCESS").touch()
    for part in range(2):
        stored[part::2].to_parquet(f"parts/part-{part}.snappy.parquet", index=False)
    assert_holds_the_vectors(opened("parts"))
    stored[["nid"]].to_parquet("parts/part-2.parquet")
    with pytest.raises(InputError, match="not all have the same columns"):
        opened("parts")


def test_a_tab_before_a_list_is_the_delimiter():
    Path("v.tsv").write_text("1\t[0.5, 2]\n2\t[3, 4]\n")
    assert opened("v.tsv", [1, 2]).values.tolist() == [[0.5, 2], [3, 4]]


@pytest.mark.parametrize("names", [["logit_0", "logit_1", "logit_2"], ["cat", "dog", "eel"]])
def test_a_confidence_beside_logits_and_an_odd_id_column_must_be_named(names):
    stored = pd.DataFrame(3 * VECTORS, columns=names).assign(key=IDS, confidence=0.9)
    stored.to_csv("v.csv", index=False)
    with pytest.raises(InputError, match="--output-id-column"):
        opened("v.csv")
    with pytest.raises(InputError, match=r"Only 'confidence' .* --output-columns"):
        opened("v.csv", id_column="key", are_scores=True)
    assert opened("v.csv", id_column="key", columns=names).values.shape == (6, 3)


def test_written_ids_join_back_and_give_no_formula_a_cell():
    rng = np.random.default_rng(0)
    ids = [*(str(uuid.UUID(bytes=rng.bytes(16))) for _ in range(300)), "a;=1;", "b\r=2"]
    pd.DataFrame({"id": ids, "value": 0.5}).to_parquet("v.parquet")
    table = opened("v.parquet", ids)
    table.write(Path("new.csv"), ".csv", table.nodes, table.values)
    assert pd.read_csv("new.csv").id.tolist() == ids
    with open("new.csv", newline="") as file:
        assert not any(cell[0] == "=" for row in csv.reader(file, delimiter=";") for cell in row)


def test_limits_are_checked_before_the_data_is_read(monkeypatch):
    data, stored = graph_of(IDS), pd.DataFrame({"id": IDS, "value": "0.5" + "0" * 2000})
    stored.to_parquet("v.parquet")
    Path("v.csv.gz").write_bytes(gzip.compress(stored.to_csv().encode()))
    monkeypatch.setattr(limits, "MAX_NODES", 5)
    monkeypatch.setattr(limits, "MAX_CSV_BYTES", 2000)
    monkeypatch.delattr(pq.ParquetFile, "read")
    for path, what in (("v.parquet", "6 rows"), ("v.csv.gz", "bytes")):
        with pytest.raises(InputError, match=f"{what}, but the limit is"):
            OutputTable(Path(path), data, None, OutputOptions(), [])


@pytest.mark.parametrize("count", [1, 5, 60])
def test_a_placeholder_for_new_nodes_makes_a_column_no_feature(count):
    rng, is_new = np.random.default_rng(0), np.arange(300) < count
    classes, prices = rng.integers(3, size=300), rng.lognormal(size=300)
    leaks = {
        "status": np.where(is_new, -1, classes),
        "word": np.where(is_new, rng.choice(["pending", "new"], 300), classes.astype(str) + "x"),
        "empty": np.where(is_new | (prices > 1), np.nan, prices),
    }
    if count > 1:
        leaks["price"] = np.where(is_new, 0, prices)
    data = graph_of(range(300), **leaks, size=rng.normal(size=300))
    features, left_out = features_for_new_nodes(data, is_new)
    assert left_out == list(leaks)
    np.testing.assert_array_equal(features, data.graph.nodes[:, -1:])


@pytest.mark.parametrize("count", [1, 3, 10, 100])
def test_new_nodes_that_are_like_the_stored_ones_lose_no_column(count):
    rng = np.random.default_rng(count)
    columns = {
        "rare": rng.random(400) < 0.02,
        "even": rng.random(400) < 0.5,
        "plan": rng.choice([*"abc"], 400, p=[0.8, 0.15, 0.05]),
        "rounded": rng.normal(size=400).round(1),
        "amount": rng.lognormal(size=400),
    }
    data = graph_of(range(400), **columns)
    for _ in range(25):
        assert features_for_new_nodes(data, rng.permutation(400) < count)[1] == []
