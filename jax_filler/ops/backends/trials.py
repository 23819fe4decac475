"""Runs trials on this machine's devices, and remembers their outcomes on disk.

The trials are the self-test of kernels in `checking.py` and the timing of back ends in `choice.py`.
"""

import concurrent.futures
import contextlib
import hashlib
import json
import textwrap
import warnings
from collections.abc import Callable
from typing import TypeVar

import jax
import jaxlib.version

from jax_filler.ops.backends.segment import Segment
from jax_filler.support.files import cache_folder, replacing
from jax_filler.version import __version__

Result = TypeVar("Result")


def device_of_each_kind(platform: str | None) -> list[jax.Device]:
    """Returns one local device of each model that the platform has, such as a T4 and an A100."""
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:
        return []
    return list({device.device_kind: device for device in reversed(devices)}.values())


def outside_traces(function: Callable[[], Result]) -> Result:
    """Calls `function` eagerly, even while the caller is being traced or lowered.

    It runs in a new thread, because JAX's contexts are thread-local.
    """
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def remembered(device: jax.Device, question: object, answer: Callable[[], Result]) -> Result:
    """Returns `answer()`, from the cache folder if the same `question` has been answered before.

    Answers are stored as JSON, separately for each kind of device and for each version of its
    platform, of jaxlib and of this package.
    """
    versions = device.client.platform_version, jaxlib.version.__version__, __version__
    name = hashlib.sha256(repr((device.device_kind, versions, question)).encode()).hexdigest()[:24]
    # Without a usable cache, the answer is found again.
    with contextlib.suppress(OSError, RuntimeError, ValueError):
        return json.loads((cache_folder() / "devices" / name).read_text("utf-8"))
    found = answer()
    with (
        contextlib.suppress(OSError, RuntimeError),
        replacing(cache_folder() / "devices" / name) as path,
    ):
        path.write_text(json.dumps(found), "utf-8")
    return found


def warn_of_failure(backend: Segment, device: jax.Device, error: Exception) -> None:
    cause = textwrap.shorten(str(error) or type(error).__name__, 300)
    warnings.warn(
        f"The {backend.name!r} back end failed on {device.device_kind} ({cause}). Another takes "
        "its place; results are the same, but may take longer.",
        RuntimeWarning,
        stacklevel=2,
    )
