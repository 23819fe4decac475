import json
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks import grid_search, pages
from benchmarks.reproduce import __main__ as reproduce


def test_update_docs_adds_what_was_measured_and_loses_nothing(tmp_path, monkeypatch):
    sample = Path(__file__).with_name("samples") / "result-folder-1"
    for protocol, dataset in (("buffer", "actor"), ("filler", "cora")):
        folder = shutil.copytree(sample, tmp_path / "runs" / dataset)
        manifest = json.loads((folder / "settings.json").read_text())
        manifest["settings"] |= {"protocol": protocol, "levels": [0, 0.5, 0.75, 1]}
        (folder / "settings.json").write_text(json.dumps(manifest | {"name": dataset}))
        for path in folder.glob("seeds/*.json"):
            result = json.loads(path.read_text())
            for groups in result["test"].values():
                groups.update({group: 2 * scores for group, scores in groups.items()})
            path.write_text(json.dumps(result))
    docs = shutil.copytree(pages.DOCS, tmp_path / "docs")
    monkeypatch.setattr(reproduce, "DOCS", docs)
    flags = ["--report", "--update-docs", "--out", str(folder.parent)]
    monkeypatch.setattr(sys, "argv", ["reproduce", *flags])
    before = pages.tables_in_docs(docs)
    reproduce.main()
    after = pages.tables_in_docs(docs)
    assert [name for name in before if after[name] != before[name]] == ["buffer-baselines"]
    kept, *added = after["buffer-baselines"].split("\n| GCN | actor | ")
    assert kept == before["buffer-baselines"]
    assert [row.split(" | ")[:2] for row in added] == [["filler", "2"], ["filler-local", "2"]]


def test_an_experiment_is_replaced_unless_that_loses_a_seed_or_a_row():
    def table(*rows):
        return pages.markdown(["Dataset", "Seeds", "Score"], rows)

    shown = table(["a", 5, 1], ["", "", 2], ["b", 5, 3])
    assert pages.merged(shown, table()) == shown
    assert pages.merged(shown, table(["a", 5, 7], ["b", 4, 8])) == shown
    expected = table(["a", 5, 1], ["", "", 2], ["b", 5, 8], ["c", 1, 9])
    assert pages.merged(shown, table(["c", 1, 9], ["b", 5, 8])) == expected


@pytest.mark.slow
@pytest.mark.plumbing
def test_the_grid_search_ranks_by_validation_and_resumes(tmp_path, monkeypatch, capsys):
    flags = "--hidden 8 --max-epochs 8 --protocol filler --methods filler --on-seeds 0"
    grid = ["--grid", "learning-rate=1e-9,0.05", "iterations=1,2"]
    monkeypatch.setattr(sys, "argv", ["search", *flags.split(), "--out", str(tmp_path), *grid])
    grid_search.main()
    printed = capsys.readouterr().out
    assert printed.index("| 0.05 |") < printed.index("| 1e-9 |")
    assert "--learning-rate=0.05 --iterations=" in printed.splitlines()[-1]
    monkeypatch.delattr(grid_search.Lab, "trained")
    grid_search.main()
    assert capsys.readouterr().out == printed
