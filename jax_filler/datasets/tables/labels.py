"""The labels of a node table: the columns named, or `label`, or all that begin with `label_`."""

import re

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.readers.text_labels import number_classes
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.numbers import maybe_numbers, numbers
from jax_filler.datasets.tables.request import Request
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.tasks import CLASS_TASKS, MANY_VALUES, Wanted
from jax_filler.datasets.wording import listed, quoted
from jax_filler.errors import InputError

_PREFIX = "label_"
_ADVICE = "For this task a label is a number, or empty."
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
Labels = tuple[str | None, np.ndarray | None, tuple[str, ...] | None]


def label_columns(table: Table, request: Request) -> list[int]:
    wanted = request.wanted
    if request.labels:
        return [roles.named(table, name, "--label-column") for name in request.labels]
    if (single := roles.find(table, "label")) is not None:
        return [single]
    if not wanted.labels and wanted.task is None:
        return []  # Beside a column `label`, a model may have been trained on them as features.
    columns = [c for c, name in enumerate(table.header) if name.lower().startswith(_PREFIX)]
    if wanted.labels and wanted.task != "link" and not columns:
        raise roles.missing(table, "label")
    return columns


def read_labels(table: Table, columns: list[int], request: Request) -> Labels:
    """The task, the labels row by row, and the names of their classes or columns."""
    wanted, where = request.wanted, f"{table.where}: the label"
    if wanted.task == "link" or not columns:
        return wanted.task, None, None
    names = [table.header[column] for column in columns]
    if len(columns) == 1 and (request.labels or not names[0].lower().startswith(_PREFIX)):
        return _of_one_column(table, columns[0], wanted, where)
    values = np.column_stack([numbers(table, c, _ADVICE) for c in columns]).astype(np.float32)
    if (task := wanted.task_of(values, where)) in CLASS_TASKS:
        raise InputError(
            f"{where} columns may be flags, values, or one class written out. Pass --task "
            "multilabel or regression, or put each node's class into one column 'label'."
        )
    return task, values, tuple(re.sub(f"(?i)^{_PREFIX}", "", name) for name in names)


def _of_one_column(table: Table, column: int, wanted: Wanted, where: str) -> Labels:
    task, values = wanted.task, None
    if task is None and len(table.cells(column).unique()) > MANY_VALUES:
        values = maybe_numbers(table, column, None)
        task = None if values is None else wanted.task_of(values, where)
    if task not in CLASS_TASKS:
        values = numbers(table, column, _ADVICE) if values is None else values
        return task, values.astype(np.float32)[:, None], None

    distinct, codes = table.distinct(column)
    if wanted.labels and len(distinct) == len(codes) > MANY_VALUES:
        raise InputError(
            f"{table.where}: {quoted(table.header[column])} differs in every row, like a name. "
            f"Say which of {listed(table.header, 30)} is to be predicted: --label-column NAME."
        )
    limits.check_limit(table.where, "classes", len(distinct) - 1, limits.MAX_CLASSES)
    texts = distinct.to_pylist()
    if wanted.task is None and any(map(_FRACTION.fullmatch, texts)):
        table.notes.append(
            "Took the labels for classes, as they are few. If not: --task regression."
        )
    class_of, names = number_classes(set(texts), table.notes)
    labels = np.array([class_of[text] for text in texts])[codes]
    sizes = np.bincount(labels[labels >= 0])
    if rare := [names[label] for label in np.flatnonzero(sizes == 1).tolist()]:
        table.notes.append(f"These labels occur only once, and may be typos: {listed(rare)}.")
    return task, labels, names
