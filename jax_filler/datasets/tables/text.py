"""Telling prose from names and codes, and turning it into weighted words."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from jax_filler.datasets import limits
from jax_filler.datasets.names import ITEM_WORDS, words_of
from jax_filler.datasets.tables.numbers import is_gap
from jax_filler.datasets.tables.table import Table, as_text, to_numpy
from jax_filler.datasets.transform import Column

# Chinese and Japanese have no spaces, so each character counts as a word. The vowel signs of India
# and Thailand are no letters to Python. A saved vocabulary depends on this pattern.
_UNSPACED, _SIGNS = "\u3040-\u30ff\u3400-\u9fff", "\u0900-\u0963\u0966-\u0eff"
_WORD = rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_SIGNS}]){{2,}}"
_PROSE_HEADERS = """title headline subject abstract summary synopsis overview description desc text
body content caption comment review message bio about plot tag keyword genre"""
_NAME_HEADERS = """name firstname lastname surname fullname username author address street email
mail phone url uri link path file filename id uuid guid key hash code"""
_LINK = r"^\s*(\w+://|www\.|[^\s@]+@[^\s@]+\.)\S*\s*$"
_PROPER_NAME = r"^\s*(\p{Lu}\S*\s+((v[ao]n|d[aeiu]|der|l[ae]|bin|al)\s+)*){0,3}\p{Lu}\S*\s*$"
_SPACED_WORD = rf"[{_UNSPACED}]|(^|\s)\pP*\pL[\pL\pM]"
_FEWEST_WORDS = 3
_SAMPLE = 1000


def is_prose(table: Table, column: int, rows: np.ndarray, is_of_items: bool) -> bool:
    """By its header if that tells, and else by its cells. An item's name is its title."""
    cells = table.cells(column)
    filled = rows[~is_gap(cells)[rows]]
    sample = cells.take(filled[:: len(filled) // _SAMPLE + 1])
    if pc.match_substring_regex(sample, _LINK).true_count * 2 >= len(sample):
        return False
    *first, last = [
        word.removesuffix("s") if word != "address" else word
        for word in ("", *words_of(table.header[column]))
        if not word.isdigit()
    ]
    names_an_item = (first[-1:] == [""] and is_of_items) or bool(set(first) & set(ITEM_WORDS))
    if last == "name" and names_an_item:
        return True
    if last in _NAME_HEADERS.split() or set(first) & {"name", "address"}:
        return False
    if {*first, last} & {word.removesuffix("s") for word in _PROSE_HEADERS.split()}:
        return True
    is_long = to_numpy(pc.count_substring_regex(sample, _SPACED_WORD)) >= _FEWEST_WORDS
    is_name = to_numpy(pc.match_substring_regex(sample, _PROPER_NAME))
    return bool((is_long & ~is_name).mean() > 0.5)


def fit_words(
    table: Table, column: int, rows: np.ndarray
) -> tuple[Column, scipy.sparse.csr_array] | None:
    """The vocabulary of the `rows`, and every row's weights. None if no word tells rows apart."""
    counter, texts = _counter(), _texts(table, column)
    try:
        counts = scipy.sparse.csr_array(counter.fit_transform(texts))
    except ValueError:  # There is no word at all.
        return None
    documents = np.bincount(counts[rows].indices, minlength=counts.shape[1])
    idf = np.log(np.count_nonzero(np.diff(counts.indptr)[rows]).clip(1) / (1 + documents)).round(6)
    useful = np.flatnonzero((documents > 1) & (idf > 0))
    kept = np.sort(useful[np.argsort(-documents[useful], kind="stable")[: limits.MAX_WORDS]])
    if not len(kept):
        return None
    words = tuple(counter.get_feature_names_out()[kept])
    fitted = Column(table.header[column], "text", words=words, idf=tuple(idf[kept].tolist()))
    return fitted, _weighted(counts[:, kept], fitted)


def read_words(table: Table, column: int, fitted: Column) -> scipy.sparse.csr_array:
    counts = _counter(vocabulary=fitted.words).transform(_texts(table, column))
    return _weighted(scipy.sparse.csr_array(counts), fitted)


def _counter(**options: Any) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    return CountVectorizer(
        strip_accents="unicode", token_pattern=_WORD, dtype=np.float32, **options
    )


def _texts(table: Table, column: int) -> list[str]:
    cells = table.cells(column)
    cells = cells if cells.type == pa.large_string() else as_text(cells)
    return pc.if_else(is_gap(cells), "", cells).to_pylist()


def _weighted(counts: scipy.sparse.csr_array, fitted: Column) -> scipy.sparse.csr_array:
    """log(1 + count) times the word's weight, in rows of length 1."""
    from sklearn.preprocessing import normalize

    counts.sort_indices()  # or the sum of squares would round by the order of the words
    counts.data = np.log1p(counts.data) * np.array(fitted.idf, np.float32)[counts.indices]
    return normalize(counts, copy=False)
