import os
from pathlib import Path

import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """No test reads or writes the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_FILLER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def cora():
    import jax_filler as jf

    folder = os.environ.get("JAX_FILLER_DATA")
    if not folder or not (Path(folder) / "ind.cora.graph").exists():
        pytest.skip("needs Cora's files in the folder that JAX_FILLER_DATA names")
    return jf.datasets.load("cora")


@pytest.fixture(scope="module")
def quick_compilation():
    """Halves the time of tests on tiny graphs, nearly all of which goes on compiling."""
    flag = "jax_disable_most_optimizations"
    before = jax.config.values.get(flag)
    if before is not None:
        jax.config.update(flag, True)
    yield
    if before is not None:
        jax.config.update(flag, before)
