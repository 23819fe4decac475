"""Training on several hosts: joining their processes into one JAX runtime, and losing one.

`join_hosts` wraps `jax.distributed.initialize`. `naming_lost_hosts` surrounds `optimise`, so that
the failure of another host gives a clear error.
"""

import contextlib
import re
from collections.abc import Iterator

import jax

from jax_filler.errors import InputError

# After so long without a sign of life from one host, JAX ends the others. Its default is 100.
_HEARTBEAT_SECONDS = 30
# These are the words in which gloo, NCCL and JAX's coordination service report a lost peer.
_LOST = re.compile(
    r"(Connection (closed|reset)|Broken pipe|remote process exited|stopped sending heartbeats)"
)


class HostLostError(ConnectionError):
    """Raised when another host of this run has ended or cannot be reached."""


@contextlib.contextmanager
def naming_lost_hosts() -> Iterator[None]:
    """Turns a collective operation's failure to reach another host into a `HostLostError`."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # XLA raises both
        if not (jax.distributed.is_initialized() and _LOST.search(str(error))):
            raise
        raise HostLostError(
            "Another host has ended, or cannot be reached. Start the same program on all hosts "
            "again: it goes on from its last checkpoint."
        ) from error


def join_hosts(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Makes `jax.devices()` list the devices of all hosts. Call it before any other JAX work.

    Start the same program on each host. Each waits here until all have joined. With no arguments
    JAX finds the others itself, on a TPU pod or under Slurm. Slurm must start a task for each GPU,
    since JAX gives a task only one. If one process dies, the others end with an error within a
    minute. SIGTERM ends a process as usual, after a last checkpoint if the run keeps any.

    Args:
        coordinator: the `"host:port"` at which process 0 listens. It is the same for all processes.
        num_processes: how many processes take part.
        process_id: this process's number, counted from 0.

    Example:
        >>> jf.join_hosts("localhost:8476", num_processes=2, process_id=0)  # doctest: +SKIP
        >>> devices = jax.devices()  # of both processes
    """
    # That service would take SIGTERM, and only set a flag.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator is None and num_processes is None and process_id is None:
        try:
            jax.distributed.initialize(heartbeat_timeout_seconds=_HEARTBEAT_SECONDS)
        except ValueError as error:
            raise InputError(
                f"JAX found no cluster to join ({error}) Give the coordinator's address, the "
                "number of processes and this process's id."
            ) from error
        return
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError(
            "Give the coordinator's address, the number of processes and this process's id "
            "together, or none of them."
        )
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise InputError(f"The coordinator must be given as HOST:PORT, but is {coordinator!r}.")
    if not 0 <= process_id < num_processes:
        raise InputError(
            f"With {num_processes} processes, the id must be from 0 to {num_processes - 1}, "
            f"but is {process_id}."
        )
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, also for a run within one machine.
        coordinator_bind_address=coordinator if host in ("127.0.0.1", "localhost") else None,
    )
