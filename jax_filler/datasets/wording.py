"""Formats the counts and the names that appear in notes and error messages."""

import shlex
from collections.abc import Iterable
from typing import SupportsInt


def counted(count: SupportsInt, noun: str) -> str:
    """Returns a count with its noun, such as `1 edge` or `2,000 edges`."""
    plural = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{int(count):,} {noun}{plural}"


def quoted(text: str) -> str:
    """Returns a user's text in quotes, cut short where it would swamp the message."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(names: Iterable[str], at_most: int = 8) -> str:
    """Returns the first few names in quotes, as in `'a', 'b' and 3 more`."""
    names = list(names)
    shown = ", ".join(quoted(name) for name in names[:at_most])
    return shown if len(names) <= at_most else f"{shown} and {len(names) - at_most:,} more"


def unused_weights(name: str) -> str:
    """Returns the note for a column or an array that seems to hold weights, but is not used."""
    return (
        f"Ignored the edge weights in {name!r}. To use them: --weight-column {shlex.quote(name)}."
    )


def taken_as_unlabelled(words: Iterable[str], column: str) -> str:
    """Returns the note that these words in a column were read as no label."""
    return (
        f"Took {listed(words)} in {quoted(column)} to mean unlabelled. --unlabelled lists the "
        "words that do."
    )
