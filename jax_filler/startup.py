"""What must be settled before JAX is imported: Ctrl-C, and whether its version will do."""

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
    """An import can swallow a KeyboardInterrupt, or abort on it. So far nothing needs undoing."""
    is_module = sys.argv[:1] == ["-m"] and re.search(r"-m ?jax_filler\.", " ".join(sys.orig_argv))
    is_command = is_module or Path("".join(sys.argv[:1])).stem == "jax-filler"
    if is_command and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _exit_now)


@contextlib.contextmanager
def safe_interrupts() -> Iterator[None]:
    """Ctrl-C raises as usual, but waits for the end of an import or of a garbage collection."""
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
    callers = {caller.f_code.co_name for caller, _ in traceback.walk_stack(frame)}
    if callers.isdisjoint({"_find_and_load", "_xla_gc_callback", "__del__"}):
        raise KeyboardInterrupt
    threading.Timer(0.02, signal.raise_signal, [number]).start()
