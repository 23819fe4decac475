"""Infers the task and the classes from a node table's labels, and reads the labels by them.

The labels are in the columns that the schema names, or else in `label`, or else in all columns that
begin with `label_`.
"""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import has_classes, task_for
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.names import natural_order
from jax_filler.datasets.schema import Schema
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.categories import folded, places_among, usual_spellings
from jax_filler.datasets.tables.numbers import maybe_numbers, read_numbers
from jax_filler.datasets.tables.table import Table, is_text, to_numpy, without_point_zero
from jax_filler.datasets.wording import counted, listed, quoted, taken_as_unlabelled
from jax_filler.errors import InputError

_PREFIX = "label_"
_ADVICE = "For this task a label is a number, or empty."
_WHOLE_NUMBER = r"^(-?\d+)(?:[.,]0{1,2})?$"  # pandas writes 3 as 3.0 in a column that has gaps.
_MANY_CLASSES = 20


def label_columns(table: Table, schema: Schema, is_required: bool) -> list[int]:
    """Finds the columns of labels. A table that is only to be predicted on may lack them."""
    is_needed = is_required and schema.task != "link"
    if schema.label:
        is_optional = schema.features is not None and not is_needed
        if is_optional and not all(roles.called(table.header, name) for name in schema.label):
            return []
        return [roles.named(table, name, "--label-column") for name in schema.label]
    if (single := roles.find(table, "label")) is not None:
        return [single]
    if not is_required and schema.task is None:
        return []
    columns = [c for c, name in enumerate(table.header) if name.lower().startswith(_PREFIX)]
    if is_needed and not columns:
        raise roles.missing(table, "label")
    return columns


def infer_labels(
    table: Table, columns: list[int], schema: Schema, past: np.ndarray, is_required: bool
) -> Schema:
    """Completes the schema's `label`, `task` and `classes` from these `columns` of labels.

    Only the rows in the mask `past` count, so that a test period adds no class. `is_required` says
    that the labels are to be trained on, and makes doubt about the task an error.
    """
    if schema.task == "link" or not columns or schema.classes is not None:
        return schema
    names = tuple(table.header[column] for column in columns)
    where, table = f"{table.where}, {listed(names)}", _without_gap_words(table, columns, schema)
    is_single = len(columns) == 1 and bool(schema.label or not names[0].lower().startswith(_PREFIX))
    schema = replace(schema, label=names)
    if is_single:
        values = maybe_numbers(table, columns[0]) if schema.task is None else None
        task = schema.task if values is None else task_for(values[past], where, is_required)
        if has_classes(task):
            return _infer_classes(table, columns[0], schema, past, is_required)
        return replace(schema, task=task)
    task = schema.task or task_for(_values(table, columns)[past], where, is_required)
    if has_classes(task):
        raise InputError(
            f"{where} may be flags, values, or one class written out. Pass --task multilabel or "
            "regression, or put each node's class into one column 'label'."
        )
    return replace(
        schema, task=task, classes=tuple(re.sub(f"(?i)^{_PREFIX}", "", n) for n in names)
    )


def read_labels(
    table: Table, columns: list[int], schema: Schema, may_be_new: np.ndarray
) -> np.ndarray | None:
    """Returns classes `[rows]`, or values `[rows, columns]`, or None if there are no labels.

    A class that the schema lacks is refused, except in the rows of the mask `may_be_new`, such as a
    test period. No model has an output for it, so it gets a number past the schema's classes,
    or in a binary task counts as unlabelled. An unlabelled row has -1, or NaN among values.
    """
    if schema.task == "link" or not columns:
        return None
    table = _without_gap_words(table, columns, schema)
    if not has_classes(schema.task):
        return _values(table, columns)
    classes, (texts, codes) = schema.classes or (), table.distinct(columns[0])
    if all(re.fullmatch(_WHOLE_NUMBER, name) for name in classes):
        texts = _as_whole_numbers(table, texts, schema)
    places = places_among(classes, texts)
    is_new = (places < 0) & to_numpy(pc.not_equal(texts, ""))
    problem = (
        f"{{cell}} is none of the classes {listed(classes)}. If it means that the node has no "
        "label, name it in --unlabelled."
    )
    table.refuse(is_new[codes] & ~may_be_new, columns[0], problem)
    if is_new.any():
        counts = np.bincount(codes, minlength=len(texts))[is_new]
        names = usual_spellings(table, "labels", texts.filter(is_new), counts)
        later, is_binary = sorted(set(names), key=natural_order), schema.task == "binary"
        if not is_binary:
            places[is_new] = [len(classes) + later.index(name) for name in names]
        outcome = "are left out of the two-class score" if is_binary else "count as wrong answers"
        table.notes.append(
            f"Training never saw the labels {listed(later)}, on {counted(counts.sum(), 'node')}. "
            f"They {outcome}."
        )
    return np.where(places < 0, UNLABELLED, places)[codes]


