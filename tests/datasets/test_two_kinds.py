import numpy as np
import pandas as pd
import pytest
import scipy.linalg
from sklearn.preprocessing import StandardScaler

import jax_filler as jf
from jax_filler.datasets import from_tables, largest_component, load
from jax_filler.datasets.protocol import fit_preprocessing
from jax_filler.errors import InputError

RNG = np.random.default_rng(0)
USERS = pd.DataFrame({"userId": range(30), "age": RNG.integers(18, 800, 30)})
ITEMS = pd.DataFrame({"movieId": range(40), "age": RNG.random(40), "rating": [*"GR"] * 20})
SEEN = pd.DataFrame(
    {"movieId": RNG.integers(36, size=300), "userId": RNG.integers(28, size=300), "stars": 5}
)
PAIRS = set(zip(SEEN.userId.astype(str), SEEN.movieId.astype(str), strict=True))
TABLES = {"users": USERS, "items": ITEMS, "edges": SEEN}


def pairs_of(data):
    ids, graph = np.array(data.node_ids), data.graph
    assert (data.is_item[graph.senders] != data.is_item[graph.receivers]).all()
    forwards = data.is_item[graph.receivers]
    return set(zip(ids[graph.senders[forwards]], ids[graph.receivers[forwards]], strict=True))


def saved_and_loaded(columns, folder):
    jf.save(folder / "model.safetensors", {"w": np.zeros(1)}, columns=columns)
    return jf.load(folder / "model.safetensors").columns


def test_each_kind_has_its_own_ids_and_features():
    data = from_tables(users=USERS[::-1], items=ITEMS.sample(frac=1, random_state=0), edges=SEEN)
    assert data.task == "link"
    assert data.node_ids == (*map(str, range(30)), *map(str, range(40)))
    assert jf.prepare(data.graph).is_item.tolist() == [False] * 30 + [True] * 40
    assert pairs_of(data) == PAIRS
    names = "user user.age item item.age item.rating=G item.rating=R"
    assert data.feature_names == tuple(names.split())
    ages = [StandardScaler().fit_transform(table[["age"]]) for table in (USERS, ITEMS)]
    expected = scipy.linalg.block_diag(
        np.c_[np.ones(30), ages[0]], np.c_[np.ones(40), ages[1], pd.get_dummies(ITEMS.rating)]
    )
    np.testing.assert_allclose(data.graph.nodes, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("tables", "counts", "width"),
    [
        ({"items": ITEMS}, [28, 40], 5),
        ({"users": USERS}, [30, 36], 3),
        ({"users": USERS[["userId"]], "items": ITEMS}, [30, 40], 5),
        ({"two_kinds": True}, [28, 36], 2),
    ],
)
def test_a_kind_may_lack_features_or_a_table(tables, counts, width):
    data = from_tables(edges=SEEN, **tables)
    assert (np.bincount(data.is_item).tolist(), data.graph.nodes.shape[1]) == (counts, width)
    assert pairs_of(data) == PAIRS


@pytest.mark.parametrize(
    ("user", "item", "ends", "options"),
    [
        ("id", "id", ["item", "user"], {}),
        ("id", "id", ["target", "source"], {}),
        ("Customer ID", "product_id", ["product_id", "customer_id"], {}),
        ("login", "isbn", ["isbn", "login"], {"user_column": "login", "item_column": "isbn"}),
        ("id", "id", ["what", "who"], {"user_column": "who", "item_column": "what"}),
        ("key", "key", ["what", "who"], {"id": "key", "source": "who", "target": "what"}),
    ],
)
def test_a_folder_with_other_headers(tmp_path, user, item, ends, options):
    USERS.rename(columns={"userId": user}).to_csv(tmp_path / "users.csv", index=False)
    ITEMS.rename(columns={"movieId": item}).to_parquet(tmp_path / "items.parquet")
    SEEN.set_axis([*ends, "stars"], axis=1).to_csv(tmp_path / "edges.tsv", sep="\t", index=False)
    data = load(tmp_path, **options)
    assert pairs_of(data) == PAIRS
    np.testing.assert_array_equal(data.graph.nodes, from_tables(**TABLES).graph.nodes)
    assert pairs_of(load(tmp_path, columns=saved_and_loaded(data.columns, tmp_path))) == PAIRS


def test_edges_without_a_header_have_the_user_first(tmp_path):
    SEEN[["userId", "movieId", "stars"]].to_csv(tmp_path / "u.data", header=False, index=False)
    assert pairs_of(from_tables(items=ITEMS, edges=tmp_path / "u.data")) == PAIRS


def test_later_tables_are_read_as_in_training(tmp_path):
    data = from_tables(**TABLES)
    columns = saved_and_loaded(data.columns, tmp_path)
    later = from_tables(users=USERS[:3], items=ITEMS[5:9], edges=SEEN[:0], columns=columns)
    np.testing.assert_array_equal(later.graph.nodes, data.graph.nodes[[0, 1, 2, 35, 36, 37, 38]])
    with pytest.raises(InputError, match=r"columns of the users. Give their table: --users"):
        from_tables(items=ITEMS, edges=SEEN, columns=columns)
    with pytest.raises(InputError, match="--users or --items, not --nodes"):
        from_tables(USERS, SEEN, columns=columns)


