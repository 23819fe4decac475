"""A column with a list of numbers in each cell, such as an embedding, stands for several."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets import limits
from jax_filler.datasets.tables.numbers import is_gap, is_number
from jax_filler.datasets.tables.table import Table, is_text, to_numpy

_NUMBER = r"[+-]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|nan|null|none|na|inf)"
BETWEEN = r"\s*[,;|]\s*|\s+"
_OPENING, _CLOSING = r"^\s*(array|tensor|c)?[\[({][\[({\s]*", r"[\])}\s,]*[\])}]\s*$"
# NumPy's and PyTorch's ways to print a number's type.
_TYPES = r"np\.[a-z]+\d*\(([^)]*)\)|,\s*(dtype|device)=[^,)]+"
_SAMPLE = 64


def with_vectors_spread(
    table: Table, columns: list[int], rows: np.ndarray, are_lists: Mapping[int, bool]
) -> tuple[Table, list[int]]:
    """The table with `x[0]`, `x[1]`, ... added for a column `x`, and them in its place.

    The `rows` decide whether a column holds lists, unless `are_lists` says.
    """
    header, spread, places = list(table.header), [], {}
    for column in columns:
        name = table.header[column]
        is_known = are_lists.get(column)
        is_other = column in table.numeric or is_known is False
        if is_other or (lists := _lists(table, column, rows, bool(is_known))) is None:
            spread.append(column)
            continue
        width = pc.max(pc.list_value_length(lists)).as_py()
        limits.check_feature_shape(table.where, len(lists), width)
        for place in range(width):
            places[len(header)] = lists, place
            spread.append(len(header))
            header.append(f"{name}[{place}]")

    def fetch(column: int) -> pa.Array:
        return pc.list_element(*places[column]) if column in places else table.fetch(column)

    return replace(table, header=header, fetch=fetch), spread


def _lists(table: Table, column: int, rows: np.ndarray, is_known: bool) -> pa.Array | None:
    """Lists of one length, with null for a gap. None if the column holds something else."""
    cells = table.cells(column)
    if is_text(cells):
        sample = cells.take(rows[:_SAMPLE])
        if is_gap(sample).all():
            sample = cells.take(rows[~is_gap(cells)[rows]][:_SAMPLE])
        if not (is_known or _look_like_lists(sample.filter(~is_gap(sample)))):
            return None
        problem = "the list was printed with '...' in place of numbers. Save all of them."
        table.refuse(to_numpy(pc.match_substring_regex(cells, r"\.\.\.|\x{2026}")), column, problem)
        bare = pc.if_else(is_gap(cells), None, _without_brackets(cells))
        cells = pc.split_pattern_regex(bare, BETWEEN)
    elif not hasattr(cells.type, "value_type"):
        return None
    lengths = to_numpy(pc.list_value_length(cells).fill_null(0))
    sizes = np.bincount(lengths[rows], minlength=2)
    width = 1 + sizes[1:].argmax()
    if not sizes[width] or (sizes[width] < 0.9 * sizes[1:].sum() and not is_known):
        return None
    if (odd := (lengths != width) & (lengths > 0)).any():
        raise table.error(
            int(odd.argmax()),
            column,
            f"the list's length is {lengths[odd.argmax()]}, but that of the others is {width}. "
            "Mend it, or name the column in --ignore-columns.",
        )
    return cells if lengths.all() else pc.if_else(lengths > 0, cells, None)


def _look_like_lists(sample: pa.Array) -> bool:
    """Without brackets a list has two numbers or more, and `1,5` or `1 234` is one number."""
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
