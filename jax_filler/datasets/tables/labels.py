"""The labels of a node table: the columns named, or `label`, or all that begin with `label_`."""

import re
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import has_classes
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.names import as_names, natural_order
from jax_filler.datasets.request import Request
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.categories import folded, usual_spellings
from jax_filler.datasets.tables.numbers import is_gap, maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table, is_text, to_numpy, without_point_zero
from jax_filler.datasets.wording import counted, listed, quoted, taken_as_unlabelled
from jax_filler.errors import InputError

_PREFIX = "label_"
_ADVICE = "For this task a label is a number, or empty."
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0{1,2})?")
_MANY_CLASSES = 20


class Labels(NamedTuple):
    """`values` go row by row, and `names` are those of their classes or columns."""

    task: str | None
    values: np.ndarray | None = None
    names: tuple[str, ...] | None = None


def label_columns(table: Table, request: Request) -> list[int]:
    if names := as_names(request.label):
        return [roles.named(table, name, "--label-column") for name in names]
    if (single := roles.find(table, "label")) is not None:
        return [single]
    if not request.require_labels and request.task is None:
        return []  # Beside a column `label`, a model may have been trained on them as features.
    columns = [c for c, name in enumerate(table.header) if name.lower().startswith(_PREFIX)]
    if request.require_labels and request.task != "link" and not columns:
        raise roles.missing(table, "label")
    return columns


def read_labels(table: Table, columns: list[int], request: Request, past: np.ndarray) -> Labels:
    """Only the rows in the mask `past` decide the task and the list of classes."""
    if request.task == "link" or not columns:
        return Labels(request.task)
    names = [table.header[column] for column in columns]
    where = f"{table.where}, {listed(names)}"
    table = _with_gaps_emptied(table, columns, request)
    if len(columns) == 1 and (as_names(request.label) or not names[0].lower().startswith(_PREFIX)):
        found = maybe_numbers(table, columns[0]) if request.task is None else None
        task = request.task_for(found.values[past], where) if found else request.task
        if has_classes(task):
            return _classes(table, columns[0], request, past)
        found = found or read_numbers(table, columns[0], _ADVICE)
        return Labels(task, found.values.astype(np.float32)[:, None])
    values = np.stack([read_numbers(table, c, _ADVICE).values for c in columns], 1, dtype="float32")
    if has_classes(task := request.task_for(values[past], where)):
        raise InputError(
            f"{where} may be flags, values, or one class written out. Pass --task multilabel or "
            "regression, or put each node's class into one column 'label'."
        )
    return Labels(task, values, tuple(re.sub(f"(?i)^{_PREFIX}", "", name) for name in names))


def _with_gaps_emptied(table: Table, columns: list[int], request: Request) -> Table:
    """The table in which the cells that mean unlabelled are empty."""
    gap_words = folded(pa.array(request.gap_words, pa.string()))
    emptied = {}
    for column in columns:
        cells = table.cells(column)
        if request.unlabelled is None and not is_text(cells):
            continue
        texts, codes = table.distinct(column)
        means_gap = to_numpy(pc.is_in(folded(without_point_zero(texts)), gap_words))
        if means_gap.any():
            emptied[column] = pc.if_else(means_gap[codes], None, cells)
            found = texts.filter(means_gap).to_pylist()
            table.notes.append(taken_as_unlabelled(found, table.header[column]))
    return replace(table, fetch=lambda c: emptied[c] if c in emptied else table.fetch(c))


def _classes(table: Table, column: int, request: Request, past: np.ndarray) -> Labels:
    texts, codes = table.distinct(column)
    if request.require_labels and len(texts) == len(codes) > _MANY_CLASSES:
        raise InputError(
            f"{table.where}: {quoted(table.header[column])} differs in every row, like a name. "
            f"Say which of {listed(table.header, 30)} is to be predicted: --label-column NAME."
        )
    limits.check_limit(table.where, "classes", len(texts) - 1, limits.MAX_CLASSES)
    counts = np.bincount(codes[past], minlength=len(texts))
    names = _class_of_each(table, texts, counts, request.unlabelled is None)
    known = {name for name, count in zip(names, counts, strict=True) if name and count}
    classes = sorted(known, key=natural_order)
    later = sorted(set(names) - known - {""}, key=natural_order)
    number = {name: place for place, name in enumerate(classes + later)}
    labels = np.array([number.get(name, UNLABELLED) for name in names])[codes]
    if later:
        labels = _with_later_classes(table, labels, len(classes), later, request)
    sizes = np.bincount(labels[labels >= 0], minlength=len(classes))[: len(classes)]
    if rare := [classes[label] for label in np.flatnonzero(sizes == 1)]:
        table.notes.append(f"These labels occur only once, and may be typos: {listed(rare)}.")
    return Labels(request.task, labels, tuple(classes))


def _class_of_each(
    table: Table, texts: pa.Array, counts: np.ndarray, has_usual_gaps: bool
) -> list[str]:
    """The name of each text's class, or "" for none. Texts of count 0 decide nothing."""
    # pandas writes 3 as 3.0 in a column that has gaps.
    whole = [match and match[1] for match in map(_WHOLE_NUMBER.fullmatch, texts.to_pylist())]
    gaps = is_gap(texts) if has_usual_gaps else to_numpy(pc.equal(texts, ""))
    seen = {whole[place] for place in np.flatnonzero((counts > 0) & ~gaps)}
    if seen and None not in seen:
        unlabelled = None
        if has_usual_gaps and "-1" in seen and {"0", "1"} <= seen:
            if len(seen) == 3:
                table.notes.append("Took -1 for a class beside 0 and 1. If not: --unlabelled -1.")
            elif sum(str(name).startswith("-") for name in seen) == 1:
                table.notes.append("Took -1 to mean unlabelled, as the classes count from 0.")
                unlabelled = "-1"
        named = zip(whole, texts.to_pylist(), gaps, strict=True)
        return [
            "" if gap or (name or text) == unlabelled else name or text for name, text, gap in named
        ]
    lengths = to_numpy(pc.utf8_length(texts))[counts > 0]
    is_alphabet = len(lengths) > _MANY_CLASSES and lengths.max() == 1
    return texts.to_pylist() if is_alphabet else usual_spellings(table, "labels", texts, counts)


def _with_later_classes(
    table: Table, labels: np.ndarray, num_classes: int, later: list[str], request: Request
) -> np.ndarray:
    """No model has an output for a class that only the test period has."""
    is_later = labels >= num_classes
    is_binary = request.task == "binary" or (request.task is None and num_classes <= 2)
    outcome = "are left out of the two-class score" if is_binary else "count as wrong answers"
    table.notes.append(
        f"Only the test period has the labels {listed(later)}, on "
        f"{counted(is_later.sum(), 'node')}. They {outcome}."
    )
    return np.where(is_later, UNLABELLED, labels) if is_binary else labels
