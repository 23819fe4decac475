import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


@each_notebook
def test_is_committed_with_its_plots_and_no_local_path(path):
    assert has_plot(pytest.importorskip("nbformat").read(path, 4))
    assert "site-packages" not in path.read_text(encoding="utf-8")


@pytest.mark.slow
@each_notebook
def test_runs_small_and_without_a_network(path, tmp_path, monkeypatch):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("torch_geometric")  # or a notebook would install it
    for name in ("jax_filler", "benchmarks"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "notebooks").mkdir()
    with socket.socket() as closed:  # bound but not listening: every download is refused at once
        closed.bind(("127.0.0.1", 0))
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY", "JAX_FILLER_DATA"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("JAX_FILLER_QUICK", "1")
        monkeypatch.setenv("PYTHONPATH", str(ROOT))
        notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path / "notebooks", timeout=600)
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert "Using the generated demo graph" in printed
    assert has_plot(notebook)
