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
            "colour": gappy(rng.choice(["red", "None", 'a "b", c', "grün"], count)),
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
    assert len(expected.columns.features) == 6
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


@pytest.mark.parametrize("other", ["Red", "red.", "\uff52\uff45\uff44"])
def test_one_word_typed_in_two_ways_is_one_category(contents, other):
    clean, typed = (
        from_tables(NODES.assign(colour=["red", "red", word, "blue", "blue"] * 6), EDGES)
        for word in ("red", other)
    )
    assert contents(typed) == contents(clean)
    assert f"'red', '{other}'" in " ".join(typed.notes)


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
        ("id,label", "paying_account,paid_account"),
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


def test_the_numbers_that_pandas_gives_columns_are_a_header(from_files, contents):
    nodes = NODES[["label", "id", "size"]].set_axis(range(3), axis=1)
    expected = from_files(NODES.rename(columns={"size": "2"}))
    assert contents(from_files(nodes, id="1", label="0")) == contents(expected)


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
        ("Row No.", ROWS + 1),
        ("tags", [str([1] * (row % 5) + [row]) for row in ROWS.tolist()]),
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


SPELLINGS = {
    "list": str,
    "tuple": lambda row: str(tuple(row)),
    "NumPy": lambda row: np.array2string(np.array(row), max_line_width=16),
    "NumPy's repr": lambda row: repr(np.float32(row)),
    "NumPy's scalars": lambda row: str(list(np.float32(row))),
    "exponents": lambda row: "[" + " ".join(f"{value:+.4E}" for value in row) + "]",
    **{
        form: lambda row, form=form: form.format(*row)
        for form in ("tensor([[{}, {}, {}]])", "c({}, {}, {})", "{{{},{},{}}}")
    },
    **{
        mark: lambda row, mark=mark: mark.join(f"{value:g}" for value in row)
        for mark in (",", ", ", " ", ";", "|")
    },
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_lists_of_numbers_are_spread(from_files, spelling):
    vectors = np.column_stack([ROWS % 3, ROWS / 8, -ROWS / 4])
    written = list(map(SPELLINGS[spelling], vectors.tolist()))
    data = from_files(NODES.assign(size=written))
    assert data.feature_names == ("size[0]", "size[1]", "size[2]")
    np.testing.assert_array_equal(data.graph.nodes, vectors)


def test_a_missing_list_is_a_gap(from_files, contents):
    cells = [None, *np.column_stack([ROWS / 8, -ROWS / 4]).tolist()[1:]]
    data = from_tables(NODES.assign(size=cells), EDGES)
    np.testing.assert_allclose(data.graph.nodes[0], [0, 1, 0, 1], atol=1e-6)
    assert contents(from_files(NODES.assign(size=cells))) == contents(data)


@pytest.mark.parametrize("form", ["1,{:03},567", "{},5", "1 {:03}", "1,23,1{:02}"])
def test_one_number_is_no_list(form):
    data = from_tables(NODES.assign(size=list(map(form.format, ROWS))), EDGES)
    assert data.feature_names == ("size",)


@pytest.mark.parametrize("names", [("Edges", "Nodes"), ("Sheet1", "Sheet2")])
def test_a_workbook_equals_its_csv_files(tmp_path, contents, names):
    nodes, edges = mixed_tables(3)
    nodes = nodes.assign(amount=nodes.amount.round(2), share=np.arange(60) % 7 / 100)
    with pd.ExcelWriter(path := tmp_path / "graph.xlsx") as book:
        edges.to_excel(book, sheet_name=names[0], index=False)
        nodes.to_excel(book, sheet_name=names[1], index=False, startrow=2)
        book.sheets[names[1]]["A1"] = "Customers, May"
        for cell in book.sheets[names[1]]["J"]:
            cell.number_format = "0%"
    expected = from_tables(nodes.assign(share=nodes.share.map("{:.0%}".format)), edges)
    found = from_tables(path, path)
    assert contents(found) == contents(expected)
    assert found.columns.features[-1].unit == "%"


@pytest.mark.parametrize("first_label", [1, 7])
def test_tables_without_headers(tmp_path, contents, first_label):
    nodes = NODES.assign(label=first_label + ROWS % 2)
    edges = EDGES.assign(weight=1)
    for name, table in (("n", nodes), ("e", edges)):
        table.to_csv(tmp_path / name, sep="\t", header=False, index=False)
    files = tmp_path / "n", tmp_path / "e"
    data = from_tables(*files, id="1", label="2")
    assert contents(data) == contents(from_tables(nodes.rename(columns={"size": "3"}), edges))
    again = from_tables(*files, columns=data.columns, label="2")
    assert contents(again) == contents(data)
    with pytest.raises(InputError, match=r"named 1 to 3, for want of a header.*--id-column"):
        from_tables(*files)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%b %d, %Y", "%Y/%m/%d"])
def test_written_dates(from_files, contents, form):
    dates = pd.Series(pd.date_range("2024-01-01", periods=30, freq="5D"))
    written = from_files(NODES.assign(day=dates.dt.strftime(form)))
    assert contents(written) == contents(from_tables(NODES.assign(day=dates), EDGES))


@pytest.mark.parametrize("form", ["${:,.2f}", "{:.1f} %"])
def test_one_unit_throughout_a_column(from_files, contents, form):
    written = from_files(NODES.assign(size=NODES["size"].map(form.format)))
    assert contents(written) == contents(from_files())


def test_sizes_far_apart_are_scaled_in_a_folder_as_in_tables(from_files, contents):
    nodes = NODES.assign(amount=ROWS * 1e4)
    data = from_files(nodes)
    assert contents(data) == contents(from_tables(nodes, EDGES))
    np.testing.assert_allclose(data.graph.nodes.std(axis=0), 1, 1e-5)
    np.testing.assert_array_equal(from_files(nodes, scale=False).graph.nodes[:, 1], ROWS * 1e4)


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


@pytest.mark.parametrize(
    ("nodes", "edges", "options", "message"),
    [
        (None, EDGES, {}, "Without a node table there are no features"),
        (NODES.rename(columns={"id": "key"}), EDGES, {}, "only 'key', .* --id-column"),
        (NODES, EDGES, {"ignore": "sise"}, "the column 'sise' for --ignore-columns"),
        (NODES, EDGES.set_axis(["a", "b"], axis=1).assign(c=1), {}, "--source-column NAME --tar"),
        (NODES, EDGES.rename(columns={"source": "src"}).assign(From=1), {}, "'src', 'From'"),
        (NODES.assign(label=[f"Ann {r}" for r in ROWS]), EDGES, {}, "like a name.*--label-column"),
        (NODES.assign(day="01/02/2024"), EDGES, {}, "row 1, column 'day'.* day or the month first"),
        (NODES.assign(size=[1.5] * 29 + ["big"]), EDGES, {}, "row 30, .* --category-columns"),
        (NODES.assign(train_mask=True, val_mask=ROWS > 9), EDGES, {}, "row 11, .* another mask"),
        (NODES.assign(split="train", test_mask=ROWS > 9), EDGES, {}, "different splits"),
        (NODES.assign(id=ROWS + 99, key=ROWS), EDGES, {}, "'key' has them: --id-column key"),
        (NODES.assign(id=ROWS + 99), EDGES, {}, "29 of 29 edges .* Check --id-column"),
        (NODES.assign(size=["[1 2]"] * 29 + ["[1]"]), EDGES, {}, "row 30, .* length is 1"),
        (NODES.assign(size=["1 23"] + ["1 234"] * 29), EDGES, {}, "row 1, .* not a number"),
        (NODES.assign(size="[1. 2. ... 9.]"), EDGES, {}, "in place of numbers"),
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
