from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.special

import jax_filler as jf
from jax_filler.cli import console, extend
from jax_filler.datasets.tables.outputs import OutputOptions, OutputTable

pytestmark = pytest.mark.plumbing

RNG = np.random.default_rng(0)
IDS = np.arange(200)
CLASSES, IS_NEW, NAMES = IDS % 3, IDS % 5 == 0, ["cat", "dog", "eel"]
NODES = pd.DataFrame(np.eye(3)[CLASSES] + RNG.normal(0, 0.25, (200, 3)), columns=[*"xyz"])
NODES = NODES.assign(node_id=IDS)
SOURCES = RNG.integers(190, size=600)
EDGES = pd.DataFrame({"source": SOURCES, "target": 3 * RNG.integers(63, size=600) + SOURCES % 3})
LOGITS = (4 * np.eye(3)[CLASSES] + RNG.normal(-1, 0.3, (200, 3))).astype(np.float32)
STORED = pd.DataFrame(LOGITS, columns=NAMES).assign(id=IDS)[["id", *NAMES]][~IS_NEW][::-1]
FLAGS = "--nodes nodes.csv --edges edges.csv --outputs stored.csv --out new.csv --task multiclass"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for setup in ("tune_process", "cache_compilations"):
        monkeypatch.setattr(console, setup, lambda: None)
    for name, table in (("nodes", NODES), ("edges", EDGES), ("stored", STORED)):
        table.to_csv(f"{name}.csv", index=False)
    return tmp_path


@pytest.fixture
def unhardened(monkeypatch):
    """Leaves new nodes the mean of their neighbours, which is quick and easy to check."""
    graphs = []
    monkeypatch.setattr(
        extend, "harden", lambda _, params, graph, *pairs: (params, graphs.append(graph))
    )
    return graphs


def run(more="", flags=FLAGS):
    return console.run_command(lambda: extend.main(f"{flags} {more}".split()))


@pytest.mark.parametrize(
    ("task", "outputs"),
    [
        ("multiclass", scipy.special.softmax(LOGITS, axis=1)),
        pytest.param("multiclass", LOGITS, marks=pytest.mark.slow),
        pytest.param("multilabel", scipy.special.expit(LOGITS), marks=pytest.mark.slow),
        pytest.param("regression", 1e4 + 100 * LOGITS, marks=pytest.mark.slow),
    ],
    ids=["probabilities", "logits", "labels", "values"],
)
def test_new_nodes_get_what_the_library_gives_in_the_form_that_came(capsys, task, outputs):
    STORED.assign(**dict(zip(NAMES, outputs[STORED.id].T, strict=True))).to_csv("stored.csv")
    assert run(f"--task {task}") == 0
    written = pd.read_csv("new.csv", index_col="id")
    assert (list(written), list(written.index)) == (NAMES, list(IDS[IS_NEW]))
    assert (written.to_numpy().argmax(axis=1) == CLASSES[IS_NEW]).mean() > 0.9

    graph = jf.datasets.from_tables(NODES, EDGES, require_labels=False).graph
    model, params = jf.adapters.from_outputs(np.where(IS_NEW[:, None], np.nan, outputs), task=task)
    params, report = jf.harden(model, params, graph)
    np.testing.assert_allclose(written, model.apply(params, graph)[IS_NEW], 1e-4, 1e-5)
    assert capsys.readouterr().out == f"{report}\n"
    if outputs is not LOGITS:
        assert abs(written.to_numpy() - outputs[IS_NEW]).mean() < 0.4 * outputs.std()


def layouts():
    lists = STORED[["id"]].assign(vector=list(STORED[NAMES].to_numpy()))

    def spelt(form):
        return lists.assign(vector=[form.format(*map(str, row)) for row in lists.vector])

    yield STORED.to_csv(index=False)
    yield STORED[["cat", "id", "dog", "eel"]].to_csv(index=False, sep=";", decimal=",")
    yield STORED.set_index("id").rename_axis(None).set_axis(range(3), axis=1).to_csv()
    yield STORED.to_csv(index=False, header=False, sep=" ")
    for form in ("[{}, {}, {}]", "[{} {} {}]", "{{{},{},{}}}", "{}|{}|{}"):
        yield spelt(form).to_csv(index=False)


