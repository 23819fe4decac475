"""From labels as typed to class numbers."""

import re
from collections.abc import Collection

from jax_filler.datasets.dataset import UNLABELLED
from jax_filler.datasets.names import natural_order, note_spellings
from jax_filler.datasets.wording import listed

_LOOKS_MISSING = {"na", "n/a", "#n/a", "nan", "null", "none", "unknown", "?", "-", "-1", "\\n"}
_WHOLE_NUMBER = re.compile(r"(-?\d+)(?:[.,]0{1,2})?")


def number_classes(
    texts: Collection[str], notes: list[str]
) -> tuple[dict[str, int], tuple[str, ...]]:
    """The class of each distinct text, and the classes' names in natural order."""
    names = {text: text for text in texts if text}
    # pandas writes 3 as 3.0 in a column that has gaps.
    numbers = {text: match[1] for text in names if (match := _WHOLE_NUMBER.fullmatch(text))}
    if len(numbers) == len(names):
        names = numbers
        negative = {name for name in names.values() if name.startswith("-")}
        if negative == {"-1"} and {"0", "1"} <= set(names.values()):
            notes.append("Took the label -1 to mean unlabelled, as the classes count from 0.")
            names = {text: name for text, name in names.items() if name != "-1"}

    classes = tuple(sorted(set(names.values()), key=natural_order))
    if doubtful := [name for name in classes if name.lower() in _LOOKS_MISSING]:
        notes.append(f"Took {listed(doubtful)} for a class. Only an empty label means unlabelled.")
    notes += note_spellings("labels", classes)
    class_of = {name: number for number, name in enumerate(classes)}
    return {text: class_of[names[text]] if text in names else UNLABELLED for text in texts}, classes
