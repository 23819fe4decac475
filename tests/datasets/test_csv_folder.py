import re

import numpy as np
import pytest

from jax_filler.datasets import limits, load
from jax_filler.datasets.tables.delimited import read_utf8
from jax_filler.errors import InputError

NODES = """\
id,label,split,age,score
007,café,train,31,0.5
7,café,validation,45,-1.25
NA,café,test,28,2.125
Zoë,tea,train,52,1234.5
n9,tea,validation,39,0
n10,tea,test,23,3.5
n11,,,61,1e-3
"""
EDGES = """\
source,target
007,NA
NA,Zoë
7,n10
n9,n10
"""


@pytest.fixture
def load_text(tmp_path):
    def save_and_load(nodes=NODES, edges=EDGES, **options):
        for name, text in [("nodes.csv", nodes), ("edges.csv", edges)]:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(tmp_path, scale=False, **options)

    return save_and_load


def each_row(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


def reversed_rows(text):
    header, *rows = text.splitlines()
    return "\n".join([header, *reversed(rows)])


def one_column(cells, delimiter=";"):
    rows = [f'{node}{delimiter}"{cell}"' for node, cell in enumerate(cells)]
    header = f"id{delimiter}f"
    return {"nodes": "\n".join([header, *rows]), "edges": "source,target", "require_labels": False}


def test_the_clean_files(load_text):
    dataset = load_text()
    assert dataset.node_ids == ("007", "7", "NA", "Zoë", "n9", "n10", "n11")
    assert (dataset.class_names, dataset.feature_names) == (("café", "tea"), ("age", "score"))
    assert dataset.labels.tolist() == [0, 0, 0, 1, 1, 1, -1]
    expected = [[31, 45, 28, 52, 39, 23, 61], [0.5, -1.25, 2.125, 1234.5, 0, 3.5, 1e-3]]
    np.testing.assert_array_equal(dataset.graph.nodes.T, np.float32(expected), strict=True)
    assert dataset.graph.senders.tolist() == [2, 5, 0, 3, 2, 5, 1, 4]
    assert dataset.graph.receivers.tolist() == [0, 1, 2, 2, 3, 4, 5, 5]
    assert [np.flatnonzero(mask).tolist() for mask in dataset.split] == [[0, 3], [1, 4], [2, 5]]


SAVED_AS = {
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "quoted decimal commas": lambda text: re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', text),
    "thousands": lambda text: text.replace("1234.5", '"1,234.5"'),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "UTF-16": lambda text: text.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "Latin-1": lambda text: text.encode("latin-1"),
    "decomposed accent": lambda text: text.replace("é", "e\u0301", 1),
    "header case": lambda text: text.replace("id,label", " Node ID ,LABEL").replace("sou", "Sou"),
    "spaces": lambda text: text.replace(",", " , "),
    "blank rows": lambda text: "\n" + text.replace("\n", "\n\n,,,,\n \n"),
    "title": lambda text: 'Export, "May\n\n' + text,
    "title in brackets": lambda text: "[Export] {May}\n" + text,
    "UTF-16, big end first": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-8 below a claim of another": lambda text: "# coding: cp1252\n" + text,
    "UTF-32": lambda text: text.encode("utf-32"),
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "all quoted": each_row(lambda line: '"' + line.replace(",", '","') + '"'),
    "trailing delimiters": each_row(lambda line: line + ",,"),
    "empty first column": each_row(lambda line: "," + line),
    "rows reversed": reversed_rows,
    "ids kept as text": lambda text: text.replace("007", "'007").replace("NA", '="NA"'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_other_forms_give_the_same_dataset(load_text, contents, form):
    save = SAVED_AS[form]
    assert contents(load_text(save(NODES), save(EDGES))) == contents(load_text())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-be", "cp1252"])
def test_no_short_table_is_garbled(tmp_path, encoding):
    rng, words = np.random.default_rng(0), ["É", "½", "€", "“a”", "Zoë", "ß", "±2", "x"]
    for _ in range(60):
        text = "".join(
            f"{n},{word}\n" for n, word in enumerate(rng.choice(words, rng.integers(1, 5)))
        )
        (tmp_path / "table").write_bytes(text.encode(encoding))
        assert read_utf8(tmp_path / "table", []).decode() == text


def test_edges_listed_twice_or_with_their_columns_swapped(load_text, contents):
    swapped = each_row(lambda line: ",".join(line.split(",")[::-1]))(EDGES)
    twice = EDGES + swapped.split("\n", 1)[1]
    assert contents(load_text(edges=twice)) == contents(load_text())
    assert contents(load_text(edges=swapped)) == contents(load_text())


def test_a_drawn_split_does_not_depend_on_the_order_of_rows(load_text, contents):
    nodes = "id,label,f\n" + "".join(f"{node},{node % 2},1\n" for node in range(40))
    dataset = load_text(nodes, "source,target\n")
    assert dataset.own_splits == ()
    assert [mask.sum() for mask in dataset.split] == [4, 4, 32]
    assert contents(load_text(reversed_rows(nodes), "source,target\n")) == contents(dataset)


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["1.234", "5", "6", "0,5"], ";", [1234, 5, 6, 0.5]),
        (["1.234", "5", "6", "0.5"], ";", [1.234, 5, 6, 0.5]),
        (["1,234", "5", "6", "0.5"], ",", [1234, 5, 6, 0.5]),
        (["1,234", "5", "6", "1,234,567"], "\t", [1234, 5, 6, 1234567]),
        (["0,5", "5", "1.234", "1\u00a0234,5"], ";", [0.5, 5, 1234, 1234.5]),
        (["1.234", "5"], ",", [1.234, 5]),
        (["\u0661", "\uff12"], ",", [1, 2]),
        (["TRUE", "false", "\u22122", "1,5E+2"], ";", [1, 0, -2, 150]),
    ],
)
def test_numbers(load_text, cells, delimiter, values):
    features = load_text(**one_column(cells, delimiter)).graph.nodes
    np.testing.assert_array_equal(features[:, 0], np.float32(values))