@pytest.mark.parametrize("text", list(layouts()), ids=lambda text: text[:24])
def test_a_csv_file_is_written_again_as_it_was_read(text):
    Path("stored.csv").write_text(text)
    data = jf.datasets.from_tables(NODES, EDGES, require_labels=False)
    table = OutputTable(Path("stored.csv"), data, None, OutputOptions(), [])
    np.testing.assert_array_equal(table.nodes, STORED.id)
    np.testing.assert_array_equal(table.values, STORED[NAMES])
    table.write(Path("again.csv"), ".csv", table.nodes, np.ascontiguousarray(table.values))
    assert Path("again.csv").read_text() == text


@pytest.mark.parametrize(
    "kind", [None, pa.list_(pa.float64()), pa.list_(pa.float32(), 3), pa.large_list(pa.float32())]
)
def test_parquet_keeps_its_types_and_neighbours_are_found_by_id(unhardened, kind):
    columns = {name: STORED[name].astype(float) for name in NAMES}
    if kind is not None:
        columns = {"embedding": pa.array(STORED[NAMES].to_numpy().tolist(), kind)}
    pq.write_table(pa.table({"node_id": STORED.id.astype("int32"), **columns}), "stored.parquet")
    assert run("--task regression --outputs stored.parquet --out new.parquet") == 0
    written = pq.read_table("new.parquet")
    assert written.schema == pq.read_schema("stored.parquet")
    assert written["node_id"].to_pylist() == list(IDS[IS_NEW])

    linked = np.zeros((200, 200))
    linked[EDGES.source, EDGES.target] = linked[EDGES.target, EDGES.source] = 1
    linked = linked[IS_NEW][:, ~IS_NEW]
    linked[linked.sum(axis=1) == 0] = 1
    expected = linked @ LOGITS[~IS_NEW] / linked.sum(axis=1, keepdims=True)
    found = np.column_stack([cells.to_pylist() for cells in written.columns[1:]])
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_outputs_in_the_node_table_are_no_features_and_ids_stay_text(unhardened, capsys):
    ids = pd.Series([f"={node}" for node in IDS])
    NODES.join(STORED[NAMES]).assign(node_id=ids).to_csv("nodes.csv", index=False)
    EDGES.map(ids.get).to_csv("edges.csv", index=False)
    assert run("--outputs nodes.csv --output-columns cat,dog,eel") == 0
    assert unhardened[0].nodes.shape == (200, 3)
    assert "for the new nodes: 'cat', 'dog', 'eel'" in capsys.readouterr().err
    assert list(pd.read_csv("new.csv").node_id) == [f"'={node}" for node in IDS[IS_NEW]]


def test_without_new_nodes_the_file_has_only_its_header():
    pd.DataFrame(LOGITS, columns=NAMES).rename_axis("id").to_csv("stored.csv")
    assert run() == 0
    assert Path("new.csv").read_text() == "id,cat,dog,eel\n"


