import json
import shutil
import sys
from pathlib import Path

from benchmarks import pages
from benchmarks.reproduce import __main__ as reproduce


def test_update_docs_leaves_the_tables_alone_that_lack_results(tmp_path, monkeypatch):
    sample = Path(__file__).with_name("samples") / "result-folder-1"
    folder = shutil.copytree(sample, tmp_path / "runs" / "cora")
    manifest = json.loads((folder / "settings.json").read_text())
    manifest["settings"] |= {"protocol": "buffer"}
    (folder / "settings.json").write_text(json.dumps(manifest | {"name": "cora"}))
    docs = shutil.copytree(pages.DOCS, tmp_path / "docs")
    monkeypatch.setattr(reproduce, "DOCS", docs)
    flags = ["--report", "--update-docs", "--out", str(folder.parent)]
    monkeypatch.setattr(sys, "argv", ["reproduce", *flags])
    before = pages.tables_in_docs(docs)
    reproduce.main()
    assert pages.tables_in_docs(docs) == before

    pages.update_docs({"buffer-baselines": "| Empty |\n| --- |"}, docs)
    reproduce.main()
    after = pages.tables_in_docs(docs)
    assert [name for name in before if after[name] != before[name]] == ["buffer-baselines"]
    assert "| GCN | cora | filler-local | 2 |" in after["buffer-baselines"]
