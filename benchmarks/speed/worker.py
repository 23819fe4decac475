"""One measurement in a process of its own, so that its peak memory and its threads are its own.

python -P worker.py MODULE:FUNCTION ARGUMENTS_AS_JSON RESULT_FILE

The package and MODULE come from the search path, and so may be another checkout's.
"""

import json
import re
import resource
import runpy
import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def command(arguments: list[str], name: str = "run") -> dict[str, Any]:
    """`python -m jax_filler.<name>`, within this process."""
    sys.argv = [f"jax_filler.{name}", *arguments]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code:
            raise
    return {}


def script(text: str) -> dict[str, Any]:
    exec(text, {"__name__": "__main__"})
    return {}


def peak_bytes() -> int:
    """On the accelerator if one was used, and otherwise on the host."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    if (jax := sys.modules.get("jax")) and jax.default_backend() != "cpu":
        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)
    if sys.platform == "linux":  # where `getrusage` would count the parent's peak too
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main(target: str, arguments: str, result_file: str) -> None:
    module, name = target.split(":")
    home = sys.modules[__name__] if not module else import_module(f"benchmarks.speed.{module}")
    result = getattr(home, name)(**json.loads(arguments))
    Path(result_file).write_text(json.dumps({**result, "peak_bytes": peak_bytes()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
