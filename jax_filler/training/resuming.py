"""When a run saves its state, and how it takes it up again. Files are `Checkpoints`' business."""

import functools
import re
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jax_filler.errors import InputError
from jax_filler.graph.sharding import from_first_host, is_key, place, to_host
from jax_filler.training.loop import LoopState

Settings = Mapping[str, str]
# The leaves of a `LoopState` for each group of seeds that has begun.
Snapshot = Sequence[Sequence[np.ndarray]]


class Store(Protocol):
    """Keeps the latest snapshot of one run; see `jax_filler.Checkpoints`."""

    @property
    def every_seconds(self) -> float: ...

    def load(self, settings: Callable[[], Settings]) -> Snapshot:
        """The snapshot, empty if there is none. Raises `InputError` if it is another run's."""
        ...

    def save(self, settings: Settings, snapshot: Snapshot) -> None: ...


class Resumption:
    """One call's use of a store. Of several hosts only the first touches it, and tells the rest."""

    def __init__(
        self, store: Store | None, describe: Callable[[], Mapping[str, Any]], hosts: Mesh | None
    ) -> None:
        self._store, self._hosts = store, hosts
        # Only when needed, since it reads the whole graph.
        self._settings = functools.cache(lambda: {n: _text(v) for n, v in describe().items()})
        first = hosts.devices[0].process_index if hosts and hosts.is_multi_process else 0
        self._is_keeper = jax.process_index() == first
        self._saved, self._saved_groups = self._load()
        self._finished: list[Sequence[np.ndarray]] = []
        self._in_use, self._is_behind = self._saved_groups > 0, False
        self._saved_at = time.monotonic()

    def restore(self, fresh: LoopState) -> LoopState:
        """The saved state of the next group of seeds, or `fresh` if there is none."""
        group = len(self._finished)
        if group >= self._saved_groups:
            return fresh
        leaves, structure = jax.tree.flatten(fresh)
        blank = [np.zeros(leaf.shape, leaf.dtype) for leaf in map(_numbers, leaves)]
        saved = self._saved[group] if self._is_keeper else blank
        fits = [(a.shape, a.dtype) for a in saved] == [(a.shape, a.dtype) for a in blank]
        if not from_first_host(fits, self._hosts):
            raise InputError(
                f"The checkpoint in {self._store} holds arrays of other shapes than this run's. "
                "Use another folder, or delete it to start again."
            )
        saved = from_first_host(list(saved), self._hosts)
        return jax.tree.unflatten(structure, map(_put_like, saved, leaves))

    def advanced(self, state: LoopState) -> None:
        """Saves, if it is time."""
        if self._store is not None:
            self._is_behind = True
            is_due = time.monotonic() - self._saved_at >= self._store.every_seconds
            if from_first_host(is_due, self._hosts):
                self._save([*self._finished, _leaves(state)])

    def finished(self, state: LoopState) -> None:
        if self._store is not None:
            self._finished.append(_leaves(state))

    def close(self) -> None:
        """A run that was long enough for a checkpoint leaves one of its end."""
        if self._in_use and self._is_behind:
            self._save(self._finished)

    def _load(self) -> tuple[Snapshot, int]:
        if self._store is None:
            return [], 0
        try:
            saved = self._store.load(self._settings) if self._is_keeper else []
        except InputError:
            from_first_host(np.int32(-1), self._hosts)  # or the others would wait for ever
            raise
        groups = int(from_first_host(np.int32(len(saved)), self._hosts))
        if groups < 0:
            raise InputError(f"The first host refused the checkpoint in {self._store}.")
        return saved, groups

    def _save(self, snapshot: Snapshot) -> None:
        if self._store is not None and self._is_keeper:
            self._store.save(self._settings(), snapshot)
        self._in_use, self._is_behind, self._saved_at = True, False, time.monotonic()


def digest(tree: Any) -> str:
    """A checksum of the arrays' shapes, types and values."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        array = np.ascontiguousarray(_numbers(leaf))
        checksum = zlib.crc32(f"{array.shape} {array.dtype}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).view(np.uint8).data, checksum)
    return f"checksum {checksum:08x}"


def describe_optimizer(optimizer: optax.GradientTransformation) -> str:
    """A checksum of what it computes, since its settings lie hidden in closures."""

    def first_update(weights: Any) -> Any:
        return optimizer.update(weights, optimizer.init(weights), weights)

    try:
        program = str(jax.make_jaxpr(first_update)({"kernel": np.zeros((2, 2), np.float32)}))
    except Exception:  # one that takes only the real weights, by their names
        return "the caller's"
    return f"the caller's, of checksum {zlib.crc32(_text(program).encode()):08x}"


def _text(value: Any) -> str:
    """On one line, and without the addresses that differ from one process to the next."""
    return " ".join(re.sub(r"# \w+| at 0x[0-9a-fA-F]+", "", str(value)).split())


def _numbers(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if is_key(leaf) else leaf


def _leaves(state: LoopState) -> list[np.ndarray]:
    return to_host([_numbers(leaf) for leaf in jax.tree.leaves(state)])


def _put_like(saved: np.ndarray, fresh: jax.Array) -> jax.Array:
    array: Any = saved
    if is_key(fresh):
        array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(fresh))
    return place(array, fresh.sharding) if fresh.committed else jax.device_put(array)
