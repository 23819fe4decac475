"""Comparing and ordering the names of nodes, classes and columns."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

_DIGITS = re.compile(r"[0-9]+")


def loose(name: str) -> str:
    """A header without what varies between exports: letter case, spaces, `_` and `-`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def note_spellings(what: str, values: Iterable[str]) -> list[str]:
    """A note on the values that may be one word typed in several ways, if there are any."""
    spellings = defaultdict(list)
    for value in values:
        spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".")].append(value)
    alike = [value for group in spellings.values() if len(group) > 1 for value in group]
    how = "differ only in letter case, width or a full stop"
    return [f"Kept {what} apart that {how}: {listed(alike)}."] if alike else []


def words_of(name: str) -> list[str]:
    """`train_mask0` and `trainMask 0` are both train, mask, 0."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name.partition(":")[0] or name)
    return re.findall(r"[^\W\d_]+|\d+", spaced.casefold())


def natural_order(name: str) -> str:
    """A sort key that puts `n2` before `n10`, and differs for different names."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name) + "\0" + name


def match_features(dataset: Dataset, feature_names: Sequence[str] | None) -> np.ndarray:
    """The dataset's features, `[nodes, len(feature_names)]`, in the order that a model expects.

    A name that is not there as written may differ in case, spaces, `_` and `-`. Where either side
    has no names, columns are taken by position. `unused_features` names those that are left out.
    """
    features = np.asarray(dataset.graph.nodes)
    columns = _matching_columns(dataset, feature_names)
    return features if columns == list(range(features.shape[1])) else features.take(columns, 1)


def unused_features(dataset: Dataset, feature_names: Sequence[str] | None) -> tuple[str, ...]:
    """The dataset's columns that `match_features` leaves out."""
    used = set(_matching_columns(dataset, feature_names))
    names = dataset.feature_names or ()
    return tuple(name for column, name in enumerate(names) if column not in used)


def _matching_columns(dataset: Dataset, wanted: Sequence[str] | None) -> list[int]:
    present, width = dataset.feature_names, np.asarray(dataset.graph.nodes).shape[1]
    if wanted is None or present is None:
        if wanted is not None and len(wanted) != width:
            raise InputError(
                f"The model needs {counted(len(wanted), 'feature')}, but {dataset.name} has "
                f"{width:,}, and no names to match them by."
            )
        return list(range(width))
    return matching_columns(dataset.name, present, wanted)


def matching_columns(where: str, present: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The place among the `present` names of each of those that a model was trained on."""
    columns = {name: column for column, name in enumerate(present)}
    spare = defaultdict(list)
    for name in sorted(columns.keys() - set(wanted)):
        spare[loose(name)].append(name)
    missing = []
    for name in wanted:
        if name in columns:
            continue
        candidates = spare.pop(loose(name), [])
        if len(candidates) > 1:
            raise InputError(
                f"In {where}, the model's feature {quoted(name)} could be any of "
                f"{listed(candidates)}. Give one of them exactly that name."
            )
        if candidates:
            columns[name] = columns[candidates[0]]
        else:
            missing.append(name)
    if missing:
        others = [name for names in spare.values() for name in names]
        hint = f" Its other columns are {listed(others)}." if others else ""
        raise InputError(
            f"{where} lacks {counted(len(missing), 'feature column')} that the model was "
            f"trained on: {listed(missing)}.{hint}"
        )
    return [columns[name] for name in wanted]