@pytest.mark.parametrize(
    ("stored", "flags", "message"),
    [
        (pd.concat([STORED, STORED[:1]]), "", "row 162, column 'id': '199' is already the id"),
        (STORED.assign(id=STORED.id + 2), "", "row 2, column 'id': '201' is no node of the graph"),
        (STORED.assign(dog=STORED.dog.mask(STORED.id == 198)), "", "row 3, column 'dog': the cell"),
        (STORED.assign(dog=["big", *STORED.dog[1:]]), "", "row 2, column 'dog': 'big' is not"),
        (
            STORED.assign(dog=STORED.dog.astype(str).replace("^-(.*)", r"(\1)", regex=True)),
            "",
            "'dog'",
        ),
        (STORED.assign(guess=STORED.id % 3), "", "Only 'guess' has whole numbers"),
        (STORED.assign(more="[1, 2]"), "", "--output-columns"),
        (STORED.assign(cat="a", dog="b", eel="c"), "", "has no outputs"),
        (STORED.rename(columns={"id": "key"}), "", "no column of ids"),
        (STORED.abs(), "", "pass --no-probabilities"),
        (STORED, "--probabilities", "no probabilities"),
        (STORED[:20], "", "needs 30 nodes with both stored outputs and edges"),
        (STORED[:0], "", "a header but no outputs"),
        (STORED, "--out stored.csv", "would overwrite"),
        (STORED, "--out edges.csv", "would overwrite"),
        (STORED, "--out new.xlsx", "must end in"),
        (STORED, "--user-out users.csv", "Give either --outputs and --out, or all"),
    ],
)
def test_bad_input_ends_in_one_message_and_changes_no_file(folder, capsys, stored, flags, message):
    stored.to_csv("stored.csv", index=False)
    Path("new.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert run(flags) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


TWO_KINDS = "--users users.csv --items items.csv --edges seen.csv --task link"
BOTH = "--user-outputs u.csv --item-outputs i.csv --user-out new-u.csv --item-out new-i.csv"


@pytest.fixture
def shop():
    """Users and items with the same ids, whose embeddings have opposite signs in the last place."""
    NODES.rename(columns={"node_id": "userId"}).to_csv("users.csv", index=False)
    titles = [f"{NAMES[c]} book no{RNG.integers(9)}" for c in CLASSES]
    pd.DataFrame({"itemId": IDS, "title": titles, "code": IDS % 2}).to_csv("items.csv", index=False)
    seen = EDGES[~(IS_NEW[EDGES.source] | IS_NEW[EDGES.target])]
    seen.set_axis(["userId", "itemId"], axis=1).to_csv("seen.csv", index=False)
    tables = {"user": STORED.assign(side=-0.5), "item": STORED.assign(side=0.5)}
    for kind, table in tables.items():
        table.iloc[:, :: 1 if kind == "user" else -1].to_csv(f"{kind[0]}.csv", index=False)
    pd.concat(tables, names=["kind"]).reset_index("kind").to_csv("both.csv", index=False)


@pytest.mark.slow
def test_cold_users_and_cold_items_in_one_call(shop):
    assert run(BOTH, TWO_KINDS) == 0
    users, items = (pd.read_csv(f"new-{kind}.csv", index_col="id") for kind in "ui")
    assert list(users.index) == list(items.index) == list(IDS[IS_NEW])
    assert list(items) == list(users)[::-1]
    items = items[list(users)]
    assert users.side.max() < 0 < items.side.min()
    best = (users.to_numpy() @ items.to_numpy().T).argmax(axis=1)
    assert (CLASSES[IS_NEW][best] == CLASSES[IS_NEW]).mean() > 0.85

    assert run("--outputs both.csv --out new.csv", TWO_KINDS) == 0
    together = pd.read_csv("new.csv", index_col=["kind", "id"])
    np.testing.assert_array_equal(together, pd.concat([users, items]))


def test_zero_rows_ratings_times_and_pairs_need_no_features(shop, capsys):
    seen = EDGES.drop_duplicates().set_axis(["userId", "itemId"], axis=1)
    seen = seen.assign(stars=np.arange(len(seen)) % 6, timestamp=np.arange(len(seen)))
    seen[:450].to_csv("seen.csv", index=False)
    pd.concat([seen[450:], seen[450:460]]).to_csv("pairs.csv", index=False)
    vectors = pd.DataFrame(np.where(IS_NEW[:, None], 0, LOGITS), columns=NAMES).assign(id=IDS)
    for kind in "ui":
        vectors.to_csv(f"{kind}.csv", index=False)
    flags = "--edges seen.csv --task link --weight-column stars --validation-pairs pairs.csv"
    assert run(BOTH, flags) == 0
    report, said = capsys.readouterr()
    assert "all zeros" in said
    held, listed = seen[450:], seen[:450]
    are_nodes = held.userId.isin(listed.userId) & held.itemId.isin(listed.itemId)
    assert f"Read {are_nodes.sum()} validation pairs" in said
    assert "on the given pairs" in " ".join(report.split())
    assert "A rating below 2.5" in report
    users = pd.read_csv("new-u.csv", index_col="id")
    assert set(users.index) == set(IDS[IS_NEW]) & set(seen[:450].userId)
    fans = np.intersect1d(users.index, seen[:450].query("stars > 2").userId)
    assert (users.loc[fans].to_numpy().argmax(axis=1) == CLASSES[fans]).mean() > 0.8


def test_neither_file_is_replaced_if_the_second_fails(
    shop, folder, unhardened, monkeypatch, capsys
):
    def write_rows(path, rows, delimiter):
        Path(path).write_text("half")
        if next(calls):
            raise OSError(28, "No space left on device")

    calls = iter(range(2))
    monkeypatch.setattr("jax_filler.datasets.tables.outputs.write_rows", write_rows)
    Path("new-u.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert run(BOTH, TWO_KINDS) == 2
    assert "new-i.csv: No space left" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
