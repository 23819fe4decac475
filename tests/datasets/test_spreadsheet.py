import csv
import random

import numpy as np
import pytest

from jax_filler.datasets import load, write_text_csv
from jax_filler.errors import InputError

REWRITTEN = ["007", "=1+1", "+44", "-1", "@a", "1e5", "3/4", "MARCH1", "TRUE", "#N/A", "1" * 16]
LEFT_ALONE = ["7", "NA", "Zoë", "'tis", 'a "b", c', "a;b", "a\nb", "marble"]


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def test_only_what_a_spreadsheet_would_rewrite_is_marked(tmp_path):
    write_text_csv(tmp_path / "out.csv", {"=id": np.array(REWRITTEN + LEFT_ALONE)})
    cells = [cell for (cell,) in read_rows(tmp_path / "out.csv")]
    assert cells == ["'=id", *("'" + text for text in REWRITTEN), *LEFT_ALONE]
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_numbers_stay_numbers(tmp_path):
    write_text_csv(tmp_path / "out.csv", {"a": np.float32([-0.1, 2]), "b": [-3, None]})
    assert (tmp_path / "out.csv").read_bytes() == b"a,b\n-0.1,-3\n2.0,\n"


def test_ids_and_labels_read_back_as_they_were(tmp_path):
    rng = random.Random(0)
    noise = ("".join(rng.choices("''=\"0 7,;-aé\n", k=rng.randint(1, 5))) for _ in range(2000))
    ids = sorted({*REWRITTEN, *LEFT_ALONE, *(text.strip() for text in noise)} - {""})
    write_text_csv(tmp_path / "nodes.csv", {"id": ids, "label": ids, "row": range(len(ids))})
    write_text_csv(tmp_path / "edges.csv", {"source": ids[1:], "target": ids[:-1]})

    dataset = load(tmp_path, require_labels=False, scale=False, unlabelled="")

    rows = dataset.graph.nodes[:, 0].astype(int)
    assert [ids[row] for row in rows] == list(dataset.node_ids)
    assert [dataset.class_names[label] for label in dataset.labels] == list(dataset.node_ids)
    assert dataset.graph.n_edge == 2 * (len(ids) - 1)
    assert set(abs(rows[dataset.graph.senders] - rows[dataset.graph.receivers])) == {1}


@pytest.mark.parametrize("columns", [{"a": [1], "b": []}, {"a": ["\ud800"]}])
def test_a_failed_write_leaves_the_old_file(tmp_path, columns):
    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(InputError, match=r"out\.csv"):
        write_text_csv(tmp_path / "out.csv", columns)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
