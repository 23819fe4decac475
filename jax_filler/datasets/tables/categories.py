"""Columns of words. One word may be typed in several ways."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets.tables.table import Table, without_point_zero
from jax_filler.datasets.wording import listed


def category_codes(table: Table, column: int) -> tuple[pa.Array, np.ndarray]:
    """The distinct texts, and the place of each row's among them."""
    texts, codes = table.distinct(column)
    merged = without_point_zero(texts).dictionary_encode()
    return merged.dictionary, merged.indices.to_numpy()[codes]


def folded(texts: pa.Array) -> pa.Array:
    """Without letter case, width, or a full stop at the end."""
    lowered = pc.utf8_lower(pc.utf8_normalize(texts.cast(pa.large_string()), "NFKC"))
    return pc.replace_substring_regex(lowered, r"([^.])\.$", r"\1")


def usual_spellings(table: Table, what: str, texts: pa.Array, counts: np.ndarray) -> list[str]:
    """For each text, the commonest of those that are the same once `folded`."""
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
