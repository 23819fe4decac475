"""Shows one line on standard error that says what long work is doing, and how long it has left.

Code reports its progress inside `working` or `in_steps`. The line appears by itself on a terminal
and in a notebook once the work has taken a few seconds, and is erased at the end. Work that is
nested in other work adds its text to the same line.
"""

import contextlib
import contextvars
import dataclasses
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")
SECONDS_BEFORE_LINE, SECONDS_BETWEEN_LOG_LINES = 2.0, 10.0


class Line:
    """The line on standard error that progress is written to.

    On a terminal or in a notebook, each text overwrites the last. If standard error is a file or a
    pipe, it gets a plain line now and then, but only with `logs`. With `quiet`, nothing is shown.
    """

    def __init__(self, *, quiet: bool = False, logs: bool = False) -> None:
        is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._is_live = not quiet and (is_terminal or "ipykernel" in sys.modules)
        self._logs = logs and not quiet
        self._most = shutil.get_terminal_size().columns - 1 if is_terminal else 120
        self._since, self._width, self._is_stopped = time.monotonic(), 0, False

    def show(self, text: str) -> None:
        """Shows `text` if it is time to. After `stop`, it raises `KeyboardInterrupt` instead."""
        if self._is_stopped:
            raise KeyboardInterrupt
        waited = time.monotonic() - self._since
        if self._is_live and waited >= SECONDS_BEFORE_LINE:
            text = text[-self._most :]  # a line that wraps cannot be overwritten
            print(f"\r{text:<{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(text)
        elif self._logs and waited >= SECONDS_BETWEEN_LOG_LINES:
            print(text, file=sys.stderr, flush=True)
            self._since = time.monotonic()

    def stop(self) -> None:
        """Interrupts the work of other threads, each when it next reports progress."""
        self._is_stopped = True

    def wipe(self) -> None:
        if self._width:
            print("\r" + " " * self._width + "\r", end="", file=sys.stderr, flush=True)
            self._width = 0


@dataclasses.dataclass
class Work:
    """A piece of work in progress, which `working` yields.

    Attributes:
        line: where it reports.
        outer: the pieces of work that it is nested in, the outermost first.
        text: its own part of the line.
    """

    line: Line
    outer: tuple["Work", ...]
    text: str
    _ends: tuple[float, float] | None = None

    def update(self, text: str, seconds_left: tuple[float, float] | None = None) -> None:
        """Replaces this work's text, and shows the line again.

        `seconds_left` is a lower and an upper estimate of the remaining time. The line shows the
        estimate of the outermost work that has one which has not run out.
        """
        now = time.monotonic()
        self.text, self._ends = (
            text,
            seconds_left and (now + seconds_left[0], now + seconds_left[1]),
        )
        works = [*self.outer, self]
        ends = next((work._ends for work in works if work._ends and work._ends[1] > now), None)
        left = f": {time_left(ends[0] - now, ends[1] - now)}" if ends else ""
        self.line.show(", ".join(work.text for work in works if work.text) + left)


_open: contextvars.ContextVar[tuple[Work, ...]] = contextvars.ContextVar("work", default=())


@contextlib.contextmanager
def working(text: str = "", line: Line | None = None) -> Iterator[Work]:
    """Reports `text` as work in progress for the block, by default on the enclosing work's line."""
    outer = _open.get()
    work = Work(line or (outer[-1].line if outer else Line()), outer, text)
    token = _open.set((*outer, work))
    try:
        if text:
            work.update(text)
        yield work
    finally:
        _open.reset(token)
        if not outer:
            work.line.wipe()


@contextlib.contextmanager
def in_steps(what: str, items: Sequence[Item]) -> Iterator[Iterator[Item]]:
    """Yields an iterator over `items` that reports progress, such as "run 2 of 5".

    `what` is the word for one item. The estimate of the time left assumes that all items take about
    equally long.
    """

    def steps(work: Work) -> Iterator[Item]:
        starts: list[float] = []
        for done, item in enumerate(items):
            starts.append(time.monotonic())
            timed = starts[done > 1 :]  # the first step also compiles
            left = done and (timed[-1] - timed[0]) / (len(timed) - 1) * (len(items) - done)
            work.update(f"{what} {done + 1} of {len(items)}", (left, left) if done else None)
            yield item

    with working() as work:
        yield steps(work)


@contextlib.contextmanager
def mapped(
    function: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Iterator[Iterator[Result]]:
    """Yields `map(function, items)`, computed in several threads that report on the current line.

    The results come in the order of the items. If the block raises, items that have not started are
    cancelled, and the running ones are interrupted when they next report progress.
    """
    if threads == 1:
        yield map(function, items)
        return
    with working() as work, ThreadPoolExecutor(threads) as pool:
        pending = [pool.submit(contextvars.copy_context().run, function, item) for item in items]
        try:
            yield (pending.pop(0).result() for _ in items)
        except BaseException:
            work.line.stop()
            pool.shutdown(cancel_futures=True)
            raise


def time_left(fewest: float, most: float) -> str:
    """Formats a range of seconds, as in "about 3 min left" or "40 s to 2 min left"."""
    first, last = _duration(fewest), _duration(most)
    return f"about {last} left" if first == last else f"{first} to {last} left"


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
