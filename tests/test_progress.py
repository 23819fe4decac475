import sys
from types import SimpleNamespace

import jax
import pytest

import jax_filler as jf
from jax_filler.support import progress
from tests import toy

pytestmark = pytest.mark.plumbing


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def train(**options):
    options = {"max_epochs": 3000, "patience": 2000} | options
    return jf.train(toy.FIVE["sgc"], *toy.problem(), key=jax.random.key(0), **options)


def test_the_time_left_leaves_out_the_step_that_compiled(clock, capsys):
    line = progress.Line(logs=True)
    with progress.working(line=line), progress.in_steps("seed", [100, 20, 20, 20]) as steps:
        for seconds in steps:
            clock.now += seconds
    assert capsys.readouterr().err.splitlines() == [
        "seed 2 of 4: about 5 min left",
        "seed 3 of 4: about 40 s left",
        "seed 4 of 4: about 20 s left",
    ]


def test_inner_work_adds_its_words_and_its_time_until_the_outer_knows(clock, capsys):
    with progress.working("fit", progress.Line(logs=True)) as outer, progress.working() as inner:
        clock.now += 10
        inner.update("epoch 5", (30, 7200))
        outer.update("fit", (70, 70))
        clock.now += 10
        inner.update("epoch 6", (1, 2))
    lines = ["fit, epoch 5: 30 s to 2.0 h left", "fit, epoch 6: about 60 s left"]
    assert capsys.readouterr().err.splitlines() == lines


def test_long_training_shows_its_time_left_in_a_notebook_and_nowhere_else(capsys, monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BEFORE_LINE", 0)
    monkeypatch.setattr("jax_filler.training.chunks.next_chunk", lambda seconds: 500)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    train()
    assert capsys.readouterr().err == ""
    monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    train()
    _, _, second, *_, wiped, end = capsys.readouterr().err.split("\r")
    assert second.startswith("epoch 501, validation accuracy")
    assert second.rstrip().endswith(" left")
    assert (wiped.strip(), end) == ("", "")

    reports = []
    _, history = train(progress=reports.append)
    assert capsys.readouterr().err == ""
    assert reports[0].seconds_left is None
    fewest, most = reports[-2].seconds_left
    epochs_left = min(history.best_epoch + 2000, 3000) - reports[-2].epoch
    assert fewest / most == pytest.approx(epochs_left / (3000 - reports[-2].epoch))


def test_threads_give_their_results_in_order_and_stop_when_the_caller_fails():
    def step(item):
        begun.append(item)
        with progress.working() as work:
            while item > 1:  # only an interruption ends this
                work.update("busy")
        return -item

    def fail_after_two():
        with progress.mapped(step, range(10), 2) as results:
            raise ValueError([next(results), next(results)])

    begun = []
    with pytest.raises(ValueError, match=r"\[0, -1\]"):
        fail_after_two()
    assert len(begun) < 10
