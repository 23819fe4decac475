"""Tests of values compile as a user's program does. Only `plumbing` tests cut that short.

`JAX_DISABLE_MOST_OPTIMIZATIONS=1 python -m pytest` makes every test compile quickly.
"""

import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import pytest

ROOT = Path(__file__).parents[1]
# Marks for whole files and folders. Single tests carry their own.
MARKED_PATHS = {
    "plumbing": (
        "tests/datasets",
        "tests/experiment/test_processes.py",
        "tests/experiment/test_resuming.py",
        "tests/test_console.py",
        "tests/test_files.py",
    ),
    "slow": (
        "tests/adapters/test_frameworks.py",
        "tests/adapters/test_pyg.py",
        "tests/adapters/test_sites.py",
        "tests/baselines",
        "tests/core/test_blocks.py",
        "tests/core/test_params.py",
        "tests/experiment/test_changing_rows.py",
        "tests/experiment/test_deployment.py",
        "tests/experiment/test_own_tables.py",
        "tests/experiment/test_presets.py",
        "tests/experiment/test_processes.py",
        "tests/experiment/test_resuming.py",
        "tests/experiment/test_tasks.py",
        "tests/heads/test_tasks.py",
        "tests/methods/test_defaults.py",
        "tests/methods/test_filler_step.py",
        "tests/methods/test_transforms.py",
        "tests/ops/test_cuda.py",
        "tests/partition/test_hosts.py",
        "tests/pytorch/test_deploy.py",
        "tests/pytorch/test_fits.py",
        "tests/pytorch/test_links.py",
        "tests/pytorch/test_reading.py",
        "tests/pytorch/test_types.py",
        "tests/test_accelerators_benchmark.py",
        "tests/test_checkpoints.py",
        "tests/test_docstrings.py",
        "tests/test_export.py",
        "tests/test_first_run.py",
        "tests/serving/test_predictor.py",
        "tests/training/test_batching.py",
        "tests/training/test_devices.py",
    ),
}
UNOPTIMISED = {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
if version("jaxlib").startswith("0.10."):  # later ones abort on this flag
    UNOPTIMISED["XLA_FLAGS"] = "--xla_cpu_use_fusion_emitters=false"
ALL_UNOPTIMISED = os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") == "1"

# Set before JAX loads, and as variables, so that subprocesses get them too.
if ALL_UNOPTIMISED:
    os.environ.update(UNOPTIMISED | os.environ)
# OpenBLAS's threads spin, so an SVD all but stops while another worker has a core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# Four fifths of the tests' time is compiling, so the workers and their subprocesses share what they
# have compiled. A folder named in the variable lasts, and makes the next run four times quicker.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    PROGRAMS = tempfile.TemporaryDirectory(prefix="compiled-", ignore_cleanup_errors=True)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = PROGRAMS.name
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")

import jax  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)


class Optimisations:
    """Turns XLA's optimisations off and on, for this process and those that it starts."""

    def __init__(self):
        self.off = False
        self.variables = pytest.MonkeyPatch()

    def switch(self, *, off):
        if off == self.off or ALL_UNOPTIMISED:
            return
        self.off = off
        jax.config.update("jax_disable_most_optimizations", off)
        if off:
            for name, value in UNOPTIMISED.items():
                self.variables.setenv(name, os.environ.get(name, value))
        else:
            self.variables.undo()
            jax.clear_caches()  # jit does not tell its unoptimised programs from the others


optimisations = Optimisations()


def is_plumbing(item):
    return item.get_closest_marker("plumbing") is not None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        for mark, paths in MARKED_PATHS.items():
            if any(item.path.is_relative_to(ROOT / path) for path in paths):
                item.add_marker(mark)
    # A file's tests of values come first, so that its shared fixtures are made with the defaults.
    items.sort(key=lambda item: (item.path, is_plumbing(item)))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    optimisations.switch(off=is_plumbing(item))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_FILLER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def private_methods():
    """The methods, kinds and architectures that a test registers are forgotten after it."""
    import jax_filler.cli.experiment.rows  # noqa: F401  (what it registers outlives the test)
    from jax_filler.core.corrections import KINDS
    from jax_filler.methods.registry import METHODS
    from jax_filler.models import ARCHITECTURES

    with mock.patch.dict(METHODS), mock.patch.dict(KINDS), mock.patch.dict(ARCHITECTURES):
        yield


@pytest.fixture(scope="session")
def cora():
    import jax_filler as jf

    folder = os.environ.get("JAX_FILLER_DATA")
    if not folder or not (Path(folder) / "ind.cora.graph").exists():
        pytest.skip("needs Cora's files in the folder that JAX_FILLER_DATA names")
    return jf.datasets.load("cora")
