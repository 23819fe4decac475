import os
from importlib.metadata import version
from pathlib import Path

import pytest

# Nearly all of the tests' time goes on compiling for tiny graphs, and these cut it to a third.
# They are set before JAX loads, and as variables, so that subprocesses get them too.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
if version("jaxlib").startswith("0.10."):  # later ones abort on this flag
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# OpenBLAS's threads spin, so an SVD all but stops while another worker has a core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import jax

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
