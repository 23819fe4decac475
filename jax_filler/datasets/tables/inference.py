"""Infers how each column of a node table becomes features, and takes its statistics.

The result is a `Column` for each column, which `encoding` applies. In this module a *kind* is the
type of a column, such as `"number"` or `"category"`, and a kind is *forced* if an option names the
column. A *space* is a set of ids with its own table: the nodes, the users or the items. Only the
rows that the caller passes decide anything, so that in a split by time nothing of the validation
and test periods reaches the model.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.schema import FORCED_KINDS, NODE, Column, Schema
from jax_filler.datasets.splits import PARTS, strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.categories import fit_categories, fit_tags, has_tags, is_varied
from jax_filler.datasets.tables.dates import dates_in, has_dates, infer_day_first
from jax_filler.datasets.tables.leaks import renames_label
from jax_filler.datasets.tables.numbers import infer_notation, is_empty, numbers_in
from jax_filler.datasets.tables.table import Table, is_text
from jax_filler.datasets.tables.text import fit_words, is_prose
from jax_filler.datasets.tables.vectors import infer_width, spread
from jax_filler.datasets.transform import are_far_apart
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

ROW_INDEX = re.compile(r"Unnamed: \d+.*|__index_level_\d+__")
_ADVICE = (
    "Mend it, or name it in --missing, or the column in --category-columns or --ignore-columns."
)
_COUNTERS = {"index", "idx", "row", "line", "level", "no", "nr", "num", "number", "seq", "serial"}
_FIT = {"category": fit_categories, "tags": fit_tags, "text": fit_words}
_ALL_RARE = {
    "category": "categories that are all rare",
    "tags": "tags that are each in one row",
    "text": "text whose words are each in one row, or in all",
}
_LARGEST_UNSCALED = 10  # Beyond this, the users' numbers would swamp the items', or the reverse.
_SHOWN = 30


class Inferred(NamedTuple):
    """The columns of one table that give features, and `(name, reason)` for all others."""

    columns: tuple[Column, ...]
    left_out: tuple[tuple[str, str], ...]


class _Fitted(NamedTuple):
    """A column, and the largest magnitude of its values before scaling."""

    column: Column
    size: float = 1.0


def infer_features(
    table: Table,
    free: list[int],
    rows: np.ndarray,
    labels: np.ndarray | None,
    schema: Schema,
    space: str,
) -> Inferred:
    """Completes the schema's columns for the table of one space of ids.

    If the schema has features already, they stay, and only the columns that it newly forces to be
    categories, tags or text are fitted.

    Args:
        table: the table.
        free: the positions of the columns that may give features.
        rows: the indices of the rows whose cells decide, in the order of their nodes.
        labels: the label of every row, or None. It serves to recognise columns that only rename the
            label.
        schema: the caller's options, and what has been inferred so far.
        space: `"node"`, `"user"` or `"item"`.
    """
    forced = {
        column: kind
        for option, kind in FORCED_KINDS.items()
        for name in getattr(schema, option) or ()
        for column in roles.called(table.header, name)
    }
    known = schema.columns_of(space)
    if schema.features is not None:
        settled = {loose(column.name) for column in known}
        settled |= {
            loose(name)
            for name, why in schema.left_out_of(space).items()
            if why in _ALL_RARE.values()
        }
        free = [c for c in free if c in forced and loose(table.header[c]) not in settled]
    labelled = rows if labels is None else rows[strata(labels)[rows] >= 0]
    fitted, left_out = [], []
    for part, column, kind in _columns_to_fit(table, free, rows, forced):
        if kind is not None:
            found = _forced(part, column, rows, kind)
        else:
            found = _inferred(part, column, rows, schema, space, is_only=len(free) == 1)
            if isinstance(found, _Fitted) and renames_label(
                part, column, found.column, labels, labelled
            ):
                flag = "--text-columns" if found.column.kind == "text" else "--category-columns"
                found = f"what only renames the label ({flag} uses it)"
        if isinstance(found, str):
            left_out.append((part.header[column], found))
            part.forget(column)
        else:
            fitted.append(found)

    columns = [replace(column, space=space) for column in _scaled(fitted, schema, space)]
    columns.sort(key=lambda column: column.kind in ("tags", "text"))  # The sparse ones come last.
    _note(table, columns, left_out)
    return Inferred((*known, *columns), tuple(left_out))


def check_has_features(table: Table, inferred: Inferred) -> None:
    """Raises if no column gives features, and says why each was left out."""
    if not inferred.columns:
        reasons = "".join(f" It has {why}: {names}." for why, names in _grouped(inferred.left_out))
        raise InputError(
            f"{table.where} has no features.{reasons} Add numbers, dates, categories or text."
        )


def _columns_to_fit(
    table: Table, free: list[int], rows: np.ndarray, forced: dict[int, str]
) -> Iterator[tuple[Table, int, str | None]]:
    """Yields `(table, column, forced kind or None)` for each column that is to be fitted.

    A column whose cells are lists of one length is spread into a table of its own, with a column
    for each place in the list.
    """
    limits.check_feature_shape(table.where, len(table.rows), len(free))
    for column in free:
        if column not in forced and (width := infer_width(table, column, rows)):
            places = spread(table, column, width)
            yield from ((places, place, None) for place in range(width))
        else:
            yield table, column, forced.get(column)


def _forced(table: Table, column: int, rows: np.ndarray, kind: str) -> _Fitted | str:
    """Fits a column as categories, tags or text, or returns the reason why it gives no feature."""
    fitted = _FIT[kind](table, column, rows)
    return _ALL_RARE[kind] if fitted is None else _Fitted(fitted)


def _inferred(
    table: Table, column: int, rows: np.ndarray, schema: Schema, space: str, is_only: bool
) -> _Fitted | str:
    """Returns how a column gives features, or else a phrase that says why it is left out.

    `is_only` says that the table has no other column that could give features.
    """
    name = table.header[column]
    if ROW_INDEX.fullmatch(name):
        return "pandas' row index"
    if name.endswith(":IGNORE"):
        return "what the header says to ignore"
    if is_empty(table, column):
        return "empty columns"
    if notation := infer_notation(table, column, _ADVICE, rows):
        values = numbers_in(table, column, notation, _ADVICE)
        read = Column(name, decimal_mark=notation.decimal_mark, unit=notation.unit)
        return _fit_values(table, read, values[rows], is_only)
    if has_dates(table, column, rows):
        read = Column(name, "date", day_first=infer_day_first(table, column, rows))
        return _fit_values(table, read, dates_in(table, column, read.day_first)[rows], is_only)
    if schema.tags is None and has_tags(table, column, rows):
        return _forced(table, column, rows, "tags")
    if not is_text(table.cells(column)):
        return "what is neither numbers, dates, text, tags nor lists of one length"

    found: _Fitted | str = "names, ids and other text (--text-columns reads it)"
    if not is_varied(table, column, rows):
        found = _forced(table, column, rows, "category")
    # Categories that pool most of their rows would lose what the words of those rows say.
    is_poor = isinstance(found, str) or (found.column.unfit_share or 0) > 0.5
    if is_poor and schema.text is None and is_prose(table, column, rows, space == "item"):
        return _forced(table, column, rows, "text")
    return found


def _fit_values(table: Table, read: Column, values: np.ndarray, is_only: bool) -> _Fitted | str:
    """Takes the statistics of a column of numbers or dates, or returns why it is left out.

    Ids, split masks and row counters are left out. `read` says how the cells were parsed, and
    `values` has NaN for a missing one. A counter stays if it `is_only`, the table's one candidate
    for a feature.
    """
    gaps, words = np.isnan(values), words_of(read.name)
    known = values[~gaps] if gaps.any() else values
    if not len(known):
        return "empty columns"
    low, high, mean = known.min(), known.max(), float(known.mean())
    are_flags = low >= 0 and high <= 1 and bool(((known == 0) | (known == 1)).all())
    if are_flags and {"mask", "split", "fold"} & set(words) and PARTS.keys() & words:
        return "further masks and splits"
    if words[-1:] == ["id"] and not are_flags and (known == np.rint(known)).all():
        return "ids (--category-columns uses them)"
    if high - low == len(known) - 1 > 1 and (np.diff(np.sort(known)) == 1).all():
        if (not words or _COUNTERS & set(words)) and not is_only:
            return "row numbers"
        table.notes.append(
            f"{quoted(read.name)} is a feature, but looks like a row number. To leave it out: "
            f"--ignore-columns {shlex.quote(read.name)}."
        )
    read = replace(read, fill=mean, flags_gaps=bool(gaps.any()))
    if not are_flags:
        read = replace(read, mean=mean, std=float(known.std()) if high > low else 1.0)
    elif read.kind == "number":
        read = replace(read, kind="flag")
    return _Fitted(read, max(-low, high))


def _scaled(fitted: list[_Fitted], schema: Schema, space: str) -> list[Column]:
    """Returns the columns, either all with their mean and std or all without.

    They go without only if every dense column holds plain numbers with none missing, and their
    sizes call for no scaling. Such a table is likely to hold finished features, such as embeddings.
    """
    dense = [found for found in fitted if found.column.kind not in ("tags", "text")]
    sizes = [found.size for found in dense]
    swamps_other_kind = space != NODE and max(sizes, default=0) > _LARGEST_UNSCALED
    needs_scaling = schema.scale and (swamps_other_kind or are_far_apart(sizes))
    if needs_scaling or not all(replace(c, mean=0.0, std=1.0).is_plain for c, _ in dense):
        return [found.column for found in fitted]
    return [replace(found.column, mean=0.0, std=1.0) for found in fitted]


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Groups pairs of a name and a reason into each reason with a list of its names."""
    groups = defaultdict(list)
    for name, why in pairs:
        groups[why].append(name)
    return [(why, listed(names, _SHOWN)) for why, names in groups.items()]


def _note(table: Table, columns: list[Column], left_out: list[tuple[str, str]]) -> None:
    table.notes += [f"Ignored {why}: {names}." for why, names in _grouped(left_out)]
    groups = defaultdict(list)
    for column in columns:
        groups[column.description].append(column.name)
    table.notes += [
        f"Read {counted(len(names), 'column')} as {how}: {listed(names, _SHOWN)}."
        for how, names in groups.items()
    ]
