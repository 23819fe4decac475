import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import pytest

import jax_filler as jf
from tests import toy
from tests.training import two_hosts


def test_seeds_spread_over_devices_equal_those_on_one():
    expected = two_hosts.seeds()
    assert len(set(expected[1])) > 1, "the seeds should stop at different epochs"
    toy.assert_close(two_hosts.seeds(devices=jax.devices()), expected)


def test_two_processes_give_one_devices_results_and_resume_together(tmp_path):
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("gloo listens at the host name's address, which here is not loopback")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {
        **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
    }
    command = [sys.executable, "-m", "tests.training.two_hosts", str(port)]
    root = Path(__file__).parents[2]
    hosts = [subprocess.Popen([*command, i, tmp_path], cwd=root, env=environment) for i in "01"]
    try:
        expected = {name: getattr(two_hosts, name)() for name in ("seeds", "batches", "parts")}
        assert [host.wait(timeout=600) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()
    for process in "01":
        results = pickle.loads((tmp_path / f"{process}.pickle").read_bytes())
        assert results.pop("resumed at") == 2
        toy.assert_close(results, expected)
    assert (tmp_path / "0").exists()
    assert not (tmp_path / "1").exists()


@pytest.mark.parametrize("devices", [4, [], ["cpu"], jax.devices()[:1] * 2], ids=str)
def test_bad_devices_are_refused(devices):
    with pytest.raises(jf.InputError, match="devices"):
        two_hosts.seeds(devices=devices)


def test_without_arguments_jax_detects_the_cluster():
    with mock.patch("jax.distributed.initialize") as initialize:
        jf.join_hosts()
        initialize.assert_called_once_with(heartbeat_timeout_seconds=30)
        initialize.side_effect = ValueError("coordinator_address should be defined.")
        with pytest.raises(jf.InputError, match="no cluster"):
            jf.join_hosts()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("127.0.0.1:1234", 2), "together"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1234", 2, 2), "from 0 to 1"),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_contacted(arguments, cause):
    with mock.patch("jax.distributed.initialize") as initialize:
        with pytest.raises(jf.InputError, match=cause):
            jf.join_hosts(*arguments)
        initialize.assert_not_called()
