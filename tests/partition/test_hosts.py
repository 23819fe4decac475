import contextlib
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import jax_filler as jf
from tests import toy
from tests.partition import host
from tests.partition.cases import PLAIN


@contextlib.contextmanager
def two_hosts(folder, *waits):
    """Each has two devices."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        command = [sys.executable, "-m", "tests.partition.host", str(probe.getsockname()[1])]
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    options = {"cwd": Path(__file__).parents[2], "env": environment, "text": True, **pipes}
    hosts = [subprocess.Popen([*command, i, folder, *waits], **options) for i in "01"]
    try:
        yield hosts
    finally:
        for process in hosts:
            process.kill()
            process.wait()


def test_hosts_with_only_their_own_files_outlive_a_kill_and_give_one_devices_results(tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("gloo listens at the host name's address, which here is not loopback")
    for part, path in enumerate(jf.save_parts(tmp_path, PLAIN, 4)):
        (tmp_path / str(part // 2)).mkdir(exist_ok=True)
        path.rename(tmp_path / str(part // 2) / path.name)

    with two_hosts(tmp_path, "wait") as (first, second):
        for process in (first, second):
            assert "ready\n" in iter(process.stdout.readline, ""), process.stderr.read()
        second.kill()
        _, errors = first.communicate("\n", timeout=60)
        assert first.returncode != 0
        # A collective may fail at once, or wait until JAX misses the other's heartbeat.
        assert "Another host has ended" in errors or "another task died" in errors

    with two_hosts(tmp_path) as hosts:
        expected = host.results(jf.prepare(PLAIN))
        for process in hosts:
            assert process.wait(timeout=300) == 0, process.stderr.read()
    for name in "01":
        resumed_at, found = pickle.loads((tmp_path / name / "results.pickle").read_bytes())
        assert resumed_at == 4
        toy.assert_close(found, expected, 1e-3)