def _values(table: Table, columns: list[int]) -> np.ndarray:
    return np.stack([read_numbers(table, c, _ADVICE) for c in columns], 1, dtype=np.float32)


def _without_gap_words(table: Table, columns: list[int], schema: Schema) -> Table:
    """Returns the table with the labels that mean "unlabelled", such as `NA`, made empty."""
    gap_words = folded(pa.array(schema.unlabelled_words, pa.string()))
    emptied = {}
    for column in columns:
        cells = table.cells(column)
        if schema.unlabelled is None and schema.missing is None and not is_text(cells):
            continue
        texts, codes = table.distinct(column)
        means_gap = to_numpy(pc.is_in(folded(without_point_zero(texts)), gap_words))
        if means_gap.any():
            emptied[column] = pc.if_else(means_gap[codes], None, cells)
            found = texts.filter(means_gap).to_pylist()
            table.notes.append(taken_as_unlabelled(found, table.header[column]))
    return replace(
        table,
        fetch=lambda column: emptied[column] if column in emptied else table.fetch(column),
        schema=replace(table.schema, missing=()),
    )


def _as_whole_numbers(table: Table, texts: pa.Array, schema: Schema) -> pa.Array:
    """Respells labels for classes that are numbers, among which `None` and `-` mean no label."""
    whole = pc.replace_substring_regex(texts, _WHOLE_NUMBER, r"\1")
    return pc.if_else(table.has_no_value(texts), "", whole) if schema.unlabelled is None else whole


def _infer_classes(
    table: Table, column: int, schema: Schema, past: np.ndarray, is_required: bool
) -> Schema:
    """Returns the schema with the classes that the rows in the mask `past` have, and their task."""
    texts, codes = table.distinct(column)
    if is_required and len(texts) == len(codes) > _MANY_CLASSES:
        raise InputError(
            f"{table.where}: {quoted(table.header[column])} differs in every row, like a name. "
            f"Say which of {listed(table.header, 30)} is to be predicted: --label-column NAME."
        )
    limits.check_limit(table.where, "classes", len(texts) - 1, limits.MAX_CLASSES)
    counts = np.bincount(codes[past], minlength=len(texts))
    texts, counts = texts.filter(counts > 0), counts[counts > 0]
    names = _as_whole_numbers(table, texts, schema).to_pylist()
    seen = set(names) - {""}
    if not (seen and all(re.fullmatch(_WHOLE_NUMBER, name) for name in seen)):
        is_alphabet = len(texts) > _MANY_CLASSES and max(map(len, texts.to_pylist())) == 1
        names = (
            texts.to_pylist() if is_alphabet else usual_spellings(table, "labels", texts, counts)
        )
    elif schema.unlabelled is None and _minus_one_is_no_class(table, seen):
        schema = replace(schema, unlabelled=(*schema.missing_words, "none", "-", "-1"))
        names = ["" if name == "-1" else name for name in names]
    sizes = dict.fromkeys(sorted(set(names) - {""}, key=natural_order), 0)
    for name, count in zip(names, counts.tolist(), strict=True):
        if name:
            sizes[name] += count
    if rare := [name for name, size in sizes.items() if size == 1]:
        table.notes.append(f"These labels occur only once, and may be typos: {listed(rare)}.")
    task = schema.task or ("binary" if len(sizes) <= 2 else "multiclass")
    return replace(schema, task=task, classes=tuple(sizes))


def _minus_one_is_no_class(table: Table, classes: set[str]) -> bool:
    """Returns whether -1 means unlabelled, as it does beside three or more classes from 0 up."""
    if not {"-1", "0", "1"} <= classes:
        return False
    if len(classes) == 3:
        table.notes.append("Took -1 for a class beside 0 and 1. If not: --unlabelled -1.")
        return False
    return sum(name.startswith("-") for name in classes) == 1
