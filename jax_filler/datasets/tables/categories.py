"""Reads columns of categories, and of tags, which are several categories in one cell.

People type one word in several ways, so spellings that differ only in letter case, width or a final
full stop count as one.

To *fit* a column is to choose, from the rows with the indices `rows`, which categories or tags get
a feature each. Rarer categories are *pooled*: they share one more feature.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from jax_filler.datasets import limits
from jax_filler.datasets.names import natural_order
from jax_filler.datasets.schema import Column
from jax_filler.datasets.tables.table import (
    Table,
    as_text,
    is_list,
    is_text,
    parsed_once,
    to_numpy,
    without_point_zero,
)
from jax_filler.datasets.wording import listed, quoted

_RAREST_SHARE = 0.001
_FEW_TEXTS = 20
_SAMPLE = 1000
# A list of strings as Python or JSON prints it.
_PRINTED_LIST = r"""^\[\s*(['"].*['"])?\s*\]$"""


class Coded(NamedTuple):
    """A column as its distinct `texts`, and the index among them of each row's text."""

    texts: pa.Array
    codes: np.ndarray


@parsed_once
def category_codes(table: Table, column: int) -> Coded:
    """Returns a column's distinct categories, among which `7.0` is `7`."""
    texts, codes = table.distinct(column)
    merged = without_point_zero(texts).dictionary_encode()
    return Coded(merged.dictionary, merged.indices.to_numpy()[codes])


def folded(texts: pa.Array) -> pa.Array:
    """Returns the texts without letter case, width, or a full stop at the end."""
    lowered = pc.utf8_lower(pc.utf8_normalize(texts.cast(pa.large_string()), "NFKC"))
    return pc.replace_substring_regex(lowered, r"([^.])\.$", r"\1")


def usual_spellings(table: Table, what: str, texts: pa.Array, counts: np.ndarray) -> list[str]:
    """Returns, for each text, the commonest of those that are the same once `folded`."""
    keys = folded(texts).to_pylist()
    spellings: dict[str, dict[str, None]] = defaultdict(dict)
    for _, text, key in sorted(zip(-counts, texts.to_pylist(), keys, strict=True)):
        spellings[key][text] = None
    if merged := [text for group in spellings.values() if len(group) > 1 for text in group]:
        table.notes.append(
            f"Merged {what} that differ only in letter case, width or a full stop: "
            f"{listed(merged)}."
        )
    return [next(iter(spellings[key])) for key in keys]


def places_among(names: tuple[str, ...], texts: pa.Array) -> np.ndarray:
    """Returns each text's index among `names`, as it is written or else `folded`, or -1."""
    known = pa.array(names, texts.type)
    exact, near = pc.index_in(texts, known), pc.index_in(folded(texts), folded(known))
    return np.array(pc.coalesce(exact, near).fill_null(-1))


def is_varied(table: Table, column: int, rows: np.ndarray) -> bool:
    """Returns whether these rows mostly differ from each other, as names and sentences do."""
    texts, codes = category_codes(table, column)
    counts = np.bincount(codes[rows], minlength=len(texts)) * ~table.is_missing(texts)
    return bool(counts.max() < 2 or np.count_nonzero(counts) > max(counts.sum() / 2, _FEW_TEXTS))


def fit_categories(table: Table, column: int, rows: np.ndarray) -> Column | None:
    """Chooses the categories that get a feature each. Returns None if all are too rare."""
    texts, codes = category_codes(table, column)
    counts, is_missing = np.bincount(codes[rows], minlength=len(texts)), table.is_missing(texts)
    sizes = _sizes(table, column, texts, counts * ~is_missing)
    kept = _commonest(sizes, max(2, _RAREST_SHARE * len(rows)), limits.MAX_CATEGORIES)
    if not kept:
        return None
    pooled = sizes.total() - sum(sizes[text] for text in kept)
    return Column(
        table.header[column],
        "category",
        categories=kept,
        pools=pooled > 0,
        flags_gaps=bool(counts[is_missing].any()),
        unfit_share=pooled / len(rows),
    )


def category_slots(table: Table, column: int, fitted: Column) -> tuple[np.ndarray, np.ndarray]:
    """Returns which of the column's features each row sets, or -1, and the mask of unfit rows.

    The features are the categories in order, then one for the pooled categories if there are any,
    and then one for a missing value if training had any. A row is *unfit* if its category has no
    feature of its own, and is not flagged as missing.
    """
    texts, codes = category_codes(table, column)
    count, slots = len(fitted.categories), places_among(fitted.categories, texts)
    is_missing = table.is_missing(texts) & (slots < 0)
    if fitted.flags_gaps:
        slots[is_missing] = count + fitted.pools
    is_unfit = slots < 0
    if fitted.pools:
        slots[is_unfit] = count
    return slots.astype(np.int32)[codes], is_unfit[codes]


def has_tags(table: Table, column: int, rows: np.ndarray) -> bool:
    """Returns whether these rows hold lists of words, or recurring words with `|` between them."""
    cells = table.cells(column)
    if is_list(cells):
        if not is_text(cells[:0].flatten()):
            return False
    else:
        sample = cells.take(rows[:: len(rows) // _SAMPLE + 1]) if is_text(cells) else pa.array([""])
        listing = pc.match_substring_regex(sample, rf"\||{_PRINTED_LIST}").true_count
        if listing * 10 <= np.count_nonzero(~table.is_missing(sample)):
            return False
    counts = _tag_matrix(table, column, "|")[1][rows].sum(axis=0)
    return bool(counts[counts > 1].sum() > 0.8 * counts.sum())


def fit_tags(table: Table, column: int, rows: np.ndarray) -> Column | None:
    """Chooses the separator, and the tags that get a feature each. None if no tag recurs."""
    cells, separator = table.cells(column), "|"
    if is_text(cells):
        found = (mark for mark in "|;, " if pc.match_substring(cells.take(rows), mark).true_count)
        is_printed = pc.match_substring_regex(cells, _PRINTED_LIST).true_count
        separator = "|" if is_printed else next(found, "|")
    texts, matrix = _tag_matrix(table, column, separator)
    counts = matrix[rows].sum(axis=0).astype(int)
    if not (kept := _commonest(_sizes(table, column, texts, counts), 2, limits.MAX_WORDS)):
        return None
    fitted = Column(table.header[column], "tags", categories=kept, separator=separator)
    return replace(fitted, unfit_share=float(read_tags(table, column, fitted)[1][rows].mean()))


def read_tags(
    table: Table, column: int, fitted: Column
) -> tuple[scipy.sparse.csr_array, np.ndarray]:
    """Returns `[rows, tags]` with a 1 for each tag, and the mask of rows with an unknown tag."""
    texts, matrix = _tag_matrix(table, column, fitted.separator)
    places = places_among(fitted.categories, texts)
    known = np.flatnonzero(places >= 0)
    shape = len(texts), len(fitted.categories)
    merging = scipy.sparse.csr_array((np.ones(len(known)), (known, places[known])), shape)
    return (matrix @ merging > 0).astype(np.float32), matrix @ (places < 0) > 0


def _tag_matrix(
    table: Table, column: int, separator: str
) -> tuple[pa.Array, scipy.sparse.csr_array]:
    """Returns the distinct tags, and how often each row has each, as `[rows, tags]`."""
    cells = table.cells(column)
    if not is_list(cells):
        texts = as_text(cells)
        joined = pc.replace_substring_regex(texts, r"""['"]\s*,?\s*['"]""", separator)
        bare = pc.replace_substring_regex(joined, r"""^\[\s*['"]?|['"]?\s*\]$""", "")
        texts = pc.if_else(pc.match_substring_regex(texts, _PRINTED_LIST), bare, texts)
        cells = pc.split_pattern(texts, separator)
    tags, rows = pc.list_flatten(cells), to_numpy(pc.list_parent_indices(cells))
    tags = without_point_zero(as_text(tags.fill_null("") if is_text(tags) else tags))
    is_tag = ~table.is_missing(tags)
    coded = tags.filter(is_tag).dictionary_encode()
    entries = np.ones(len(coded)), (rows[is_tag], coded.indices.to_numpy())
    return coded.dictionary, scipy.sparse.csr_array(entries, (len(cells), len(coded.dictionary)))


def _sizes(table: Table, column: int, texts: pa.Array, counts: np.ndarray) -> Counter[str]:
    """Adds up the counts of the texts under their usual spellings."""
    what, present = f"categories of {quoted(table.header[column])}", counts > 0
    spellings = usual_spellings(table, what, texts.filter(present), counts[present])
    sizes: Counter[str] = Counter()
    for text, count in zip(spellings, counts[present].tolist(), strict=True):
        sizes[text] += count
    return sizes


def _commonest(sizes: Counter[str], fewest: float, most: int) -> tuple[str, ...]:
    """Returns up to `most` texts that occur at least `fewest` times, in natural order."""
    ranked = sorted((-size, text) for text, size in sizes.items() if size >= fewest)
    return tuple(sorted((text for _, text in ranked[:most]), key=natural_order))
