import numpy as np
import pandas as pd
import pytest
from sklearn import impute, preprocessing

from jax_filler.datasets import from_tables, limits, load
from jax_filler.errors import InputError

ROWS = np.arange(30)
NODES = pd.DataFrame({"id": ROWS, "label": ROWS % 2, "size": ROWS / 10})
EDGES = pd.DataFrame({"source": ROWS[:-1], "target": ROWS[1:]})
PARTS = {"train": ROWS < 16, "val": (ROWS >= 16) & (ROWS < 22), "test": ROWS >= 22}


def mixed_tables(seed, count=60):
    rng = np.random.default_rng(seed)

    def gappy(values):
        return pd.Series(values).mask(rng.random(count) < 0.15)

    numbers = pd.Series(rng.permutation(1000)[:count])
    ids = [numbers, numbers.astype(float), numbers.map("{:04}".format), numbers.map("é {}x".format)]
    nodes = pd.DataFrame(
        {
            "id": ids[seed % 4],
            "label": gappy(rng.choice([["a", "b"], [0, 1], [True, False]][seed % 3], count)),
            "amount": gappy(rng.lognormal(8, 2, count)),
            "visits": gappy(rng.integers(-5, 50, count)),
            "flag": rng.random(count) < 0.5,
            "colour": gappy(rng.choice(["red", "NA", 'a "b", c', "grün"], count)),
            "city": pd.Categorical(rng.choice(["x", "y"], count)),
            "joined": gappy(pd.to_datetime(rng.integers(1.5e9, 1.7e9, count), unit="s")),
            "remark": [f"line\n{row}" for row in range(count)],
        }
    )
    ends = nodes["id"].to_numpy()[rng.integers(count, size=(2, 150))]
    return nodes, pd.DataFrame({"source": ends[0], "target": ends[1]})


@pytest.fixture
def from_files(tmp_path):
    def read(nodes=NODES, edges=EDGES, **options):
        for name, table in (("nodes.csv", nodes), ("edges.csv", edges)):
            text = table if isinstance(table, str) else table.to_csv(index=False)
            (tmp_path / name).write_text(text)
        return load(tmp_path, **options)

    return read


@pytest.mark.parametrize("seed", range(12))
def test_a_frame_its_csv_and_its_parquet_give_the_same_dataset(tmp_path, contents, seed):
    tables = mixed_tables(seed)
    expected = from_tables(*tables)
    assert len(expected.columns.columns) == 6
    text = ["csv", "tsv", "csv.gz", "tsv.bz2", "csv.xz", "csv.zip"][seed % 6]
    for name, table in zip("ne", tables, strict=True):
        shuffled = table.sample(frac=1, random_state=seed)
        shuffled.to_csv(tmp_path / f"{name}.{text}", sep="\t" if "tsv" in text else ",")
        shuffled.to_parquet(tmp_path / f"{name}.parquet")
    for suffix in (text, "parquet"):
        found = from_tables(tmp_path / f"n.{suffix}", tmp_path / f"e.{suffix}")
        assert contents(found) == contents(expected)


def test_features_equal_those_of_scikit_learn():
    nodes, edges = mixed_tables(0)
    data = from_tables(nodes, edges)
    found = pd.DataFrame(data.graph.nodes, columns=data.feature_names)
    nodes = nodes.sort_values("id").assign(
        joined=lambda t: (t.joined - t.joined.min()).dt.total_seconds()
    )
    names = ["amount", "visits", "joined"]
    scaled = preprocessing.StandardScaler().fit_transform(nodes[names])
    expected = impute.SimpleImputer(add_indicator=True).fit_transform(scaled)
    np.testing.assert_allclose(
        found[names + [f"{n} (missing)" for n in names]], expected, atol=1e-5
    )
    encoder = preprocessing.OneHotEncoder(sparse_output=False)
    expected = encoder.fit_transform(nodes[["colour"]].fillna("~"))
    names = [f"colour={c}" if c != "~" else "colour (missing)" for c in encoder.categories_[0]]
    np.testing.assert_array_equal(found[names], expected)
    np.testing.assert_array_equal(found["flag"], nodes["flag"])


