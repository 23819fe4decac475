"""A later table, read with a saved model's columns, gives each cell the feature that it had."""

import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.datasets import from_tables, match_features
from jax_filler.errors import InputError

NO_EDGES = pd.DataFrame({"source": [], "target": []})


@pytest.fixture
def read(tmp_path):
    def from_cells(columns=None, **cells):
        pd.DataFrame(cells).to_csv(tmp_path / "nodes.csv", sep=";", index_label="id")
        return from_tables(tmp_path / "nodes.csv", NO_EDGES, columns=columns, require_labels=False)

    return from_cells


@pytest.fixture
def saved_and_loaded(tmp_path):
    def of(**described):
        jf.save(tmp_path / "model", {"params": np.ones(1)}, **described)
        return jf.load(tmp_path / "model")

    return of


@pytest.mark.parametrize(
    ("trained", "later"),
    [
        (["20.500", "1.250.000"], "20.500"),
        (["20,500", "1,250,000"], "20,500"),
        (["20,500", "0,5"], "20,500"),
        (["20.500", "1.250.000"], "20500"),
        (["01/02/2024", "25/03/2024"], "01/02/2024"),
        (["01/02/2024", "03/25/2024"], "01/02/2024"),
        (["01/02/2024", "25/03/2024"], "2024-02-01"),
        (["12%", "70%"], "12 %"),
        (["$12", "$70"], "12"),
        (["12", "70"], "€12"),
        (["Premium", "basic"], "PREMIUM"),
        (["yes", "no"], "True"),
        (["[1, 2]", "[3, 4]"], "1,2"),
    ],
)
def test_a_cell_means_what_it_did(read, saved_and_loaded, trained, later):
    first = read(f=trained * 2)
    columns = saved_and_loaded(columns=first.columns).columns
    assert columns == first.columns
    np.testing.assert_array_equal(read(columns, f=[later]).graph.nodes, first.graph.nodes[:1])


def test_the_decimal_mark_of_one_column_serves_the_others(read):
    columns = read(f=[1, 2], g=["0,5", "1,5"]).columns
    assert read(columns, f=["1.500"], g=[1]).graph.nodes.tolist() == [[1500, 1]]


def test_a_table_that_shows_another_decimal_mark_needs_it_named_only_where_it_matters(read):
    columns = read(f=["0,5", "1,5"], g=["0,5", "1,5"]).columns
    assert read(columns, f=["1.25"], g=["0.5"]).graph.nodes.tolist() == [[1.25, 0.5]]
    later = {"f": ["1.500"], "g": ["0.5"]}
    with pytest.raises(InputError, match=r"row 2, column 'f': .* --decimal-mark"):
        read(columns, **later)
    assert read(columns.changed(decimal_mark="."), **later).graph.nodes.tolist() == [[1.5, 0.5]]


def test_so_does_one_that_shows_another_order_of_day_and_month(read):
    columns, later = read(f=["01/02/2024", "25/03/2024"]).columns, ["02/01/2024", "03/25/2024"]
    with pytest.raises(InputError, match=r"row 2, column 'f': .* --day-first"):
        read(columns, f=later)
    assert read(columns.changed(day_first=False), f=later).graph.nodes.tolist() == [[-1], [1]]


@pytest.mark.parametrize(
    ("trained", "later", "message"),
    [
        (["12%", "70%"], "0.12", "had the sign %"),
        (["0.12", "0.7"], "12%", "had no percent sign"),
        (["$12", "$70"], "€12", r"had the sign \$"),
        (["[1, 2]", "[3, 4]"], "[1, 2, 3]", "length is 3, but should be 2"),
        (["[1, 2]", "[3, 4]"], "[1]", "length is 1, but should be 2"),
    ],
)
def test_a_cell_that_may_mean_something_else_is_refused(read, trained, later, message):
    with pytest.raises(InputError, match=message):
        read(read(f=trained).columns, f=[later])


def test_gaps_and_unseen_categories(read):
    columns = read(size=[1, 3] * 3, colour=["red"] * 3 + ["blue"] * 2 + ["teal"]).columns
    assert columns.feature_names == ("size", "colour=blue", "colour=red", "colour (other)")
    data = read(columns, Colour=["pink", "red"], size=[None, 4])
    np.testing.assert_allclose(data.graph.nodes, [[0, 0, 0, 1], [2, 0, 1, 0]], atol=1e-6)
    assert "unseen categories of 'Colour': 'pink'" in " ".join(data.notes)


def test_features_that_were_scaled_anew_are_not_matched(read, saved_and_loaded):
    first = read(f=[1, 2], g=[1e4, 3e4])
    saved = saved_and_loaded(columns=first.columns)
    later = {"g": [1e4, 9e4], "f": [1, 2]}
    for described in (saved.columns, saved.feature_names, list(saved.feature_names)):
        with pytest.raises(InputError, match=r"columns=saved\.columns"):
            match_features(read(**later), described)
    found = match_features(read(saved.columns, **later), saved.feature_names)
    assert found.tolist() == [[-1, -1], [1, 7]]
