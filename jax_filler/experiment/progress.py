"""Progress on standard error: a live line on a terminal, an occasional plain one elsewhere."""

import sys
import textwrap
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from rich.console import Console
from rich.text import Text

from jax_filler.heads import DEFAULT_HEAD
from jax_filler.training import Progress

_SECONDS_BETWEEN_LINES = 10


class Reporter:
    """A context manager. A `quiet` one shows nothing."""

    def __init__(self, *, quiet: bool = False) -> None:
        self._quiet, self._last_line = quiet, time.monotonic()
        self.metric = DEFAULT_HEAD.metric
        console = Console(stderr=True)
        self._status = console.status("") if console.is_terminal and not quiet else None

    def __enter__(self) -> Self:
        if self._status is not None:
            self._status.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._status is not None:
            self._status.stop()

    def say(self, text: str) -> None:
        """A line that stays."""
        if not self._quiet:
            print(wrap(text), file=sys.stderr, flush=True)
            self._last_line = time.monotonic()

    def doing(self, text: str) -> None:
        if self._status is not None:
            self._status.update(Text(text))
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self.say(text)

    def epochs(self, label: str) -> Callable[[Progress], None]:
        """The `progress` callback of a training run that starts now."""
        self.doing(f"{label}: starting")
        key, digits = self.metric.key, ".1%" if self.metric.is_share else ".4g"
        return lambda progress: self.doing(
            f"{label}: epoch {progress.epoch}/{progress.max_epochs}, "
            f"loss {progress.metrics['loss']:.3f}, "
            f"validation {progress.metrics[key]:{digits}}"
        )


def wrap(text: str) -> str:
    return textwrap.fill(
        text, 79, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
