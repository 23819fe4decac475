import functools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jax_filler as jf
from jax_filler.methods.buffer.fit import _Buffer
from jax_filler.models import GAT, MLP, SAGE
from jax_filler.training import Schedule, Supervised, loop, make_task, memory, seeds
from tests import toy

REDDIT = {"nodes": 232_965, "edges": 114_615_892, "features": 602}
SAMPLING = jf.NeighborSampling()


def test_the_estimate_follows_what_takes_memory():
    def estimate(model=GAT((256, 256), 41), **options):  # noqa: B008
        return memory.estimate_bytes(model, **REDDIT | options)

    whole, sampled = estimate(), estimate(batching=SAMPLING)
    assert sampled < whole / 2
    assert estimate(SAGE((256, 256), 41)) < whole / 2
    assert estimate(buffer=True) > whole
    assert estimate(parallel_seeds=2) > 1.5 * whole
    assert estimate(batching=SAMPLING, edges=10**9) > 5 * sampled
    assert estimate(batching=SAMPLING, device=SimpleNamespace(platform="gpu")) < sampled
    assert estimate(MLP((256, 256), 41), batching=SAMPLING) <= sampled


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


@pytest.mark.parametrize(
    ("name", "buffer"),
    [("gcn", False), ("sage", False), ("gat", False), ("gin", False), ("gcn", True)],
)
def test_the_estimate_of_a_step_is_near_the_compiled_programs(name, buffer):
    nodes, edges, features = 70_000, 700_000, 64
    ends = np.random.default_rng(0).integers(nodes, size=(2, edges))
    graph = jf.prepare(toy.graph_of(*ends, np.ones((nodes, features), np.float32)))
    model, key = jf.models.ARCHITECTURES[name]((128, 128), 20), jax.random.key(0)
    params = jax.eval_shape(model.init, key, graph) if buffer else None
    objective = _Buffer(model, 0.5, 0.5, 0.5) if buffer else Supervised(model)
    part = np.arange(nodes) % 3
    task = make_task(
        graph, np.arange(nodes) % 20, jf.Split(*(part == k for k in range(3))), (), params
    )
    run = objective, Schedule(loop.adam(0.01), 10, 10)
    state = jax.eval_shape(functools.partial(seeds.start, *run), task, key)
    compiled = memory.compiled_bytes(seeds.advance.lower(*run, task, key, state, 10).compile())
    assert (
        1 < memory.step_bytes(model, nodes, nodes + edges, features, None, buffer) / compiled < 1.8
    )


def test_a_limit_on_the_address_space_counts(monkeypatch):
    import psutil

    held = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (held.vms + 10**8, -1))
    assert memory.available_bytes() == pytest.approx(held.rss + 10**8, abs=5e7)
