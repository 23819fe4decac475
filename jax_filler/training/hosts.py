"""Joining the processes of several hosts into one JAX runtime."""

import jax

from jax_filler.errors import InputError


def join_hosts(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Makes `jax.devices()` list the devices of all hosts. Call it before any other JAX work.

    Start the same program on each host. It waits here until all have come. With no arguments JAX
    finds the others itself, as it can on a TPU pod or under Slurm.

    Args:
        coordinator: `"host:port"` at which process 0 listens, the same for all.
        num_processes: how many take part.
        process_id: this one's number, from 0.

    Example:
        >>> jf.join_hosts("localhost:8476", num_processes=2, process_id=0)  # doctest: +SKIP
        >>> devices = jax.devices()  # of both processes
    """
    if coordinator is None and num_processes is None and process_id is None:
        try:
            jax.distributed.initialize()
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
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, also for a run within one machine.
        coordinator_bind_address=coordinator if host in ("127.0.0.1", "localhost") else None,
    )
