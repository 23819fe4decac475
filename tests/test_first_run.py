"""A first run compiles few programs. On an accelerator, they are most of a user's wait."""

import collections

import pytest

from benchmarks.speed import whole_runs
from benchmarks.speed.bench import Bench

# Optimisations change how long a program takes to compile, and not how many there are.
pytestmark = pytest.mark.plumbing


def check_count(outcome):
    compiled = outcome.contenders["ours"]["compiled"]
    assert 0 < len(compiled) <= whole_runs.MOST_COMPILATIONS, collections.Counter(compiled)


def test_the_readmes_example(tmp_path):
    check_count(whole_runs.example(Bench(tmp_path, graph_name="demo")))


@pytest.mark.slow
def test_the_readmes_example_on_cora(tmp_path, cora):
    check_count(whole_runs.example(Bench(tmp_path)))


def test_the_demo(tmp_path):
    check_count(whole_runs.demo(Bench(tmp_path)))
