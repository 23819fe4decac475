"""How much memory a compiled program will take, and how much there is."""

import contextlib
import contextvars
from collections.abc import Iterator
from pathlib import Path

import jax
import psutil

_USABLE = 0.85  # of free memory, which is not all in one piece
_peaks: contextvars.ContextVar[list[int] | None] = contextvars.ContextVar("peaks", default=None)


class TooLargeError(MemoryError):
    """A program was refused before it ran, since it would not fit."""


@contextlib.contextmanager
def guarded() -> Iterator[list[int]]:
    """Within it, large programs are checked before they run. It lists the peak of each in bytes.

    On a CPU this matters most: the system may kill a process that takes too much, with no message.
    """
    peaks: list[int] = []
    token = _peaks.set(peaks)
    try:
        yield peaks
    finally:
        _peaks.reset(token)


def check_program(what: str, jitted: jax.stages.Wrapped, *given: object, **named: object) -> None:
    """Within `guarded`, raises unless this call fits. The call then finds its program compiled."""
    if (peaks := _peaks.get()) is None:
        return
    planned = compiled_bytes(jitted.lower(*given, **named).compile())
    statistics = jax.local_devices()[0].memory_stats() or {}
    peaks.append(planned + statistics.get("bytes_in_use", psutil.Process().memory_info().rss))
    if peaks[-1] > (available := available_bytes()):
        raise TooLargeError(
            f"{what} needs {peaks[-1] / 1e9:.1f} GB of memory, but there are "
            f"{available / 1e9:.1f} GB."
        )


def compiled_bytes(program: jax.stages.Compiled) -> int:
    """What a program needs on each device beside its arguments, by the compiler's plan."""
    plan = program.memory_analysis()
    assert plan is not None
    return plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes


def share_of(program: jax.stages.Lowered, free: int) -> float:
    """How much of the `free` bytes the program would take. Above 1 it does not fit."""
    try:
        return compiled_bytes(program.compile()) / max(_USABLE * free, 1)
    except jax.errors.JaxRuntimeError as error:
        # A TPU's compiler refuses a program that is too large, and gives no plan.
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return 2.0


def free_bytes() -> int | None:
    """On the first device, if it tells."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    if "bytes_limit" not in statistics:
        return None
    return statistics["bytes_limit"] - statistics["bytes_in_use"]


def available_bytes(device: jax.Device | None = None) -> int:
    """The most that this process can hold on `device`, counting what it holds already.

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
    """The memory limits of this process's control groups and their parents, version 1 or 2."""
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
