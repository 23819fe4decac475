import os

import numpy as np
import pytest

from jax_filler.datasets import load, loading
from jax_filler.datasets.benchmarks import cache as cache_module


@pytest.fixture
def file(tmp_path, arrays):
    path = tmp_path / "chameleon_filtered.npz"
    np.savez(path, **arrays, class_names=["a", "ß", "c"], train_mask=np.arange(12) < 3)
    return path


@pytest.fixture
def parses(monkeypatch):
    """Grows by one each time that source files are parsed."""
    calls, assemble = [], loading.assemble
    monkeypatch.setattr(
        loading, "assemble", lambda *args, **named: calls.append(1) or assemble(*args, **named)
    )
    return calls


@pytest.mark.parametrize("is_sparse", [False, True])
def test_the_second_load_is_cached_and_equal(file, arrays, parses, contents, is_sparse):
    if is_sparse:
        np.savez(file, **arrays | {"x": np.eye(12, 30) * 0.3})
    first, second = (load("chameleon", data_dir=file.parent) for _ in range(2))
    assert len(parses) == 1
    assert (contents(first), first.notes) == (contents(second), second.notes)


def test_a_changed_source_is_read_again_despite_its_size_and_date(file, arrays):
    np.savez(file, **arrays)
    load("chameleon", data_dir=file.parent)
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:
        np.savez(file, **arrays | {"x": -arrays["x"]})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(load("chameleon", data_dir=file.parent).graph.nodes, -arrays["x"])


def test_another_format_version_is_not_read(file, parses, monkeypatch):
    load("chameleon", data_dir=file.parent)
    monkeypatch.setattr(cache_module, "FORMAT_VERSION", 0)
    load("chameleon", data_dir=file.parent)
    assert len(parses) == 2


@pytest.mark.parametrize("damage", ["emptied", "cut", "one value changed"])
def test_a_damaged_entry_is_replaced(file, cache, parses, contents, damage):
    first = load("chameleon", data_dir=file.parent)
    (entry,) = cache.rglob("*.npz")
    whole = entry.read_bytes()
    changed = whole.replace(first.graph.nodes[5, 0].tobytes(), bytes(4))
    entry.write_bytes({"emptied": b"", "cut": whole[:-99], "one value changed": changed}[damage])
    for _ in range(2):
        assert contents(load("chameleon", data_dir=file.parent)) == contents(first)
    assert len(parses) == 2


def test_an_unwritable_cache_is_harmless(file, monkeypatch):
    monkeypatch.setenv("JAX_FILLER_CACHE", str(file / "below a file"))
    assert load("chameleon", data_dir=file.parent).class_names == ("a", "ß", "c")


def test_the_users_own_graph_is_not_copied(file, cache):
    load(file)
    assert not list(cache.iterdir())