def test_a_fitted_transform_reads_another_table_alike():
    colours = ["red"] * 15 + ["blue"] * 14 + ["teal"]
    columns = from_tables(NODES.assign(colour=colours), EDGES).columns
    assert columns.feature_names == ("size", "colour=blue", "colour=red", "colour (other)")
    nodes = pd.DataFrame({"Colour": ["pink", "red"], "id": [0, 1], "size": [None, 2.9]})
    data = from_tables(nodes, EDGES[:1], columns=columns, require_labels=False)
    size = (2.9 - 1.45) / NODES["size"].std(ddof=0)
    np.testing.assert_allclose(data.graph.nodes, [[0, 0, 0, 1], [size, 0, 1, 0]], atol=1e-6)
    assert "unseen categories of 'Colour': 'pink'" in " ".join(data.notes)


@pytest.mark.parametrize("other", ["Red", "red.", "\uff52\uff45\uff44", "blue"])
def test_categories_that_may_be_one_word_are_named(other):
    data = from_tables(NODES.assign(colour=["red", other] * 15), EDGES)
    assert f"colour={other}" in data.feature_names
    assert any("categories of 'colour' apart" in note for note in data.notes) == (other != "blue")


def test_categories_past_the_limit_are_pooled(monkeypatch):
    monkeypatch.setattr(limits, "MAX_CATEGORIES", 2)
    data = from_tables(NODES.assign(zip=np.minimum(ROWS // 4, 5)), EDGES, categories="zip")
    assert data.feature_names == ("size", "zip=0", "zip=5", "zip (other)")
    assert data.graph.nodes[:, 1:].sum(axis=0).tolist() == [4, 10, 16]


@pytest.mark.parametrize(
    ("node_header", "edge_header"),
    [
        ("Id,Label", "Source,Target"),
        ("personId:ID(Person),:LABEL", ":START_ID(Person),:END_ID(Person)"),
        ("node_id,label", "src_id,dst_id"),
        ("id,label", "from,to"),
        ("id,label", "payer,payee"),
    ],
)
def test_usual_headers_need_no_flag(from_files, contents, node_header, edge_header):
    nodes = NODES.set_axis([*node_header.split(","), "size"], axis=1).assign(timeset=None)
    edges = EDGES.set_axis(edge_header.split(","), axis=1)
    assert contents(from_files(nodes, edges)) == contents(from_files())


@pytest.mark.parametrize("above", ["", "# Nodes: 30, Edges: 29\n# FromNodeId\tToNodeId\n"])
@pytest.mark.parametrize("between", ["\t", " ", ","])
def test_lists_without_a_header(from_files, contents, above, between):
    edges = above + EDGES.to_csv(index=False, header=False, sep=between)
    assert contents(from_files(edges=edges)) == contents(from_files())


def test_ids_saved_as_floats(from_files, contents):
    clean = contents(from_files())
    assert contents(from_files(edges=EDGES.astype(float))) == clean
    assert contents(from_files(NODES.astype({"id": float}))) == clean
    assert contents(from_tables(NODES.set_index("id"), EDGES.astype(float))) == clean


@pytest.mark.parametrize(
    "columns",
    [
        {f"{part}_mask": mask for part, mask in PARTS.items()},
        {f"is {part}": np.where(mask, "t", "f") for part, mask in PARTS.items()},
        {part: mask.astype(int) for part, mask in PARTS.items()},
        {"subset": np.select(list(PARTS.values()), list(PARTS), "")},
    ],
)
def test_a_split_is_never_a_feature(from_files, columns):
    data = from_files(NODES.assign(**columns))
    np.testing.assert_array_equal(data.split, list(PARTS.values()))
    assert data.feature_names == ("size",)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("index", ROWS),
        ("Unnamed: 0", ROWS),
        ("userId", ROWS * 7),
        ("train_mask_2", ROWS % 2),
        ("title", [f"On {row}" for row in ROWS]),
        ("timeset", None),
    ],
)
def test_what_is_no_feature_is_left_out_and_named(from_files, name, cells):
    data = from_files(NODES.assign(**{name: cells}))
    assert data.feature_names == ("size",)
    assert any(note.startswith("Ignored") and repr(name) in note for note in data.notes)


def test_lists_of_numbers_are_spread(from_files):
    vectors = np.column_stack([ROWS / 8, -ROWS / 4])
    written = [f"{first}, {second}" for first, second in vectors]
    for data in (
        from_tables(NODES.assign(size=list(vectors)), EDGES),
        from_files(NODES.assign(size=written)),
    ):
        assert data.feature_names == ("size[0]", "size[1]")
        np.testing.assert_array_equal(data.graph.nodes, vectors)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y", "%Y/%m/%d"])
def test_written_dates(from_files, contents, form):
    dates = pd.Series(pd.date_range("2024-01-01", periods=30, freq="5D"))
    written = from_files(NODES.assign(day=dates.dt.strftime(form)))
    assert contents(written) == contents(from_tables(NODES.assign(day=dates), EDGES))


@pytest.mark.parametrize("form", ["${:,.2f}", "{:.1f} %"])
def test_one_unit_throughout_a_column(from_files, contents, form):
    written = from_files(NODES.assign(size=NODES["size"].map(form.format)))
    assert contents(written) == contents(from_files())


def test_sizes_far_apart_are_scaled_or_in_a_folder_warned_of(from_files):
    nodes = NODES.assign(amount=ROWS * 1e4)
    kept = from_files(nodes)
    np.testing.assert_array_equal(kept.graph.nodes[:, 1], ROWS * 1e4)
    assert "--features standardise" in " ".join(kept.notes)
    assert "--features" not in " ".join(from_files().notes)
    np.testing.assert_allclose(from_tables(nodes, EDGES).graph.nodes.std(axis=0), 1, 1e-5)


def test_edges_to_unknown_nodes_are_counted_or_dropped():
    edges = EDGES.assign(weight=ROWS[1:])
    with pytest.raises(
        InputError, match=r"3 of 29 edges .* '27', '28', '29'.*--drop-unknown-edges"
    ):
        from_tables(NODES[:27], edges)
    data = from_tables(
        NODES[:27], edges, drop_unknown_edges=True, weight_column="weight", directed=True
    )
    assert data.graph.edges.tolist() == data.graph.receivers.tolist() == list(range(1, 27))


def test_a_split_by_time_keeps_late_edges_from_old_nodes():
    nodes = NODES.assign(day=pd.date_range("2024-01-01", periods=30))
    edges = EDGES.assign(day=nodes.day[1:].to_numpy())
    edges.loc[0, "day"] = pd.Timestamp("2024-01-25")
    data = from_tables(nodes, edges, time="day", directed=True)
    assert [np.flatnonzero(mask)[0] for mask in data.split] == [0, 18, 24]
    assert data.arrival.tolist() == [0] * 24 + [1, 2, 3, 4, 5, 6]
    assert (data.feature_names, data.graph.senders.tolist()) == (("size",), list(range(1, 29)))
    data = from_tables(nodes, EDGES, time="day", time_cuts=["2024-01-11", "2024-01-16"])
    assert [mask.sum() for mask in data.split] == [10, 5, 15]


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "message"),
    [
        (None, EDGES, {}, "Without a node table there are no features"),
        (NODES.rename(columns={"id": "key"}), EDGES, {}, "only 'key', .* --id-column"),
        (NODES, EDGES, {"ignore": "sise"}, "one column 'sise' for --ignore-columns"),
        (NODES, EDGES.set_axis(["a", "b"], axis=1).assign(c=1), {}, "--source-column NAME --tar"),
        (NODES, EDGES.rename(columns={"source": "src"}).assign(From=1), {}, "'src', 'From'"),
        (NODES.assign(label=[f"Ann {r}" for r in ROWS]), EDGES, {}, "like a name.*--label-column"),
        (NODES.assign(day="01/02/2024"), EDGES, {}, "row 1, column 'day'.* day or the month first"),
        (NODES.assign(size=[1.5] * 29 + ["big"]), EDGES, {}, "row 30, .* --category-columns"),
        (NODES.assign(train_mask=True, val_mask=ROWS > 9), EDGES, {}, "row 11, .* another mask"),
        (NODES.assign(split="train", test_mask=ROWS > 9), EDGES, {}, "different splits"),
        (NODES.assign(year=ROWS % 2), EDGES, {"time": "year"}, "2 different times"),
        (NODES.assign(year=ROWS), EDGES, {"time": "year", "time_cuts": [5, 99]}, "other --time-c"),
    ],
)
def test_doubts_name_the_column_and_the_flag(nodes, edges, options, message):
    with pytest.raises(InputError, match=message):
        from_tables(nodes, edges, **options)


def test_the_county_tables_as_published(real_data):
    folder = real_data("county_election") / "county_election"
    data = from_tables(
        folder / "counties.csv", folder / "borders.csv", id="FIPS", label="margin_2016"
    )
    table = pd.read_csv(
        folder / "counties.csv", encoding="latin-1", thousands=",", dtype={"FIPS": str}
    )
    income = table.set_index("FIPS").loc[list(data.node_ids), "MedianIncome2016"]
    found = data.graph.nodes[:, data.feature_names.index("MedianIncome2016")]
    expected = ((income - income.mean()) / income.std(ddof=0)).fillna(0)
    np.testing.assert_allclose(found, expected, atol=1e-5)
