"""Reads a column with a list of numbers in each cell, such as an embedding, as several columns."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets import limits
from jax_filler.datasets.tables.numbers import are_plain, is_number
from jax_filler.datasets.tables.table import Table, as_text, is_list, is_text, parsed_once, to_numpy

_NUMBER = r"[+-]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|null|none|na|inf)"
BETWEEN = r"\s*[,;|]\s*|\s+"
_OPENING, _CLOSING = r"^\s*(array|tensor|c)?[\[({][\[({\s]*", r"[\])}\s,]*[\])}]\s*$"
# NumPy's and PyTorch's ways to print a number's type.
_TYPES = r"np\.[a-z]+\d*\(([^)]*)\)|,\s*(dtype|device)=[^,)]+"
_SAMPLE = 64


def infer_width(table: Table, column: int, rows: np.ndarray) -> int | None:
    """Returns the length of the lists of numbers in these rows, or None if they have none."""
    if column in table.numeric:
        return None
    cells = table.cells(column)
    if is_text(cells):
        sample = cells.take(rows[:_SAMPLE])
        if table.has_no_value(sample).all():
            sample = cells.take(rows[~table.has_no_value(cells)[rows]][:_SAMPLE])
        if not _look_like_lists(sample.filter(~table.has_no_value(sample))):
            return None
    elif not is_list(cells) or _are_words(cells.take(rows[:_SAMPLE]).flatten()):
        return None
    sizes = np.bincount(_lengths(_lists(table, column))[rows], minlength=2)
    width = 1 + int(sizes[1:].argmax())
    return width if sizes[width] and sizes[width] >= 0.9 * sizes[1:].sum() else None


def spread(table: Table, column: int, width: int) -> Table:
    """Returns a table with the columns `x[0]`, `x[1]`, ... for the column `x` of lists.

    A list of another length than `width` is refused. An empty one counts as missing.
    """
    if (spread, column) in table.parsed:
        return table.parsed[spread, column]
    limits.check_feature_shape(table.where, len(table.rows), width)
    lengths = _lengths(lists := _lists(table, column))
    if (is_odd := (lengths != width) & (lengths > 0)).any():
        problem = f"the list's length is {lengths[is_odd.argmax()]}, but should be {width}."
        table.refuse(is_odd, column, f"{problem} Mend it, or name the column in --ignore-columns.")
    lists = lists if lengths.all() else pc.if_else(lengths > 0, lists, None)

    def fetch(place: int) -> pa.Array:
        return pc.list_element(lists, place) if lengths.any() else pa.nulls(len(lengths))

    header = [f"{table.header[column]}[{place}]" for place in range(width)]
    table.parsed[spread, column] = replace(table, header=header, fetch=fetch, numeric=())
    return table.parsed[spread, column]


def plain_matrix(table: Table, column: int) -> np.ndarray | None:
    """Returns `[rows, width]` if each cell is a typed list of so many numbers, with none amiss."""
    if not (is_list(cells := table.cells(column)) and len(cells)):
        return None
    lengths, items = _lengths(cells), cells.flatten()
    is_typed = pa.types.is_floating(items.type) or pa.types.is_integer(items.type)
    if not (is_typed and lengths[0] > 0 and (lengths == lengths[0]).all()):
        return None
    values = to_numpy(items).reshape(len(cells), -1)
    return values if are_plain(table, values) else None


@parsed_once
def _lists(table: Table, column: int) -> pa.Array:
    """Returns the column as Arrow lists, with null for a missing one."""
    cells = table.cells(column)
    if is_list(cells):
        return cells
    cells = as_text(cells) if not is_text(cells) else cells
    problem = "the list was printed with '...' in place of numbers. Save all of them."
    table.refuse(to_numpy(pc.match_substring_regex(cells, r"\.\.\.|\x{2026}")), column, problem)
    bare = _without_brackets(cells)
    is_missing = table.has_no_value(cells) | to_numpy(pc.equal(bare, ""))
    return pc.split_pattern_regex(pc.if_else(is_missing, None, bare), BETWEEN)


def _are_words(items: pa.Array) -> bool:
    return is_text(items) and not is_number(items).any()


def _lengths(lists: pa.Array) -> np.ndarray:
    return to_numpy(pc.list_value_length(lists).fill_null(0))


def _look_like_lists(sample: pa.Array) -> bool:
    """Returns whether most cells are printed lists of numbers.

    Without brackets a list needs two numbers or more, and `1,5` or `1 234` is a single number.
    """
    has_brackets = to_numpy(pc.match_substring_regex(sample, _OPENING)).all()
    count = "*" if has_brackets else "+"
    pattern = rf"^{_NUMBER}(({BETWEEN})({_NUMBER}|\.\.\.)){count}$"
    fits = to_numpy(pc.match_substring_regex(_without_brackets(sample), pattern, ignore_case=True))
    are_numbers = not has_brackets and is_number(sample).sum() * 2 > len(sample)
    return bool(fits.sum() * 2 > len(sample) and not are_numbers)


def _without_brackets(cells: pa.Array) -> pa.Array:
    untyped = pc.replace_substring_regex(cells, _TYPES, r"\1")
    opened = pc.replace_substring_regex(untyped, _OPENING, "")
    return pc.utf8_trim_whitespace(pc.replace_substring_regex(opened, _CLOSING, ""))
