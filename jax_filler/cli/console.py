"""The process-level setup and error handling that all command-line programs share.

Each command passes its main function to `run_command`, which tunes the process, turns on JAX's
compilation cache, and turns expected failures into a one-line message and an exit status.
"""

import contextlib
import functools
import gc
import logging
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import jax

from jax_filler import unstable
from jax_filler.errors import FitError, InputError
from jax_filler.startup import INTERRUPTED, safe_interrupts
from jax_filler.support.files import cache_folder
from jax_filler.training.hosts import HostLostError, naming_lost_hosts
from jax_filler.training.memory import TooLargeError

BAD_INPUT = 2
CLOSED_PIPE = 141  # 128 plus the number of SIGPIPE
# The last pattern is all that XLA's CPU matrix products say when they run out of scratch memory.
_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|[Oo]ut of memory|bad_alloc|YNNPACK operation failed")
_LESS_MEMORY = (
    "Training needs less with --parallel-seeds 1, --batching neighbor, a smaller --batch-size or "
    "narrower --hidden layers, and on several devices with --partition. "
    "JAX_PLATFORMS=cpu uses the host's memory in place of an "
    "accelerator's."
)


def run_command(main: Callable[[], None]) -> int:
    """Runs a command and returns its exit status. Only a bug ends in a traceback."""
    try:
        with safe_interrupts(), warnings.catch_warnings(), naming_lost_hosts():
            warnings.showwarning = functools.partial(_on_warning, warnings.showwarning)
            tune_process()
            cache_compilations()
            main()
            sys.stdout.flush()
    except BrokenPipeError:
        # Python flushes once more on exit, which would fail in the same way.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return CLOSED_PIPE
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return INTERRUPTED
    except HostLostError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        os._exit(BAD_INPUT)  # On a normal exit, JAX would wait for the lost host.
    except (InputError, FitError, OSError) as error:
        print(f"error: {_one_line(error)}", file=sys.stderr)
        return BAD_INPUT
    except Exception as error:  # XLA reports a lack of memory as RuntimeError or ValueError.
        if not (isinstance(error, MemoryError) or _EXHAUSTED.search(str(error))):
            raise
        cause = "The machine or its accelerator ran out of memory."
        if isinstance(error, TooLargeError):
            cause = f"{error} --no-memory-check starts it anyway."
        print(f"error: {cause} {_LESS_MEMORY}", file=sys.stderr)
        return BAD_INPUT
    return 0


def tune_process() -> None:
    """Applies process-wide settings, which a command may change but a library must not."""
    # The garbage collector would walk all of JAX's modules repeatedly while a model is traced.
    gc.freeze()
    gc.set_threshold(50_000)
    # After each factorisation OpenBLAS's threads would spin for 2^26 cycles on the cores that XLA
    # needs. It reads this when JAX first loads it.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
    # On a full disk Orbax's threads log tracebacks, beside the warning that a checkpoint gives.
    for logger in ("absl", "asyncio", "concurrent.futures"):
        logging.getLogger(logger).addFilter(lambda record: record.levelno != logging.ERROR)


def cache_compilations() -> None:
    """Turns on JAX's persistent compilation cache, so that the next run reuses compiled programs.

    JAX's own environment variables take precedence. If the cache folder is unusable, nothing is
    set.
    """
    if unstable.setting("jax_compilation_cache_dir") is None:
        try:
            folder = cache_folder() / "compiled"
            folder.mkdir(parents=True, exist_ok=True)
        except (OSError, RuntimeError):  # RuntimeError: there is no home folder.
            return
        if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
    # A run compiles many small programs, which JAX's thresholds would leave out.
    for threshold in ("min_compile_time_secs", "min_entry_size_bytes"):
        setting = f"jax_persistent_cache_{threshold}"
        if setting.upper() not in os.environ:
            jax.config.update(setting, 0)


def _on_warning(show: Callable[..., None], message: Warning | str, *rest: object) -> None:
    """Shows a warning, unless it reports a bad entry of the compilation cache, which is deleted.

    JAX never replaces a cached program that was truncated, for example by a full disk.
    """
    found = re.match(r"Error \w+ persistent compilation cache entry for '([\w.-]+)'", str(message))
    if found is None:
        show(message, *rest)
        return
    with contextlib.suppress(OSError):
        for path in Path(unstable.setting("jax_compilation_cache_dir")).glob(f"{found[1]}-*"):
            path.unlink()


def _one_line(error: Exception) -> str:
    message = str(error)
    if isinstance(error, OSError) and error.strerror:
        place = "" if error.filename is None else f"{error.filename}: "
        message = f"{place}{error.strerror}."
    return " ".join(line.strip() for line in message.splitlines())