@pytest.mark.parametrize(
    ("files", "note"),
    [
        ({"edges": "source,weight,target\n7,2,NA\n"}, "To use them: --weight-column weight."),
        ({"edges": ",source,target\n0,7,NA\n"}, "Ignored column 1 of edges.csv"),
        ({"edges": "source,target,w\n7,NA\n"}, "missing last cells of 1 row"),
        ({"edges": "Links\n" + EDGES}, "Skipped 1 row above the header of edges.csv"),
        ({"edges": "7,NA\n"}, "edges.csv has no header"),
        ({"nodes": NODES.replace(",39", ",")}, "gaps filled and flagged: 'age'"),
        ({"nodes": NODES.replace("3.5", "NaN")}, "gaps filled and flagged: 'score'"),
        ({"edges": EDGES + "7,7\n"}, "Dropped 1 self loop"),
        ({"nodes": NODES.encode("latin-1")}, "nodes.csv is not UTF-8"),
        ({"nodes": NODES.replace("n11,,", "n11,,train")}, "Took 1 unlabelled node out"),
        ({"nodes": NODES.replace("validation", "")}, "drew 2 validation nodes"),
        ({"nodes": NODES.replace("n11,", "n11,NA")}, "Took 'NA' in 'label' to mean unlabelled"),
        ({"nodes": NODES.replace("n11,", "n11,Tea")}, "or a full stop: 'tea', 'Tea'"),
        ({"nodes": NODES.replace("n11,", "n11,tae")}, "may be typos: 'tae'"),
        (one_column(["1.234", "0,5"]), "'1.234' in row 2 is 1234"),
    ],
)
def test_nothing_is_changed_in_silence(load_text, files, note):
    assert note in " ".join(load_text(**files).notes)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges": EDGES + "\nNA,n12\n"}, "edges.csv, row 7, column 'target': 'n12' is not an id"),
        ({"edges": "A\n\n" + EDGES + "na,7\n"}, "row 8, column 'source': 'na' .* It has 'NA'"),
        ({"edges": EDGES + "NA\n"}, "row 6, column 'target': the cell is empty"),
        ({"edges": EDGES + "NA,7,2\n"}, "row 6, column 3: '2' lies beyond"),
        ({"edges": 'source,target,w\n7,NA,1\n7,NA,"a\nNA,7,b\n'}, "row 3: a quote is not closed"),
        ({"nodes": NODES.encode().replace("é".encode(), b"\xe9", 1)}, "not wholly in one of UTF-8"),
        ({"nodes": "id,label,f\n1,Киев,1\n".encode() + b"2,\xe9,2\n"}, "not wholly in one of"),
        ({"edges": ""}, "edges.csv is empty"),
        ({"nodes": NODES + "NA,,,1,1\n"}, "nodes.csv, row 9, column 'id': 'NA' .* in row 4"),
        ({"nodes": NODES + ",tea,,1,1\n"}, "row 9, column 'id': the cell is empty"),
        ({"nodes": NODES + "Total,,,279,1239\n"}, "row 9, column 'id': .* a row of totals"),
        ({"nodes": NODES.replace("39", "old")}, "row 6, column 'age': 'old' is not a number"),
        ({"nodes": NODES.replace("39", "3_9")}, "row 6, column 'age': '3_9' is not a number"),
        ({"nodes": NODES.replace("3.5", "1e39")}, "row 7, column 'score': '1e39' is not a finite"),
        ({"nodes": NODES.replace("3.5", "3,5")}, "row 7, column 6: '5' lies beyond"),
        ({"nodes": NODES.replace("3.5", '"3,5"')}, "row 7, .* decimal mark is not that of"),
        ({"nodes": NODES.replace("tea,test", "tea,tset")}, "row 7, column 'split': 'tset'"),
        ({"nodes": NODES.replace("score", "age")}, "columns 4 and 5 have the same name, 'age'"),
        ({"nodes": NODES.replace("score", "ID")}, "any of 'id', 'ID'. .* --id-column"),
        ({"nodes": NODES.replace("label", "kind")}, "no column 'label', .* --label-column"),
        ({"nodes": "id,label\n7,a\n", "edges": "from,to"}, "nodes.csv has no features"),
        ({"nodes": "id,label,f\n"}, "nodes.csv has a header but no nodes"),
        ({"nodes": b"PK\x03\x04..."}, "nodes.csv is a workbook"),
        ({"nodes": '<?xml version="1.0"?>\n<graphml>\n'}, "nodes.csv is a GraphML file"),
        ({"nodes": '<?xml version="1.0"?>\n<rows>\n'}, "nodes.csv is an XML file"),
        ({"nodes": '{"0": [1, 2], "1": [3, 4]}'}, "nodes.csv is a JSON file"),
        ({"edges": '[\n {"source": 7, "target": "NA"}]'}, "edges.csv is a JSON file"),
        (one_column(["950", "1.234"], ";"), "row 3, column 'f': '1.234' may be 1.234 or 1234"),
        (one_column(["5", "1,234"], ";"), "row 3, column 'f': .* --decimal-mark"),
        (one_column(["5", "1,234"], ","), "row 3, column 'f': '1,234' may be 1.234 or 1234"),
        (one_column(["1.234", "1,234"], ";"), "row 2, column 'f': '1.234' may be"),
    ],
)
def test_errors_give_file_row_and_column(load_text, files, message):
    with pytest.raises(InputError, match=message):
        load_text(**files)


@pytest.mark.parametrize(
    "limit",
    ["MAX_NODES", "MAX_EDGES", "MAX_FEATURES", "MAX_FEATURE_VALUES", "MAX_CSV_BYTES", "MAX_LINE"],
)
def test_input_past_a_limit_is_refused(load_text, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(InputError, match=r"\.csv has .*(the limit is 3|over 3 characters)"):
        load_text()


def test_file_names(tmp_path, load_text, contents):
    clean = contents(load_text())
    (tmp_path / "edges.csv").rename(tmp_path / "Edges.TSV")
    assert contents(load(tmp_path, scale=False)) == clean
    assert contents(load(tmp_path / "nodes.csv", scale=False)) == clean
    (tmp_path / "Edges.TSV").unlink()
    with pytest.raises(InputError, match=r"has no edges\.csv"):
        load(tmp_path)
