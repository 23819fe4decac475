"""Reads the split that a node table gives, in a column of words or in a mask for each part.

The *parts* of a split are training, validation and test, numbered 0, 1 and 2 as in `Split`.
"""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.splits import PARTS, part_named, split_of
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.numbers import maybe_numbers
from jax_filler.datasets.tables.table import Table, as_text, is_text
from jax_filler.datasets.wording import quoted
from jax_filler.errors import InputError
from jax_filler.graph.split import Split

_NO_PART = ("", "none", "na")
# Headers that look like a split's masks, but are more likely to be ordinary features.
_EVERYDAY = (["is", "valid"], ["is", "dev"], ["in", "training"])


def read_split(table: Table, free: Collection[int]) -> tuple[Split | None, list[int]]:
    """Returns the split as masks `[rows]`, or None, and the columns that hold any split.

    Only the `free` columns are searched. The list also has the columns of further splits that were
    not used, so that none of them becomes a feature.
    """
    named = roles.find(table, "split")
    texts = (c for c in free if c != named and c not in table.numeric)
    worded = [column for column in texts if _names_parts(table.cells(column))]
    masks = _mask_columns(table, free)
    ways = [[named]] if named is not None and named in free else [[column] for column in worded]
    ways += [list(masks)] if masks else []
    splits = [
        _from_masks(table, masks) if way[0] in masks else _from_words(table, way[0]) for way in ways
    ]
    used = [column for way in ways for column in way]
    if any(not np.array_equal(split, splits[0]) for split in splits):
        raise InputError(
            f"{table.where} has different splits, in {table.names(used)}. "
            "Leave out all but one with --ignore-columns."
        )
    if used:
        table.notes.append(f"Took the split from {table.names(used)}.")
    if others := [column for column in worded if column not in used]:
        table.notes.append(f"Ignored the further splits in {table.names(others)}.")
    return (splits[0] if splits else None), [*used, *worded]


def _names_parts(cells: pa.Array) -> bool:
    """Returns whether all cells are words such as `train` and `test`, with some for training."""

    def words(part: pa.Array) -> set[str]:
        return {loose(text) for text in as_text(part.unique()).to_pylist()}.difference(_NO_PART)

    if not is_text(cells) or not words(cells[:16]) <= PARTS.keys():
        return False
    found = words(cells)
    return found <= PARTS.keys() and any(PARTS[word] == 0 for word in found)


def _from_words(table: Table, column: int) -> Split:
    distinct, codes = table.distinct(column)
    words = [loose(text) for text in distinct.to_pylist()]
    is_odd = ~np.isin(words, (*PARTS, *_NO_PART))
    table.refuse(is_odd[codes], column, "{cell} is not train, validation, test or empty.")
    return split_of(np.array([PARTS.get(word, -1) for word in words])[codes])


def _mask_columns(table: Table, free: Collection[int]) -> dict[int, np.ndarray]:
    """Returns the mask `[rows]` in each column that marks one part of the split, by column.

    A column that is only called `train` or `test` may be a feature. Such columns count only if
    there are several, no row is in two of them, and over half the rows are in one.
    """
    masks, bare = {}, {}
    for column in (c for c in free if part_named(table.header[c]) is not None):
        found = maybe_numbers(table, column)
        flags = np.array(np.nan) if found is None else np.nan_to_num(found)
        are_flags = np.isin(flags, (0, 1)).all()
        if are_flags and loose(table.header[column]) in PARTS:
            bare[column] = flags == 1
        elif are_flags and words_of(table.header[column]) not in _EVERYDAY:
            masks[column] = flags == 1
        elif "mask" in loose(table.header[column]):
            raise InputError(
                f"{table.where}: {quoted(table.header[column])} must be true or false in each row."
            )
    times = np.sum(list(bare.values()), axis=0)
    return masks | (bare if len(bare) > 1 and times.max() == 1 and times.mean() > 0.5 else {})


def _from_masks(table: Table, masks: dict[int, np.ndarray]) -> Split:
    parts = np.zeros((3, len(table.rows)), bool)
    for column, mask in masks.items():
        problem = "the node is in another mask too. Put each node in at most one."
        table.refuse(mask & parts.any(axis=0), column, problem)
        parts[part_named(table.header[column])] |= mask
    return Split(*parts)
