"""Deciding what each column of a node table holds, and taking its statistics."""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa

from jax_filler.datasets import limits
from jax_filler.datasets.columns import Column
from jax_filler.datasets.names import natural_order, note_spellings, words_of
from jax_filler.datasets.splits import PARTS
from jax_filler.datasets.tables.encoding import Values, category_codes
from jax_filler.datasets.tables.numbers import is_empty, maybe_dates, maybe_numbers
from jax_filler.datasets.tables.request import FAR_APART
from jax_filler.datasets.tables.table import Table, is_text
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

_ADVICE = "Mend it, or name the column in --category-columns or --ignore-columns."
_ROW_INDEX = re.compile(r"Unnamed: \d+.*|__index_level_\d+__")
_RAREST_SHARE = 0.001
_FEW_TEXTS = 20
_FAR = 100
_SHOWN = 30


def fit_columns(
    table: Table, columns: list[int], categories: Collection[int], rows: np.ndarray, scale: bool
) -> tuple[list[Column], list[Values]]:
    """The features' columns with their cells. Only the `rows`, in their order, decide anything."""
    limits.check_feature_shape(table.where, len(table.rows), len(columns))
    fitted, cells, sizes, ignored = [], [], {}, defaultdict(list)
    for column in columns:
        name = table.header[column]
        found = _fit(table, column, column in categories, rows)
        if isinstance(found, str):
            ignored[found].append(name)
            continue
        fitted.append(found[0])
        cells.append(found[1])
        sizes[name] = found[2]
    table.notes += [f"Ignored {why}: {listed(names, _SHOWN)}." for why, names in ignored.items()]
    if not fitted:
        left_out = "".join(f" It has {why}: {listed(names)}." for why, names in ignored.items())
        raise InputError(
            f"{table.where} has no features.{left_out} Add numbers, dates or categories."
        )
    if all(column.kind == "number" and not column.flags_gaps for column in fitted):
        warning = _far_apart(sizes)
        if not (warning and scale):
            fitted = [replace(column, mean=0.0, std=1.0) for column in fitted]
            table.notes += [warning] if warning else []
    table.notes += _describe(fitted)
    for own in fitted:
        table.notes += note_spellings(f"categories of {quoted(own.name)}", own.categories)
    return fitted, cells


def _fit(
    table: Table, column: int, is_category: bool, rows: np.ndarray
) -> tuple[Column, Values, float] | str:
    """The column, its cells and their largest size; or else what it is in place of a feature."""
    name, words = table.header[column], words_of(table.header[column])
    if is_category:
        return _fit_category(table, column, rows, is_forced=True)
    if _ROW_INDEX.fullmatch(name):
        return "pandas' row index"
    if name.endswith(":IGNORE"):
        return "what the header says to ignore"
    if is_empty(table, column):
        return "empty columns"
    if {"mask", "split", "fold"} & set(words) and (PARTS.keys() & words or words[-1].isdigit()):
        return "further masks and splits"
    kind, values = "number", maybe_numbers(table, column, _ADVICE, rows)
    if values is None:
        kind, values = "date", maybe_dates(table, column, rows)
    if values is None:
        if not is_text(table.cells(column)):
            return "what is neither numbers, dates nor text"
        return _fit_category(table, column, rows, is_forced=False)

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
        if words in (["index"], ["level", "0"], ["row", "number"]):
            return "row numbers"
        table.notes.append(
            f"{quoted(name)} is a feature, but looks like a row number. To leave it out: "
            f"--ignore-columns {shlex.quote(name)}."
        )
    fitted = Column(name, kind, fill=mean, flags_gaps=has_gaps)
    if not are_flags:
        fitted = replace(fitted, mean=mean, std=float(known.std()) if high > low else 1.0)
    return fitted, values, max(-low, high)


def _fit_category(
    table: Table, column: int, rows: np.ndarray, is_forced: bool
) -> tuple[Column, Values, float] | str:
    texts, codes = category_codes(table, column)
    counts = np.bincount(codes[rows], minlength=len(texts))
    gap = texts.index("").as_py()
    has_gaps = gap >= 0 and bool(counts[gap])
    if has_gaps:
        counts[gap] = 0
    present = np.count_nonzero(counts)
    is_varied = counts.max() < 2 or present > max(counts.sum() / 2, _FEW_TEXTS)
    if is_varied and not is_forced:
        return "free text, names and ids"
    frequent = np.flatnonzero(counts >= max(2, _RAREST_SHARE * len(rows)))
    ranked = sorted(zip(-counts[frequent], texts.take(frequent).to_pylist(), strict=True))
    if not ranked:
        return "categories that are all rare"
    kept = tuple(sorted((text for _, text in ranked[: limits.MAX_CATEGORIES]), key=natural_order))
    fitted = Column(
        table.header[column],
        "category",
        categories=kept,
        pools=bool(present > len(kept)),
        flags_gaps=has_gaps,
    )
    return fitted, (texts.cast(pa.large_string()), codes), 1.0


def _far_apart(sizes: dict[str, float]) -> str | None:
    names = sorted((name for name in sizes if sizes[name]), key=sizes.__getitem__)
    if not names or sizes[names[-1]] <= _FAR * max(min(sizes[names[0]], 10), 0.1):
        return None
    small = f" and {quoted(names[0])} only {sizes[names[0]]:.3g}" if names[1:] else ""
    return (
        f"{FAR_APART}, or far from 1: {quoted(names[-1])} reaches {sizes[names[-1]]:.3g}{small}. "
        "That can keep a model from learning. To scale them: --features standardise."
    )


def _describe(columns: list[Column]) -> list[str]:
    groups = defaultdict(list)
    for own in columns:
        if own.kind == "category":
            how = f"{len(own.categories)} one-hot categories" + ", the rare ones pooled" * own.pools
        else:
            how = f"{own.kind}s, {'scaled' if own.is_scaled else 'unchanged'}"
        groups[how + ", with gaps filled and flagged" * own.flags_gaps].append(own.name)
    return [
        f"Read {counted(len(names), 'column')} as {how}: {listed(names, _SHOWN)}."
        for how, names in groups.items()
    ]
