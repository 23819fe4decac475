"""Handles Ctrl-C safely and checks the versions of dependencies, before JAX is imported.

The package imports this module first, so it uses only the standard library.
"""

import contextlib
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from types import FrameType

# A shell reports a process that a signal ended as 128 plus the signal's number.
INTERRUPTED = 130
OLDEST = {"jax": "0.10", "flax": "0.12.8"}


def check_version(package: str, error: type[Exception] = ImportError) -> None:
    """Raises `error` if the installed `package` is older than `OLDEST` allows. It may be absent."""

    def numbers(version: str) -> list[int]:
        return list(map(int, re.findall(r"\d+", version)[:3]))

    with contextlib.suppress(metadata.PackageNotFoundError):
        if numbers(found := metadata.version(package)) < numbers(OLDEST[package]):
            extra = " On a GPU or TPU, write jax[cuda12], jax[cuda13] or jax[tpu]."
            raise error(
                f"jax_filler needs {package} {OLDEST[package]} or newer, but {found} is installed. "
                f"Run: pip install --upgrade '{package}>={OLDEST[package]}', and then restart any "
                f"notebook.{extra * (package == 'jax')}"
            )


def guard_a_commands_imports() -> None:
    """Makes Ctrl-C exit at once if this process is one of the package's commands.

    An import can swallow a `KeyboardInterrupt`, or abort on it, and this early there is nothing to
    clean up. A program that only imports the library keeps its own handler.
    """
    is_module = sys.argv[:1] == ["-m"] and re.search(r"-m ?jax_filler\.", " ".join(sys.orig_argv))
    is_command = is_module or Path("".join(sys.argv[:1])).stem == "jax-filler"
    if is_command and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_now)


@contextlib.contextmanager
def safe_interrupts() -> Iterator[None]:
    """Defers Ctrl-C in the block until any running import or garbage collection has ended.

    It then raises `KeyboardInterrupt` as usual. A handler that the program installed is left alone.
    """
    before = signal.getsignal(signal.SIGINT)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or before not in (signal.default_int_handler, _exit_now):
        yield
        return
    signal.signal(signal.SIGINT, _raise_when_safe)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def _exit_now(number: int, frame: FrameType | None) -> None:
    os.write(2, b"Interrupted.\n")
    os._exit(INTERRUPTED)


def _raise_when_safe(number: int, frame: FrameType | None) -> None:
    """Raises `KeyboardInterrupt`, or resends the signal shortly if raising is not safe yet."""
    callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
    if callers.isdisjoint({"_find_and_load", "_xla_gc_callback", "__del__"}):
        raise KeyboardInterrupt
    threading.Timer(0.02, signal.raise_signal, [number]).start()
