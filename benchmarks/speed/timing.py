"""Medians of repeated calls."""

import statistics
import time
from collections.abc import Callable


def seconds_of(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def median_seconds(*calls: Callable[[], object], budget: float) -> list[float]:
    """After a call to warm up, times each in turn: at least twice, and for `budget` seconds.

    Work of over half a minute is timed once, since warming up means nothing to it.
    """
    first = [seconds_of(call) for call in calls]
    if min(first) > 30:
        return first
    rounds: list[list[float]] = []
    end = time.perf_counter() + budget
    while len(rounds) < 2 or time.perf_counter() < end:
        rounds.append([seconds_of(call) for call in calls])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]
