import os
import sys
from types import SimpleNamespace

import pytest

import jax_filler as jf
from jax_filler import console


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
