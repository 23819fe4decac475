"""Deciding what each column of a node table holds, and taking its statistics."""

import re
import shlex
from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.names import as_names, natural_order, words_of
from jax_filler.datasets.request import Request
from jax_filler.datasets.splits import PARTS, strata
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.categories import category_codes, usual_spellings
from jax_filler.datasets.tables.copies import renames_label
from jax_filler.datasets.tables.dates import read_dates
from jax_filler.datasets.tables.encoding import Values
from jax_filler.datasets.tables.numbers import is_empty, maybe_numbers
from jax_filler.datasets.tables.table import Table, is_text
from jax_filler.datasets.tables.text import fit_words, is_prose
from jax_filler.datasets.tables.vectors import with_vectors_spread
from jax_filler.datasets.transform import Column, FeatureTransform, are_far_apart
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

_ADVICE = "Mend it, or name the column in --category-columns or --ignore-columns."
ROW_INDEX = re.compile(r"Unnamed: \d+.*|__index_level_\d+__")
_COUNTERS = {"index", "idx", "row", "line", "level", "no", "nr", "num", "number", "seq", "serial"}
_VARIED, _ALL_RARE = (
    "names, ids and other text (--text-columns reads it)",
    "categories that are all rare",
)
_RAREST_SHARE = 0.001
_FEW_TEXTS = 20
_LARGEST_UNSCALED = 10  # in a table of users or of items
_SHOWN = 30


class _Fitted(NamedTuple):
    """A column with its cells, their largest magnitude, and the scale of its first feature."""

    column: Column
    cells: Values
    size: float = 1.0
    mean: float = 0.0
    std: float = 1.0

    @property
    def is_scaled(self) -> bool:
        return (self.mean, self.std) != (0, 1)


def fit_columns(
    table: Table,
    columns: list[int],
    rows: np.ndarray,
    labels: np.ndarray | None,
    request: Request,
    kind: str | None = None,
) -> tuple[FeatureTransform, list[Values]]:
    """The transform, and its columns' cells. Only the `rows`, in their order, decide anything.

    The table of one `kind` of node needs no features, since a constant for that kind comes first.
    """
    texts = {roles.named(table, name, "--text-columns") for name in as_names(request.text)}
    categories = {roles.named(table, n, "--category-columns") for n in as_names(request.categories)}
    no_lists = dict.fromkeys(categories | texts, False)
    table, columns = with_vectors_spread(table, columns, rows, no_lists)
    limits.check_feature_shape(table.where, len(table.rows), len(columns))
    labels = np.full(len(table.rows), UNLABELLED) if labels is None else labels
    labelled = rows[strata(labels)[rows] >= 0]
    fitted, ignored = [], defaultdict(list)
    for column in columns:
        if column in categories:
            found = _fit_category(table, column, rows, is_forced=True)
        elif column in texts:
            found = _fit_text(table, column, rows)
        else:
            found = _fit(table, column, rows, is_only=len(columns) == 1)
            may_be_prose = request.text is None and found in (_VARIED, _ALL_RARE)
            if may_be_prose and is_prose(table, column, rows, is_of_items=kind == "item"):
                found = _fit_text(table, column, rows)
            if isinstance(found, _Fitted) and renames_label(found.cells, labels, labelled):
                flag = "--text-columns" if found.column.kind == "text" else "--category-columns"
                found = f"what only renames the label ({flag} uses it)"
        if isinstance(found, str):
            ignored[found].append(table.header[column])
        else:
            fitted.append(found)
    table.notes += [f"Ignored {why}: {listed(names, _SHOWN)}." for why, names in ignored.items()]
    if not fitted and kind is None:
        left_out = "".join(f" It has {why}: {listed(names)}." for why, names in ignored.items())
        raise InputError(
            f"{table.where} has no features.{left_out} Add numbers, dates, categories or text."
        )
    words = [found for found in fitted if found.column.kind == "text"]
    fitted = [found for found in fitted if found.column.kind != "text"]
    sizes = [found.size for found in fitted]
    swamps_other_kind = kind is not None and max(sizes, default=0) > _LARGEST_UNSCALED
    needs_scaling = request.scale and (swamps_other_kind or are_far_apart(sizes))
    if all(found.column.is_plain for found in fitted) and not needs_scaling:
        fitted = [found._replace(mean=0.0, std=1.0) for found in fitted]
    fitted += words
    table.notes += _describe(fitted)
    if kind is not None:
        fitted = [_Fitted(Column(kind, "constant"), np.ones(len(table.rows))), *fitted]
        fitted = [found._replace(column=replace(found.column, table=kind)) for found in fitted]
    return _transform(fitted), [found.cells for found in fitted]


