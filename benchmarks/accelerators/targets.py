"""Devices that programs can be compiled for, on a machine that has none of them."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from jax_filler.ops.backends import checking

# Without these, libtpu would ask a cloud's metadata server which machine this is.
_OFFLINE_TPU = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


class Card(NamedTuple):
    """What XLA asks of a GPU, under its own names."""

    core_count: int
    fpus_per_core: int
    threads_per_core_limit: int
    shared_memory_per_core: int
    shared_memory_per_block_optin: int
    l2_cache_size: int
    memory_bandwidth: int
    device_memory_size: int
    clock_rate_ghz: float


class Target(NamedTuple):
    """`backend` is the platform's first choice. `compilers` are modules, of which it needs one."""

    platform: str
    backend: str
    compilers: tuple[str, ...]
    describe: Callable[[int], Any]

    def device(self) -> Any:
        """None if the compiler is not installed."""
        return next(iter(self.devices(1)), None)

    def devices(self, count: int) -> list[Any]:
        """Of one machine. Without the compiler there are none."""
        installed = any(map(importlib.util.find_spec, self.compilers))
        return self.describe(count).devices[:count] if installed else []


def _gpu(name: str, major: int, minor: int, card: Card) -> Target:
    description = f"""
        platform_name: "CUDA" device_description_str: "{name}"
        dnn_version_info {{ major: 9 minor: 8 }}
        gpu_device_info {{
          {" ".join(f"{field}: {value}" for field, value in card._asdict().items())}
          cuda_compute_capability {{ major: {major} minor: {minor} }}
          threads_per_block_limit: 1024 threads_per_warp: 32 shared_memory_per_block: 49152
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          registers_per_core_limit: 65536 registers_per_block_limit: 65536
        }}"""

    def describe(count: int) -> Any:
        shape = f"1x1x{count}"
        return topologies.get_topology_desc("", "cuda", target_config=description, topology=shape)

    return Target("cuda", "cuda", ("jax_cuda12_plugin", "jax_cuda13_plugin"), describe)


TARGETS = {
    "t4": _gpu("t4", 7, 5, Card(40, 64, 1024, 65536, 65536, 4 << 20, 320 * 10**9, 15 << 30, 1.59)),
    "h100": _gpu(
        "h100", 9, 0, Card(132, 128, 2048, 233472, 232448, 50 << 20, 3352 * 10**9, 79 << 30, 1.98)
    ),
    "v5e": Target(
        "tpu", "bucketed", ("libtpu",), lambda _: topologies.get_topology_desc("v5e:2x2", "tpu")
    ),
}


def stay_offline() -> None:
    """Keeps JAX on the CPU, and every compiler from looking for its device. Call it first."""
    jax.config.update("jax_platforms", "cpu")
    os.environ.update(_OFFLINE_TPU)


@contextlib.contextmanager
def kernels_unchecked() -> Iterator[None]:
    """There is no device to check a GPU's kernels on, and these programs are never run."""
    real = checking.problem

    def problem(backend: Any, platform: str | None) -> str | None:
        return None if platform == "cuda" else real(backend, platform)

    with mock.patch.object(checking, "problem", problem):
        yield
