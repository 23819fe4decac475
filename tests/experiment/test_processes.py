"""The command as a process of its own: killed, resumed, and on two hosts."""

import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

ROOT = Path(__file__).parents[2]
DEADLINE = 300


@pytest.fixture
def start(tiny, tmp_path):
    started = []
    # A shell's background job ignores Ctrl-C, and so would its children.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)

    def launch(out, *flags):
        flags = ["--dataset", tiny, "--hidden", 8, "--max-epochs", 30, "--out", out, *flags]
        paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        started.append(
            subprocess.Popen(
                [sys.executable, "-m", "jax_filler.run", *map(str, flags)],
                env=os.environ | {"PYTHONPATH": paths, "JAX_PLATFORMS": "cpu"},
                cwd=tmp_path,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield launch
    signal.signal(signal.SIGINT, before)
    for process in started:
        process.kill()
        process.communicate()


def finish(process):
    out, error = process.communicate(timeout=DEADLINE)
    assert process.returncode == 0, error
    return out, error


def test_ctrl_c_during_the_imports_ends_the_command(start, tmp_path):
    process = start(tmp_path / "out")
    while not any("jaxlib" in area.path for area in psutil.Process(process.pid).memory_maps()):
        time.sleep(0.005)
    process.send_signal(signal.SIGINT)
    assert (process.communicate(timeout=DEADLINE)[1], process.returncode) == ("Interrupted.\n", 130)


def test_a_cut_off_program_in_the_cache_is_replaced(tmp_path):
    code = "import jax, jax_filler.cli.console as c; c.run_command(lambda: jax.numpy.arange(3) + 1)"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}

    def run():
        done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
        assert b"Warning" not in done.stderr
        return {path: path.stat().st_size for path in tmp_path.glob("*-cache")}

    for path in (sizes := run()):
        os.truncate(path, 50)
    assert sizes
    assert min(run().values()) > 50


def test_a_run_killed_at_several_moments_ends_as_an_undisturbed_one(start, tmp_path):
    flags = ["--seeds", 3, "--methods", "filler"]
    finish(start(tmp_path / "whole", *flags))
    out = tmp_path / "killed"
    moments = ["checkpoints/0-0/base/jax_filler_[0-9]", "models/0-base.*", "seeds/1.json"]
    for moment in moments:
        process, began = start(out, *flags, "--checkpoint-seconds", 0), time.monotonic()
        while not any(out.glob(moment)):
            assert process.poll() is None, process.stderr.read()
            assert time.monotonic() - began < DEADLINE
            time.sleep(0.001)
        process.kill()
        assert process.wait() != 0
    assert "Resuming" in finish(start(out, *flags))[1]
    assert (out / "results.csv").read_text() == (tmp_path / "whole" / "results.csv").read_text()
    assert not (out / "checkpoints").exists()


@pytest.mark.parametrize("sharing", ["--batching=full", "--batching=neighbor", "--partition"])
def test_two_hosts_give_one_hosts_results_and_only_the_first_writes(start, tmp_path, sharing):
    flags = ["--seeds", 2, "--methods", "filler", sharing, "--batch-size", 8]
    finish(start(tmp_path / "alone", *flags))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags += ["--coordinator", f"127.0.0.1:{probe.getsockname()[1]}", "--num-processes", 2]
    hosts = [
        start(tmp_path / f"host{i}", *flags, "--distributed", "--process-id", i) for i in (0, 1)
    ]
    (first, _), (second, _) = map(finish, hosts)
    assert "2 x cpu" + ", each with a part" * (sharing == "--partition") in first
    assert "Test accuracy" not in second
    assert not (tmp_path / "host1").exists()
    pd.testing.assert_frame_equal(
        *(pd.read_csv(tmp_path / name / "results.csv") for name in ("alone", "host0"))
    )
