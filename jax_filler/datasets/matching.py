"""Finds the features that a model was trained on among those of another dataset, by name."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.matrices import Matrix, as_matrix, dense_if_small
from jax_filler.datasets.names import loose
from jax_filler.datasets.schema import Schema
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError


def match_features(dataset: Dataset, feature_names: Schema | Sequence[str] | None) -> Matrix:
    """Returns the dataset's features, `[nodes, features]`, in the order that a model expects.

    A name that is not there as written may differ in case, spaces, `_` and `-`. Where either side
    has no names, columns are taken by position. `unused_features` names those that are left out.

    Args:
        dataset: the data to predict on.
        feature_names: the model's schema, `saved.columns`, or only the names of its features. Names
            do not say how the features were scaled, so they are refused for tables that took their
            scales from their own rows.

    Example:
        >>> jf.datasets.match_features(data, [f"word {k}" for k in range(300)]).shape
        (2000, 300)
    """
    if isinstance(feature_names, Schema):
        check_read_alike(dataset, feature_names)
        feature_names = feature_names.feature_names or None
    elif dataset.has_own_scales and feature_names is not None:
        raise _scaled_anew(dataset)
    return select_features(dataset, feature_names)


def select_features(dataset: Dataset, names: Sequence[str] | None) -> Matrix:
    """Returns the dataset's features of these `names`, without checking how they were scaled."""
    features, columns = as_matrix(dataset.graph.nodes), _matching_columns(dataset, names)
    is_whole = columns == list(range(features.shape[1]))
    return features if is_whole else dense_if_small(features[:, columns])


def check_read_alike(dataset: Dataset, trained: Schema) -> None:
    """Raises if one of the model's columns has other scales or words in the dataset."""

    def scales(schema: Schema | None) -> dict[str, tuple[object, ...]]:
        columns = (schema and schema.features) or ()
        return {loose(c.full_name): (c.mean, c.std, c.words, c.idf) for c in columns}

    read, as_given = scales(dataset.columns), (0, 1, (), ())
    if any(read.get(name, as_given) != own for name, own in scales(trained).items()):
        raise _scaled_anew(dataset)


def unused_features(dataset: Dataset, feature_names: Sequence[str] | None) -> tuple[str, ...]:
    """Returns the names of the dataset's features that `match_features` leaves out.

    Example:
        >>> from dataclasses import replace
        >>> named = replace(data, feature_names=[f"w{k}" for k in range(300)])
        >>> jf.datasets.unused_features(named, named.feature_names[2:])
        ('w0', 'w1')
    """
    used = set(_matching_columns(dataset, feature_names))
    names = dataset.feature_names or ()
    return tuple(name for column, name in enumerate(names) if column not in used)


def _scaled_anew(dataset: Dataset) -> InputError:
    return InputError(
        f"The features of {dataset.name} may not be scaled as the model's were. Read its tables "
        "with `columns=saved.columns`."
    )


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
    """Returns the index among `present` of each of the `wanted` names. Errors name `where`."""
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
