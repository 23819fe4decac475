"""Tells prose from names and codes, and turns it into words that are weighted by TF-IDF."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy.sparse

from jax_filler.datasets import limits
from jax_filler.datasets.names import ITEM_WORDS, words_of
from jax_filler.datasets.schema import Column
from jax_filler.datasets.tables.table import Table, as_text, parsed_once, to_numpy

# Chinese and Japanese have no spaces, so each character counts as a word. The vowel signs of India
# and Thailand are no letters to Python. A saved vocabulary depends on this pattern.
_UNSPACED, _SIGNS = "\u3040-\u30ff\u3400-\u9fff", "\u0900-\u0963\u0966-\u0eff"
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W_{_UNSPACED}]|[{_SIGNS}]){{2,}}")
# Thai, Lao, Burmese and Khmer spell words with letters but put no spaces between them, so each pair
# of neighbouring letters counts as a word too.
_RUNNING = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
_PAIR = re.compile(rf"([{_RUNNING}])(?=([{_RUNNING}]))")
_PROSE_HEADERS = """title headline subject abstract summary synopsis overview description desc text
body content caption comment review message bio about plot tag keyword genre"""
_NAME_HEADERS = """name firstname lastname surname fullname username author address street email
mail phone url uri link path file filename id uuid guid key hash code"""
_LINK = r"^\s*(\w+://|www\.|[^\s@]+@[^\s@]+\.)\S*\s*$"
_PROPER_NAME = r"^\s*(\p{Lu}\S*\s+((v[ao]n|d[aeiu]|der|l[ae]|bin|al)\s+)*){0,3}\p{Lu}\S*\s*$"
_SPACED_WORD = rf"[{_UNSPACED}]|[{_RUNNING}]{{6}}|(^|\s)\pP*\pL[\pL\pM]"
_FEWEST_WORDS = 3
_SAMPLE = 1000


def is_prose(table: Table, column: int, rows: np.ndarray, is_of_items: bool) -> bool:
    """Judges a column of varied text by its header if that tells, and otherwise by its cells.

    The name of an item is its title, and so is prose. The name of a person is not.
    """
    cells = table.cells(column)
    filled = rows[~table.has_no_value(cells)[rows]]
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


def fit_words(table: Table, column: int, rows: np.ndarray) -> Column | None:
    """Chooses a vocabulary from these rows. Returns None if no word tells the rows apart.

    A word's weight is `idf = log(rows with any word / (1 + rows with this word))`. It is kept if it
    is in at least two rows and its weight is positive.
    """
    words, counts = _word_counts(table, column)
    documents = np.bincount(counts[rows].indices, minlength=len(words))
    idf = np.log(np.count_nonzero(np.diff(counts.indptr)[rows]).clip(1) / (1 + documents)).round(6)
    useful = np.flatnonzero((documents > 1) & (idf > 0))
    kept = np.sort(useful[np.argsort(-documents[useful], kind="stable")[: limits.MAX_WORDS]])
    if not len(kept):
        return None
    weights = tuple(idf[kept].tolist())
    fitted = Column(table.header[column], "text", words=tuple(words[kept]), idf=weights)
    return replace(fitted, unfit_share=float(np.mean(np.diff(counts[rows][:, kept].indptr) == 0)))


def read_words(table: Table, column: int, fitted: Column) -> scipy.sparse.csr_array:
    """Returns `[rows, words]`: `log(1 + count)` times each word's weight, in rows of length 1."""
    from sklearn.preprocessing import normalize  # slow to import

    words, counts = _word_counts(table, column)
    found = pc.index_in(pa.array(fitted.words, pa.string()), pa.array(words, pa.string()))
    counts = scipy.sparse.csr_array(counts, shape=(counts.shape[0], len(words)))
    counts.resize(counts.shape[0], len(words) + 1)  # The last column stands for any absent word.
    counts = counts[:, to_numpy(found.fill_null(len(words)))]
    counts.sort_indices()  # Otherwise the sum of squares would round by the order of the words.
    counts.data = np.log1p(counts.data) * np.array(fitted.idf, np.float32)[counts.indices]
    return normalize(counts, copy=False)


@parsed_once
def _word_counts(table: Table, column: int) -> tuple[np.ndarray, scipy.sparse.csr_array]:
    """Returns all the words of a column in sorted order, and their counts `[rows, words]`."""
    from sklearn.feature_extraction.text import CountVectorizer  # slow to import

    cells = table.cells(column)
    cells = cells if cells.type == pa.large_string() else as_text(cells)
    counter = CountVectorizer(
        strip_accents="unicode", tokenizer=_words_in, token_pattern=None, dtype=np.float32
    )
    try:
        counts = counter.fit_transform(pc.if_else(table.has_no_value(cells), "", cells).to_pylist())
    except ValueError:  # There is no word at all.
        return np.empty(0, object), scipy.sparse.csr_array((len(cells), 0), dtype=np.float32)
    return counter.get_feature_names_out(), scipy.sparse.csr_array(counts)


def _words_in(text: str) -> list[str]:
    """Splits a text into words. A pair of letters has a space in it, which no other word has."""
    pairs = [] if text.isascii() else _PAIR.findall(text)
    return [*_WORD.findall(text), *map(" ".join, pairs)]
