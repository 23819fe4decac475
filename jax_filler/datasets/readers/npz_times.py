"""The arrays of an `.npz` that tell when its nodes and edges came."""

from dataclasses import replace

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.names import as_names
from jax_filler.datasets.periods import (
    EDGE_TIME,
    NODE_TIME,
    Periods,
    Times,
    cut_periods,
    periods_of_masks,
)
from jax_filler.datasets.readers.arrays import Archive
from jax_filler.datasets.request import Request
from jax_filler.datasets.splits import strata
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError


def split_by_time(archive: Archive, raw: RawGraph, request: Request) -> RawGraph:
    """`raw` with its periods, if the file has times. Its edges must be in the file's order."""
    ignored = as_names(request.ignore)
    if unknown := [name for name in ignored if name not in (*archive, NODE_TIME, EDGE_TIME)]:
        raise InputError(f"{archive.path} has no array {listed(unknown)} to ignore.")
    usual = {name for name in (NODE_TIME, EDGE_TIME) if name in archive and name not in ignored}
    if (periods := _periods(archive, raw, request, NODE_TIME in usual)) is None:
        return raw
    raw = replace(raw, periods=periods, splits=[periods.split])
    if (key := request.edge_time or (EDGE_TIME if EDGE_TIME in usual else None)) is None:
        return raw
    return replace(raw, edge_times=_read_times(archive, key, len(raw.sources), "edge"))


def _periods(archive: Archive, raw: RawGraph, request: Request, has_usual: bool) -> Periods | None:
    is_asked = bool(request.time or len(request.time_cuts) or request.edge_time)
    if is_asked and not (request.time or has_usual):
        raise InputError("--time-cuts and --edge-time-column need --time-column.")
    if has_usual and request.time not in (None, NODE_TIME):
        raise InputError(
            f"{archive.path} has {NODE_TIME!r} too. To split by {request.time!r} in its place, add "
            f"--ignore-columns {NODE_TIME}."
        )
    if is_asked and raw.labels is None:
        raise InputError("--time-column splits labelled nodes, so it needs a task with labels.")
    masks = [split for split in raw.splits if np.any(split)]
    is_for_training = request.require_labels or bool(masks)
    if raw.labels is None or not (is_asked or (has_usual and is_for_training)):
        return None

    times = _read_times(archive, request.time or NODE_TIME, raw.features.shape[0], "node")
    if len(raw.labels) != len(times.values):
        return None  # `assemble` says what is wrong with the labels
    may_follow = len(masks) == 1 and not len(request.time_cuts)
    if may_follow and (periods := periods_of_masks(times, masks[0], raw.notes)):
        return periods
    if masks and not is_asked:
        raw.notes.append(
            f"The masks decide the split, and they do not follow {times.name}, so training sees "
            "nodes and edges of all times. To split by time in their place: "
            f"--time-column {NODE_TIME}."
        )
        return None
    if masks:
        raw.notes.append("Ignored the file's masks: the time decides.")
    return cut_periods(times, request.time_cuts, strata(raw.labels) >= 0, raw.notes)


def _read_times(archive: Archive, key: str, count: int, owner: str) -> Times:
    values, where = archive[key], archive.where(key)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "iufM":
        raise InputError(
            f"{where} must hold a number or a datetime64 for each of {counted(count, owner)}, but "
            f"is {values.dtype} of shape {values.shape}. Or leave it out: --ignore-columns {key}."
        )
    if are_dates := values.dtype.kind == "M":
        values = (values.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    values = values.ravel().astype(np.float64)
    if not (is_known := np.isfinite(values)).all():
        raise InputError(
            f"{where} has no time for {owner} {is_known.argmin()}. Fill it in, or leave the array "
            f"out: --ignore-columns {key}."
        )
    return Times(values, are_dates, str(archive.path), quoted(key))
