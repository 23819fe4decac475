from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.training import memory
from tests import toy


def test_an_accelerator_reports_its_own_memory():
    device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": 123, "bytes_in_use": 23})
    assert memory.available_bytes(device) == 123


def test_a_control_group_limits_the_hosts_memory(monkeypatch):
    assert memory.available_bytes() > 10**8
    monkeypatch.setattr(memory, "cgroup_limits", lambda: [2**63 - 1, 1000])
    assert memory.available_bytes() == 1000


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "1000"}),
        ("3:cpu:/other\n2:memory:/docker/abc", {"memory/memory.limit_in_bytes": "1000"}),
    ],
    ids=["version 2, a parent's", "version 1, in a container"],
)
def test_limits_are_found(tmp_path, groups, files):
    assert not list(memory.cgroup_limits(tmp_path))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(memory.cgroup_limits(tmp_path)) == [1000]


def test_a_guarded_program_is_refused_by_the_size_of_what_it_would_make(monkeypatch):
    outer = jax.jit(lambda x: x[:, None] * x)
    monkeypatch.setattr(memory, "available_bytes", lambda: 30 * 10**9)
    small, large = np.ones(10, np.float32), np.ones(10**5, np.float32)
    memory.check_program("Unguarded", outer, large)
    with memory.guarded() as peaks:
        memory.check_program("This", outer, small)
        with pytest.raises(MemoryError, match=r"This needs 4\d\.\d GB .* there are 30.0 GB"):
            memory.check_program("This", outer, large)
    assert peaks[1] - peaks[0] == pytest.approx(4 * 10**10, rel=0.01)


def test_guarding_a_training_compiles_nothing_more():
    def train(epochs):
        jf.train(toy.FIVE["sgc"], *toy.problem(), key=jax.random.key(0), max_epochs=epochs)

    def note(event, *_, **__):
        compiled.append(event.endswith("backend_compile_duration"))

    compiled = []
    train(3)
    jax.monitoring.register_event_duration_secs_listener(note)
    train(4)
    unguarded = sum(compiled)
    with memory.guarded() as peaks:
        train(5)
    jax.monitoring.unregister_event_duration_listener(note)
    assert len(peaks) == 1
    assert sum(compiled) == 2 * unguarded > 0


def test_a_limit_on_the_address_space_counts(monkeypatch):
    import psutil

    held = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (held.vms + 10**8, -1))
    assert memory.available_bytes() == pytest.approx(held.rss + 10**8, abs=5e7)
