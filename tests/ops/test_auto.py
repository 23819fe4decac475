"""What `auto` does on a device that it has never seen."""

import dataclasses

import jax
import numpy as np
import pytest

from jax_filler import ops
from jax_filler.ops import choice, cuda
from jax_filler.ops.backends import Bucketed, Cuda, Dense, Segment, runnable_backend

SHAPE, ENTRIES = (200, 200), 5000


class Wrong(Cuda):
    def sum_cols(self, index, values):
        return self.sum_rows(index, values)


def assert_multiplies(index, reference):
    values, x = np.ones((index.nnz, 1), np.float32), np.ones((index.shape[1], 1, 3), np.float32)
    np.testing.assert_allclose(ops.spmm(index, values, x), reference(index).spmm(values, x))


@pytest.fixture
def timings(monkeypatch):
    """The seconds that each back end takes, and the back ends that were timed."""
    seconds, timed = {"cuda": 1.0, "segment": 1.0, "bucketed": 1.0, "dense": 1.0}, []

    def median(backend, index, *operands):
        timed.append(index.backend)
        return seconds[index.backend]

    monkeypatch.setattr(choice, "_median_seconds", median)
    return seconds, timed


def test_each_platform_has_its_own_order(random_index):
    plain, tiled = (random_index(0, backend=name) for name in ("auto", "bucketed"))
    assert runnable_backend("cpu", plain).name == ("native" if ops.native_available() else "csr")
    assert runnable_backend("cpu", plain, portable=True).name == "segment"
    assert runnable_backend("tpu", plain).name == "segment"
    assert runnable_backend("tpu", dataclasses.replace(tiled, backend="auto")).name == "bucketed"
    assert (
        runnable_backend("tpu", dataclasses.replace(plain, backend="dense"), 10**7).name
        == "segment"
    )


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine without a GPU")
def test_a_kernel_is_not_lowered_where_it_cannot_be_checked(random_index):
    assert runnable_backend("cuda", random_index(0, backend="cuda")) == Segment(scratch=None)


@pytest.mark.parametrize("asked_for", ["auto", "cuda"])
def test_a_wrong_kernel_gives_way_with_one_warning(
    cuda_on_cpu, as_accelerator, random_index, reference, asked_for
):
    as_accelerator(Wrong(), Segment())

    def use_it_twice():
        for seed in range(2):
            assert_multiplies(random_index(seed, nnz=60 + seed, backend=asked_for), reference)

    with pytest.warns(RuntimeWarning, match="'cuda' back end failed.*attention's gradient") as seen:
        use_it_twice()
    assert len(seen) == 1
    assert ops.describe_backend() == "sorted segment sums (cuda kernel failed its check)"


def test_so_does_one_that_cannot_be_compiled(as_accelerator, monkeypatch, random_index, reference):
    as_accelerator(Cuda(), Segment())
    monkeypatch.setattr(cuda, "find_nvrtc", lambda: None)
    monkeypatch.setattr(cuda, "_compiled", cuda._compiled.__wrapped__)
    monkeypatch.setattr(cuda, "ptx", cuda.ptx.__wrapped__)
    with pytest.warns(RuntimeWarning, match="NVRTC is not installed"):
        assert_multiplies(random_index(0), reference)


def test_the_fastest_is_taken_and_remembered_for_its_size(as_accelerator, timings, random_index):
    (seconds, timed), backends = timings, (Segment(), Bucketed(), Dense())
    as_accelerator(*backends)
    seconds["bucketed"] = 0.5
    index = random_index(0, SHAPE, ENTRIES)
    assert (index.backend, timed) == ("bucketed", ["segment", "bucketed", "dense"])
    assert ops.describe_backend(index) == "gathers over tiles"

    as_accelerator(*backends)  # as a new process would begin
    seconds["dense"] = 0.1
    assert random_index(1, SHAPE, ENTRIES + 9).backend == "bucketed"
    assert len(timed) == 3
    assert random_index(1, SHAPE, 4 * ENTRIES).backend == "dense"


def test_a_narrow_lead_is_taken_for_noise(as_accelerator, timings, random_index):
    as_accelerator(Bucketed(), Segment())
    timings[0]["segment"] = 0.9
    assert random_index(0, SHAPE, ENTRIES).backend == "bucketed"


def test_a_damaged_or_unusable_cache_is_no_error(as_accelerator, timings, random_index, tmp_path):
    as_accelerator(Segment(), Dense())
    timings[0]["dense"] = 0.1
    random_index(0, SHAPE, ENTRIES)
    (answer,) = (tmp_path / "devices").iterdir()
    answer.write_text('"den')
    as_accelerator(Segment(), Dense())
    assert random_index(0, SHAPE, ENTRIES).backend == "dense"
    answer.unlink()
    answer.mkdir()
    as_accelerator(Segment(), Dense())
    assert random_index(0, SHAPE, ENTRIES).backend == "dense"


def test_real_timings_under_a_trace_pass_over_a_back_end_that_fails(as_accelerator, random_index):
    class TooLarge(Dense):
        def spmm(self, *operands, **options):
            raise MemoryError

    as_accelerator(TooLarge(), Bucketed())
    chosen = []

    @jax.jit
    def traced():
        with jax.ensure_compile_time_eval():
            chosen.append(random_index(0, SHAPE, ENTRIES).backend)

    with pytest.warns(RuntimeWarning, match="'dense' back end failed"):
        traced()
    assert chosen == ["bucketed"]
