"""The notebooks, as someone meets them who opens one alone.

`tools/check_install.sh` also runs their first cell for real, beside an old jax.
"""

import importlib.util
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

from tools.offline import refusing_downloads

nbformat = pytest.importorskip("nbformat")

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
WHEEL = "jax_filler-0.2.0-cp311-abi3-linux_x86_64.whl"
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def has_plot(notebook):
    return any("image/png" in output.get("data", {}) for output in outputs(notebook))


def first_cell(path):
    return next(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")


@each_notebook
def test_is_committed_with_its_plots_and_no_local_path(path):
    assert has_plot(nbformat.read(path, 4))
    assert "site-packages" not in path.read_text(encoding="utf-8")
    assert first_cell(path) == first_cell(NOTEBOOKS[0])


@pytest.mark.slow
@pytest.mark.plumbing
@each_notebook
def test_runs_alone_small_and_without_a_network(path, tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    pytest.importorskip("torch_geometric")  # or a notebook would install it
    monkeypatch.delenv("JAX_FILLER_DATA", raising=False)
    with refusing_downloads() as offline:
        for name, value in (offline | {"JAX_FILLER_QUICK": "1", "PYTHONPATH": str(ROOT)}).items():
            monkeypatch.setenv(name, value)
        notebook = nbclient.execute(nbformat.read(path, 4), cwd=tmp_path, timeout=600)
    printed = "".join(output.get("text", "") for output in outputs(notebook))
    assert "Using the generated demo graph" in printed
    assert has_plot(notebook)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Runs the first cell where only `modules` are found, and returns what it asks of pip."""

    def run(source="", modules=(), programs=(), status=0):
        asked = []

        def pip(command, **_):
            asked.extend(command[command.index("--quiet") + 1 :])
            return subprocess.CompletedProcess(command, status, "", "No such repository.")

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", lambda name: name in modules or None)
            patch.setattr(shutil, "which", lambda name: name in programs)
            exec(first_cell(NOTEBOOKS[0]).replace('SOURCE = ""', f"SOURCE = {source!r}"), {})
        return asked

    monkeypatch.chdir(tmp_path)
    return run


@pytest.mark.parametrize(
    ("typed", "source"),
    [
        (" https://example.org/me/filler ", "git+https://example.org/me/filler"),
        ("git+https://example.org/me/filler@main", "git+https://example.org/me/filler@main"),
        (f"https://example.org/{WHEEL}?download=1", f"https://example.org/{WHEEL}?download=1"),
        ("drive/MyDrive/filler", "drive/MyDrive/filler"),
    ],
)
def test_the_first_cell_takes_an_address_as_it_is_typed(install, typed, source):
    assert install(typed) == [source, "jax"]


def test_without_an_address_it_asks_for_a_wheel(install, monkeypatch):
    with pytest.raises(RuntimeError, match="address into SOURCE"):
        install()
    monkeypatch.setitem(sys.modules, "google.colab", types.ModuleType("colab"))
    files = types.SimpleNamespace(upload=Path(WHEEL).touch)
    monkeypatch.setitem(sys.modules, "google.colab.files", files)
    assert install() == [WHEEL, "jax"]


@pytest.mark.parametrize(
    ("machine", "start"),
    [
        ({"modules": ["jax_cuda12_plugin"], "programs": ["nvidia-smi"]}, "jax[cuda12]"),
        ({"modules": ["jax_cuda13_plugin"]}, "jax[cuda13]"),
        ({"modules": ["libtpu"]}, "jax[tpu]"),
        ({"programs": ["nvidia-smi"]}, "jax[cuda1"),
    ],
)
def test_the_plugin_is_upgraded_with_jax(install, machine, start):
    assert install(WHEEL, **machine)[1].startswith(start)


def test_it_stops_when_pip_fails_or_an_old_jax_is_still_loaded(install, monkeypatch):
    with pytest.raises(RuntimeError, match="No such repository"):
        install(WHEEL, status=1)
    assert install(modules=["jax_filler"]) == []
    monkeypatch.setattr("jax.__version__", "0.7.2")
    with pytest.raises(RuntimeError, match=r"old jax\. Restart"):
        install(modules=["jax_filler"])