def _transform(fitted: list[_Fitted]) -> FeatureTransform:
    columns = tuple(found.column for found in fitted)
    if not any(found.is_scaled for found in fitted):
        return FeatureTransform("none", columns=columns)
    means, stds = [], []
    for found in fitted:
        further = found.column.width - 1
        means += [found.mean, *[0.0] * further]
        stds += [found.std, *[1.0] * further]
    return FeatureTransform("standardise", np.array(means), np.array(stds), columns)


def _fit(table: Table, column: int, rows: np.ndarray, is_only: bool) -> _Fitted | str:
    """The column as a feature, or else what it is in place of one."""
    name, words = table.header[column], words_of(table.header[column])
    if ROW_INDEX.fullmatch(name):
        return "pandas' row index"
    if name.endswith(":IGNORE"):
        return "what the header says to ignore"
    if is_empty(table, column):
        return "empty columns"
    if {"mask", "split", "fold"} & set(words) and (PARTS.keys() & words or words[-1].isdigit()):
        return "further masks and splits"
    if numbers := maybe_numbers(table, column, _ADVICE, rows):
        values, mark, unit = numbers
        read = Column(name, decimal_mark=mark, unit=unit)
    elif dates := read_dates(table, column, rows):
        values, read = dates.values, Column(name, "date", day_first=dates.day_first)
    elif is_text(table.cells(column)):
        return _fit_category(table, column, rows, is_forced=False)
    else:
        return "what is neither numbers, dates, text nor lists of one length"

    known = values[rows]
    if has_gaps := bool((gaps := np.isnan(known)).any()):
        known = known[~gaps]
    if not len(known):
        return "empty columns"
    low, high, mean = known.min(), known.max(), float(known.mean())
    are_flags = low >= 0 and high <= 1 and bool(((known == 0) | (known == 1)).all())
    if words[-1:] == ["id"] and not are_flags and (known == np.rint(known)).all():
        return "ids (--category-columns uses them)"
    if high - low == len(known) - 1 > 1 and (np.diff(np.sort(known)) == 1).all():
        if (not words or _COUNTERS & set(words)) and not is_only:
            return "row numbers"
        table.notes.append(
            f"{quoted(name)} is a feature, but looks like a row number. To leave it out: "
            f"--ignore-columns {shlex.quote(name)}."
        )
    found = _Fitted(replace(read, fill=mean, flags_gaps=has_gaps), values, max(-low, high))
    if are_flags:
        return found
    return found._replace(mean=mean, std=float(known.std()) if high > low else 1.0)


def _fit_category(table: Table, column: int, rows: np.ndarray, is_forced: bool) -> _Fitted | str:
    name, (texts, codes) = table.header[column], category_codes(table, column)
    counts = np.bincount(codes[rows], minlength=len(texts))
    gap = texts.index("").as_py()
    if has_gaps := gap >= 0 and bool(counts[gap]):
        counts[gap] = 0
    present, counts = texts.filter(counts > 0), counts[counts > 0]
    is_varied = counts.max(initial=0) < 2 or len(counts) > max(counts.sum() / 2, _FEW_TEXTS)
    if is_varied and not is_forced:
        return _VARIED
    sizes: Counter[str] = Counter()
    spellings = usual_spellings(table, f"categories of {quoted(name)}", present, counts)
    for text, count in zip(spellings, counts, strict=True):
        sizes[text] += count
    fewest = max(2, _RAREST_SHARE * len(rows))
    ranked = sorted((-size, text) for text, size in sizes.items() if size >= fewest)
    if not ranked:
        return _ALL_RARE
    kept = tuple(sorted((text for _, text in ranked[: limits.MAX_CATEGORIES]), key=natural_order))
    read = Column(
        name, "category", categories=kept, pools=len(sizes) > len(kept), flags_gaps=has_gaps
    )
    return _Fitted(read, (texts.cast(pa.large_string()), codes))


def _fit_text(table: Table, column: int, rows: np.ndarray) -> _Fitted | str:
    found = fit_words(table, column, rows)
    return _Fitted(*found) if found else "text whose words are each in one row, or in all"


def _describe(fitted: list[_Fitted]) -> list[str]:
    groups = defaultdict(list)
    for found in fitted:
        column = found.column
        if column.kind == "category":
            how = f"{len(column.categories)} one-hot categories"
            how += ", the rare ones pooled" * column.pools
        elif column.kind == "text":
            how = f"text, by the TF-IDF of {counted(len(column.words), 'word')}"
        else:
            how = f"{column.kind}s, {'scaled' if found.is_scaled else 'unchanged'}"
        groups[how + ", with gaps filled and flagged" * column.flags_gaps].append(column.name)
    return [
        f"Read {counted(len(names), 'column')} as {how}: {listed(names, _SHOWN)}."
        for how, names in groups.items()
    ]
