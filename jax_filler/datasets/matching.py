"""Finding the features that a model was trained on among those of another dataset."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.matrices import Matrix, as_matrix, dense_if_small
from jax_filler.datasets.names import loose
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError


def match_features(dataset: Dataset, feature_names: Sequence[str] | None) -> Matrix:
    """The dataset's features, `[nodes, len(feature_names)]`, in the order that a model expects.

    A name that is not there as written may differ in case, spaces, `_` and `-`. Where either side
    has no names, columns are taken by position. `unused_features` names those that are left out.

    Example:
        >>> jf.datasets.match_features(data, [f"word {k}" for k in range(300)]).shape
        (2000, 300)
    """
    features = as_matrix(dataset.graph.nodes)
    columns = _matching_columns(dataset, feature_names)
    trained, read = getattr(feature_names, "transform", None), dataset.columns
    if trained and read and not _is_read_alike(read, trained, columns):
        raise InputError(
            f"The features of {dataset.name} are not scaled as the model's were. Read its tables "
            "with `columns=saved.columns`."
        )
    is_whole = columns == list(range(features.shape[1]))
    return features if is_whole else dense_if_small(features[:, columns])


def unused_features(dataset: Dataset, feature_names: Sequence[str] | None) -> tuple[str, ...]:
    """The dataset's columns that `match_features` leaves out.

    Example:
        >>> from dataclasses import replace
        >>> named = replace(data, feature_names=[f"w{k}" for k in range(300)])
        >>> jf.datasets.unused_features(named, named.feature_names[2:])
        ('w0', 'w1')
    """
    used = set(_matching_columns(dataset, feature_names))
    names = dataset.feature_names or ()
    return tuple(name for column, name in enumerate(names) if column not in used)


def _is_read_alike(read: FeatureTransform, trained: FeatureTransform, features: list[int]) -> bool:
    texts = {column for column in trained.columns if column.kind == "text"}
    return _scales(read, features) <= _scales(trained) and texts <= set(read.columns)


def _scales(transform: FeatureTransform, features: list[int] | None = None) -> set[tuple]:
    """The mean and the deviation of these features, or of all."""
    if transform.mean is None or transform.std is None:
        return {(0, 1)}
    chosen = slice(None) if features is None else features
    return set(zip(transform.mean[chosen], transform.std[chosen], strict=True))


def _matching_columns(dataset: Dataset, wanted: Sequence[str] | None) -> list[int]:
    present, width = dataset.feature_names, np.shape(dataset.graph.nodes)[1]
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
