"""Decides when a training run saves its state, and restores that state when the run resumes.

`chunks.run_group` calls a `Resumption` before each group of seeds and after each chunk of epochs.
Reading and writing the files is left to `store`.
"""

import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh

from jax_filler.checkpoints.record import Run, as_numbers
from jax_filler.errors import InputError
from jax_filler.graph.sharding import from_each_host, from_first_host, is_key, place, to_host
from jax_filler.training.loop import LoopState

# The order in which a checkpoint lists the arrays of a `LoopState`. It is part of the format.
_PARTS = (
    *("epoch", "weights", "optimizer_state", "best_weights", "best_score", "best_epoch"),
    *("diverged", "history"),
)
# A snapshot has one such list of arrays for each group of seeds that has begun.
Snapshot = Sequence[Sequence[np.ndarray]]
ADVICE = "Use another folder, or delete it to start again."


class OtherRunError(InputError):
    """Raised when a checkpoint is intact, but was written by a different run."""


class _Store(Protocol):
    """What a `Resumption` needs of `Checkpoints`, whose module imports this one."""

    @property
    def every_seconds(self) -> float: ...

    def locked(self) -> AbstractContextManager[None]: ...

    def load(self, run: Run) -> Snapshot: ...

    def save(self, run: Run, snapshot: Snapshot) -> None: ...


class Resumption:
    """One training call's access to its checkpoints.

    Creating it locks the folder until `held` is closed, and loads the latest checkpoint. With
    several hosts, only the first one, the *keeper*, touches the folder. It sends what it has read,
    and its decisions, to the others, so all hosts must make the same calls in the same order.

    If any host gets SIGTERM meanwhile, all save their state after the running chunk, and then end.
    """

    def __init__(self, store: _Store, run: Run, hosts: Mesh | None, held: ExitStack) -> None:
        self._store, self._run, self._hosts = store, run, hosts
        self._termination = held.enter_context(_deferred_termination())
        first = hosts.devices[0].process_index if hosts and hosts.is_multi_process else 0
        self._is_keeper = jax.process_index() == first
        if run.task.graph.is_divided:
            _ = run.record  # all hosts must compute it together, though only the keeper reads it
        try:
            if self._is_keeper:
                held.enter_context(store.locked())
            self._saved = store.load(run) if self._is_keeper else []
        except InputError as error:
            # The others must fail in the same way, or they would wait for ever.
            from_first_host(np.int32(-1 - isinstance(error, OtherRunError)), hosts)
            raise
        self._saved_groups = int(from_first_host(np.int32(len(self._saved)), hosts))
        if self._saved_groups < 0:
            kind = InputError if self._saved_groups == -1 else OtherRunError
            raise kind(f"The first host refused the checkpoint in {store}.")
        self._groups: list[Sequence[np.ndarray]] = []
        self._in_use, self._is_behind = self._saved_groups > 0, False
        self._saved_at = time.monotonic()

    def restore(self, fresh: LoopState) -> LoopState:
        """Returns the saved state of the next group of seeds, or `fresh` if there is none.

        The saved arrays get the structure and the devices of `fresh`.
        """
        if (group := len(self._groups)) >= self._saved_groups:
            self._groups.append([])
            return fresh
        leaves, structure = jax.tree.flatten([getattr(fresh, part) for part in _PARTS])
        blank = [np.zeros(leaf.shape, leaf.dtype) for leaf in map(as_numbers, leaves)]
        saved = self._saved[group] if self._is_keeper else blank
        fits = [(a.shape, a.dtype) for a in saved] == [(a.shape, a.dtype) for a in blank]
        if not from_first_host(fits, self._hosts):
            raise OtherRunError(
                f"The checkpoint in {self._store} holds arrays of other shapes. {ADVICE}"
            )
        self._groups.append(from_first_host(list(saved), self._hosts))
        parts = jax.tree.unflatten(structure, map(_put_like, self._groups[-1], leaves))
        return LoopState(**dict(zip(_PARTS, parts, strict=True)))

    def advanced(self, state: LoopState, is_end: bool) -> None:
        """Takes the state after a chunk of epochs, and saves it if a checkpoint is due.

        A group's final state is kept in any case, since every later checkpoint includes it.
        """
        is_due = time.monotonic() - self._saved_at >= self._store.every_seconds
        wishes = from_each_host([is_due, self._termination.is_asked], self._hosts)
        must_end = wishes[1].any()
        is_due, self._is_behind = wishes[0][0] or must_end, True
        if is_due or is_end:
            leaves = jax.tree.leaves([getattr(state, part) for part in _PARTS])
            self._groups[-1] = to_host([as_numbers(leaf) for leaf in leaves])
        if is_due:
            self._save()
        if must_end:
            from_first_host(True, self._hosts)  # The others wait until the keeper has saved.
            self._termination.is_asked = True
            raise SystemExit(128 + signal.SIGTERM)

    def close(self) -> None:
        """Saves the final state, if this run has loaded or written a checkpoint before."""
        if self._in_use and self._is_behind:
            self._save()

    def _save(self) -> None:
        if self._is_keeper:
            self._store.save(self._run, self._groups)
        self._in_use, self._is_behind, self._saved_at = True, False, time.monotonic()


@contextmanager
def _deferred_termination() -> Iterator[SimpleNamespace]:
    """Yields an object whose `is_asked` SIGTERM sets. The signal then acts at the block's end.

    A handler that the program installed is left alone.
    """
    termination = SimpleNamespace(is_asked=False)
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield termination
        return
    signal.signal(signal.SIGTERM, lambda *_: setattr(termination, "is_asked", True))
    try:
        yield termination
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if termination.is_asked:
            signal.raise_signal(signal.SIGTERM)


def _put_like(saved: np.ndarray, fresh: jax.Array) -> jax.Array:
    """Puts a saved array on the devices of `fresh`, as a typed random key if `fresh` is one."""
    array: Any = saved
    if is_key(fresh):
        array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(fresh))
    return place(array, fresh.sharding) if fresh.committed else jax.device_put(array)
