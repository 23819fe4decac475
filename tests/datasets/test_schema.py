"""The schema is decided once: it can be shown, changed and passed back, and no batch alters it."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.preprocessing import MultiLabelBinarizer

from jax_filler.datasets import Schema, from_tables
from jax_filler.datasets.tables.graph import read_pairs
from jax_filler.errors import InputError
from jax_filler.graph.periods import times_of

ROWS = np.arange(40)
NODES = pd.DataFrame(
    {
        "key": ROWS,
        "kind": np.array(["cat", "dog", "eel"])[ROWS % 3],
        "size": ROWS % 7 * 100.0,
        "zip": ROWS % 2 + 10115,
        "who": [f"Ann {row}" for row in ROWS],
    }
)
EDGES = pd.DataFrame({"payer": ROWS[:-1], "payee": ROWS[1:], "sum": 2})
NAMES = {"id": "key", "label": "kind", "source": "payer", "target": "payee"}
FIRST = from_tables(NODES, EDGES, **NAMES, directed=True, weight_column="sum")


def with_column(cells, name="f", **options):
    return from_tables(NODES[["key", "kind"]].assign(**{name: cells}), EDGES, **NAMES, **options)


def test_it_shows_all_that_was_decided():
    shown = str(FIRST.columns)
    for line in (
        "id: 'key'",
        "source: 'payer'",
        "directed: True",
        "weight_column: 'sum'",
        "classes: 'cat', 'dog', 'eel'",
        "numbers, scaled: 'size', 'zip'",
        "missing: 'na'",
        "reads it): 'who'",
    ):
        assert line in shown


def test_passed_back_it_needs_no_option_and_comes_out_the_same(contents):
    schema = Schema.from_dict(json.loads(json.dumps(FIRST.columns.as_dict())))
    again = from_tables(NODES.iloc[::-1, ::-1], EDGES.iloc[:, ::-1], columns=schema)
    assert again.columns == FIRST.columns
    assert contents(again) == contents(FIRST)
    assert again.graph.edges.tolist() == [2] * 39


def test_a_change_refits_only_the_column_that_it_names():
    schema = FIRST.columns.changed(categories="zip", directed=False)
    data = from_tables(NODES.assign(size=NODES["size"] + 1), EDGES, columns=schema)
    assert data.feature_names == ("size", "zip=10115", "zip=10116")
    assert (data.columns.features[0], data.graph.n_edge) == (FIRST.columns.features[0], 78)
    assert from_tables(NODES, EDGES, columns=schema, ignore="size").feature_names[0] == "zip=10115"
    with pytest.raises(InputError, match="categroies"):
        schema.changed(categroies="zip")


def test_classes_keep_their_numbers_and_a_new_one_is_refused():
    later = NODES.assign(kind=NODES.kind.replace("cat", "EEL"))
    data = from_tables(later, EDGES, columns=FIRST.columns)
    assert (data.labels[:3].tolist(), data.class_names) == ([2, 1, 2], FIRST.class_names)
    with pytest.raises(InputError, match=r"row 1, column 'kind': 'fox' .* --unlabelled"):
        from_tables(NODES.replace("cat", "fox"), EDGES, columns=FIRST.columns)


def test_the_ends_of_edges_are_not_guessed_again():
    renamed = EDGES.set_axis(["to_account", "from_account", "sum"], axis=1)
    with pytest.raises(InputError, match="one column 'payer' for --source-column"):
        from_tables(NODES, renamed, columns=FIRST.columns)


@pytest.mark.parametrize(("word", "missing"), [("N/A", None), ("unknown", None), ("-9", [-9])])
def test_missing_means_the_same_in_every_kind_of_column(contents, word, missing):
    full = NODES.assign(
        colour=["red", "blue"] * 20,
        day=[f"2024-01-{1 + row % 9:02}" for row in ROWS],
        genres=["a|b", "b|c", "c", "a"] * 10,
        title=[f"on w{row % 5} and w{row % 7} by x{row % 3}" for row in ROWS],
    ).astype(str)
    if missing:
        full = full.drop(columns="who")

    def read(gap):
        gaps = dict.fromkeys(full.columns[1:], gap)
        nodes = pd.concat([full[:30], full[30:].assign(**gaps)])
        return from_tables(nodes, EDGES, **NAMES, missing=missing, text="title")

    assert contents(read(word)) == contents(read(""))
    assert (read(word).labels[30:] == -1).all()


def test_a_missing_word_can_be_a_category():
    regions = ["EU", "NA"] * 20
    assert with_column(regions).feature_names == ("f=EU", "f (missing)")
    assert with_column(regions, missing="").feature_names == ("f=EU", "f=NA")


@pytest.mark.parametrize(
    ("spell", "options"), [("|".join, {}), (list, {}), (str, {}), ("; ".join, {"tags": "f"})]
)
def test_tags_equal_those_of_scikit_learn(spell, options):
    rng, names = np.random.default_rng(0), ["Action", "Comedy", "Film Noir", "Sci-Fi"]
    lists = [rng.choice(names, rng.integers(4), replace=False).tolist() for _ in ROWS]
    data = with_column(list(map(spell, lists)), **options)
    assert data.feature_names == tuple(f"f={name}" for name in names)
    np.testing.assert_array_equal(data.graph.nodes, MultiLabelBinarizer().fit_transform(lists))


def test_prose_stays_prose_beside_one_common_text_and_without_spaces():
    repeated = ["gift card"] * 12 + [f"the w{k % 5} of w{k % 7}" for k in range(28)]
    assert with_column(repeated, "description").columns.features[0].kind == "text"
    words = ["ตลาด", "ธนาคาร", "ราคา", "สนาม", "ประเทศ", "เวลา", "งาน"]
    titles = [words[row % 2] + words[2 + row % 5] + words[row % 7] for row in ROWS]
    data = with_column(titles, "title")
    has_market = data.graph.nodes[:, data.feature_names.index("title: ต ล")] > 0
    assert has_market.tolist() == ["ตลาด" in title for title in titles]


@pytest.mark.parametrize("place", range(3))
def test_a_list_keeps_its_length_if_one_of_its_places_is_left_out(place):
    vectors = np.insert(np.c_[ROWS % 4, ROWS % 5], place, ROWS % 3, axis=1)  # a copy of the label
    data = with_column(vectors.tolist())
    np.testing.assert_array_equal(data.graph.nodes, np.delete(vectors, place, axis=1))


@pytest.mark.parametrize("name", ["fold_change_1", "mask_2", "split_test_score"])
def test_a_name_alone_makes_no_split(name):
    assert with_column(ROWS % 7 / 4, name).feature_names == (name,)


def test_a_hash_in_an_id_begins_no_comment(tmp_path):
    ids = ["#a", "%b", "c", "#d"]
    (tmp_path / "edges").write_text("# Who follows whom\n#a,%b\n%b,c\n# and later\n#d,#a\n")
    data = from_tables(pd.DataFrame({"id": ids, "f": 0.5}), tmp_path / "edges", task="link")
    assert data.graph.n_edge == 6


def test_edges_alone_are_a_graph_of_one_kind_or_two():
    one = from_tables(edges=pd.DataFrame({"source": [1, 2], "target": [2, 3]}), task="link")
    assert (one.node_ids, one.feature_names, one.is_item) == (("1", "2", "3"), ("node",), None)
    two = from_tables(edges=pd.DataFrame({"user_id": [1, 2], "movie_id": [2, 3]}), task="link")
    assert (two.node_ids, two.is_item.sum()) == (("1", "2", "2", "3"), 2)
    with pytest.raises(InputError, match=r"may number different things.*--two-kinds"):
        from_tables(edges=pd.DataFrame({"who": [1, 2], "what": [2, 3]}), task="link")


def test_ratings_keep_their_zeros_and_their_times_and_further_pairs_their_spaces():
    columns = ["user_id:token", "item_id:token", "stars", "timestamp"]
    ratings = pd.DataFrame([(1, 1, 0, 30), (2, 1, 5, 10), (2, 7, 3, 20)], columns=columns)
    data = from_tables(edges=ratings, two_kinds=True, weight_column="stars")
    assert sorted(data.graph.edges) == [0, 0, 3, 3, 5, 5]
    assert times_of(data.graph).tolist() == [2, 0, 0, 1]
    later = pd.DataFrame([(7, 1), (1, 2), (9, 1)], columns=columns[1::-1])
    assert read_pairs(later, data, []).tolist() == [[0, 3], [1, 2]]


@pytest.mark.parametrize("odd", [0.5, np.nan, -999.0])
def test_typed_lists_give_the_features_of_the_same_lists_as_text(odd):
    rows = np.random.default_rng(0).normal(size=(30, 3)) * [1, 1e3, 1e-3]
    nodes = pd.DataFrame({"id": range(30), "age": rows[:, 0] + 40, "x": rows.tolist()})
    edges = pd.DataFrame({"source": range(29), "target": range(1, 30)})
    columns = from_tables(nodes, edges, task="link", missing=["-999"]).columns
    rows[4, 1] = odd
    typed, written = (
        from_tables(nodes.assign(x=cells), edges, columns=columns).graph.nodes
        for cells in (rows.tolist(), list(map(str, rows.tolist())))
    )
    np.testing.assert_allclose(typed, written, rtol=1e-6)
    assert (abs(typed[4, 2]) < 1e-6) == (odd != 0.5)  # A gap is filled with the mean.
