import os
import signal
import sys
import time
import tomllib
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

import jax_filler as jf
from jax_filler import startup
from jax_filler.cli import console


@pytest.fixture(autouse=True)
def settings(monkeypatch):
    """Stands in for JAX's configuration, which would outlast the test."""
    values = {"jax_compilation_cache_dir": None}
    config = SimpleNamespace(values=values, update=values.__setitem__)
    monkeypatch.setattr(console, "jax", SimpleNamespace(config=config))
    monkeypatch.setattr(console, "unstable", SimpleNamespace(setting=values.__getitem__))
    return values


def raising(error):
    def main():
        raise error

    return main


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (jf.InputError("Two\n  lines."), 2, "error: Two lines.\n"),
        (jf.FitError("Not finite."), 2, "error: Not finite.\n"),
        (PermissionError(13, "Permission denied", "runs"), 2, "error: runs: Permission denied.\n"),
        (KeyboardInterrupt(), 130, "Interrupted.\n"),
    ],
)
def test_expected_failures_end_in_one_line(capsys, error, status, message):
    assert console.run_command(raising(error)) == status
    assert capsys.readouterr() == ("", message)


@pytest.mark.parametrize("allocate", [np.zeros, jnp.zeros])
def test_running_out_of_memory_names_the_flags_that_help(capsys, allocate):
    assert console.run_command(lambda: np.asarray(allocate((2**25, 2**25)))) == 2
    assert "--batching neighbor" in capsys.readouterr().err


def test_ctrl_c_waits_for_an_import_that_would_swallow_it(tmp_path, monkeypatch):
    lines = "import signal", "try: signal.raise_signal(signal.SIGINT)", "except BaseException: pass"
    (tmp_path / "swallowing.py").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def main():
        __import__("swallowing")
        for _ in range(500):
            time.sleep(0.01)

    assert console.run_command(main) == 130
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def test_an_old_jax_is_told_what_to_install(monkeypatch):
    monkeypatch.setattr(startup.metadata, "version", lambda _: "0.7.2")
    with pytest.raises(ImportError, match=r"0\.7\.2 is installed.*upgrade 'jax>=0\.10'"):
        startup.check_version("jax")
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    assert {f"{k}>={v}" for k, v in startup.OLDEST.items()} <= set(project["dependencies"])


def test_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        console.run_command(raising(ZeroDivisionError()))


def test_closed_pipe_is_quiet(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:  # closing it flushes again
        patch.setattr(sys, "stdout", pipe)
        assert console.run_command(lambda: print("table")) == 141


def test_users_own_cache_settings_come_first(settings, monkeypatch):
    settings["jax_compilation_cache_dir"] = "mine"
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "5")
    console.cache_compilations()
    assert settings["jax_compilation_cache_dir"] == "mine"
    assert "jax_persistent_cache_min_compile_time_secs" not in settings


def test_unwritable_cache_is_harmless(settings, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAX_FILLER_CACHE", str(tmp_path / "file"))
    assert console.run_command(lambda: None) == 0
    assert settings == {"jax_compilation_cache_dir": None}