def test_scales_are_redone_within_each_kind_and_a_component_keeps_its_kinds():
    data, seen = from_tables(**TABLES), np.arange(70) % 3 > 0
    features = fit_preprocessing(data, "none", seen)(data.graph.nodes)
    expected = StandardScaler().fit(ITEMS[["age"]][seen[30:]]).transform(ITEMS[["age"]])
    np.testing.assert_allclose(features[30:, [3]], expected, atol=1e-5)
    assert pairs_of(largest_component(data)) == PAIRS


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"items": ITEMS[:20]}, "column 'movieId': '.*' is not an id in the item table"),
        ({"users": USERS.assign(userId=0)}, "the user table, row 2, .* already the id"),
        ({"items": ITEMS.rename(columns={"movieId": "isbn"})}, "--item-column NAME"),
        ({"edges": SEEN.set_axis([*"abc"], axis=1)}, "--user-column NAME --item-column NAME"),
        ({"users": USERS.assign(userId=[*range(29), "Total"])}, "like a row of totals"),
        ({"ignore": "agee"}, "No table has the column 'agee'"),
        ({"task": "binary"}, "for the task 'link'"),
        ({"nodes": USERS}, "either --nodes, or --users"),
    ],
)
def test_doubts_name_the_table_and_the_flag(changes, message):
    with pytest.raises(InputError, match=message):
        from_tables(**TABLES | changes)


@pytest.mark.parametrize(
    ("own", "other"), [("userId", "movieId"), ("userId", "cafe"), ("id", "item")]
)
def test_numbers_of_other_things_are_not_taken_for_the_nodes(own, other):
    nodes = USERS.rename(columns={"userId": own})
    edges = pd.DataFrame({"userId": SEEN.userId, other: SEEN.movieId % 30})
    with pytest.raises(InputError, match=f"'{other}' may number different things.*--items"):
        from_tables(nodes, edges, id=own, task="link")
    asked = from_tables(nodes, edges, id=own, task="link", source="userId", target=other)
    friends = from_tables(nodes, edges.rename(columns={other: "otherUserId"}), id=own, task="link")
    np.testing.assert_array_equal(friends.graph.senders, asked.graph.senders)


IS_ITEM = np.arange(70) >= 30
ONE_TABLE = pd.DataFrame({"id": range(70), "size": RNG.random(70), "colour": [*"rgbbg"] * 14})
LINKS = pd.DataFrame({"source": SEEN.userId, "target": SEEN.movieId + 30})
BOTH_WAYS = pd.concat([LINKS, LINKS.set_axis(["target", "source"], axis=1)[:100]])


@pytest.mark.parametrize("edges", [LINKS, BOTH_WAYS], ids=["one way", "both ways"])
@pytest.mark.parametrize("told_by", ["words", "flags", "gaps", "prefixes"])
def test_kinds_in_one_table_are_found_for_edgeless_nodes_too(tmp_path, told_by, edges):
    nodes = ONE_TABLE.assign(
        **{
            "words": {"type": np.where(IS_ITEM, "film", "person")},
            "flags": {"is_person": ~IS_ITEM},
            "gaps": {"price": ONE_TABLE["size"].where(IS_ITEM)},
            "prefixes": {"id": np.where(IS_ITEM, "z", "u") + ONE_TABLE.id.astype(str)},
        }[told_by]
    )
    edges = edges.map(nodes.id.get)
    data = from_tables(nodes, edges, task="link")
    np.testing.assert_array_equal(data.is_item, IS_ITEM)
    again = from_tables(
        nodes, edges[:0], columns=saved_and_loaded(data.columns, tmp_path), task="link"
    )
    np.testing.assert_array_equal(again.is_item, IS_ITEM)
    alike = pd.DataFrame({"source": nodes.id[[0]], "target": nodes.id[1]})
    with pytest.raises(InputError, match=r"are of one kind.*--no-two-kinds"):
        from_tables(nodes, alike, columns=data.columns, task="link")


def test_where_only_the_edges_tell_a_note_names_the_edgeless():
    data = from_tables(ONE_TABLE, LINKS, task="link")
    np.testing.assert_array_equal(data.is_item, np.arange(70) >= 28)
    assert "Took 6 nodes without edges for items" in " ".join(data.notes)


def test_one_kind_stays_one():
    chain = pd.DataFrame({"source": range(69), "target": range(1, 70)})
    assert from_tables(ONE_TABLE.assign(odd=ONE_TABLE.id % 2), chain, task="link").is_item is None
    assert from_tables(ONE_TABLE, LINKS, task="link", two_kinds=False).is_item is None
    assert from_tables(ONE_TABLE, LINKS, label="colour").is_item is None
    earlier = from_tables(ONE_TABLE, chain, task="link").columns
    assert from_tables(ONE_TABLE, LINKS, task="link", columns=earlier).is_item is None
    for seed in range(10):
        ends = np.random.default_rng(seed).integers(70, size=(10 + 20 * seed, 2))
        assert from_tables(ONE_TABLE, pd.DataFrame(ends), task="link").is_item is None
