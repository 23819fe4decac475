"""Measures how much memory a compiled program will need, and how much there is.

The need is the compiler's own figure, so it is known before the program runs. It decides how many
seeds train at once. Inside `guarded`, it also refuses a training run or a fit that would not fit.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

import jax
import psutil

# Free memory is fragmented, so a program is allowed only this share of it.
_USABLE = 0.85
_peaks: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("peaks", default=None)


class TooLargeError(MemoryError):
    """Raised in place of running a program that would not fit into memory."""


@contextlib.contextmanager
def guarded() -> Iterator[list[int]]:
    """Turns `check_program` on, and yields a list that collects each program's peak in bytes.

    The check matters most on a CPU, where the system may kill a process that takes too much memory
    without any message.
    """
    peaks: list[int] = []
    token = _peaks.set(peaks)
    try:
        yield peaks
    finally:
        _peaks.reset(token)


def check_program(
    what: str, jitted: Callable[..., object], *given: object, **named: object
) -> None:
    """Raises `TooLargeError` if `jitted(*given, **named)` would not fit into memory.

    It does nothing outside `guarded`. It compiles the call, and the real call then reuses that
    compilation. `what` names the program in the message.
    """
    if (peaks := _peaks.get()) is None:
        return
    traced = cast(jax.stages.Wrapped, jitted).trace(*given, **named)
    planned = compiled_bytes(traced.lower().compile())
    statistics = jax.local_devices()[0].memory_stats() or {}
    peaks.append(planned + statistics.get("bytes_in_use", psutil.Process().memory_info().rss))
    if peaks[-1] > (available := available_bytes()):
        raise TooLargeError(
            f"{what} needs {peaks[-1] / 1e9:.1f} GB of memory, but there are "
            f"{available / 1e9:.1f} GB."
        )


def compiled_bytes(program: jax.stages.Compiled) -> int:
    """Returns the bytes that a program needs on each device, not counting its arguments."""
    plan = program.memory_analysis()
    assert plan is not None
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes


def share_of(program: jax.stages.Lowered, free: int) -> float:
    """Compiles `program`, and returns its share of the usable part of the `free` bytes.

    A result above 1 means that the program does not fit.
    """
    try:
        return compiled_bytes(program.compile()) / max(_USABLE * free, 1)
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and gives no plan.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 2.0


def free_bytes() -> int | None:
    """Returns the free memory of the first local device, or None if it reports no limit."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in statistics:
        return None
    return statistics["bytes_limit"] - statistics["bytes_in_use"]


def available_bytes(device: jax.Device | None = None) -> int:
    """Returns the most that this process can hold on `device`, counting what it holds already.

    For a CPU that is the host's memory, within the limits of the process's control groups and of
    its address space.
    """
    statistics = (device or jax.local_devices()[0]).memory_stats()
    if statistics and "bytes_limit" in statistics:
        return int(statistics["bytes_limit"])
    process = psutil.Process()
    held = process.memory_info()
    limits = [psutil.virtual_memory().available + held.rss, *cgroup_limits()]
    if hasattr(psutil, "RLIMIT_AS") and (space := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(max(space - held.vms, 0) + held.rss)  # much is mapped but never used
    return min(limits)


def cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Yields the memory limits of this process's Linux control groups and of their parents.

    It reads both version 1 and version 2 of the control groups' files.
    """
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        innermost = Path(group.lstrip("/"))
        for folder in (innermost, *innermost.parents):
            limit = _read(root / "sys/fs/cgroup" / mount / folder / name).strip()
            if limit.isdecimal():
                yield int(limit)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:
        return ""
