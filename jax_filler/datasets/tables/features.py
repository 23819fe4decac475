"""From the columns of one table to its nodes' features."""

from collections import Counter

import numpy as np
import pandas as pd
import scipy.sparse

from jax_filler.datasets.matrices import Matrix, dense_if_small
from jax_filler.datasets.names import as_names
from jax_filler.datasets.request import Request
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.encoding import encode, read_as_in_training
from jax_filler.datasets.tables.ids import NodeIds
from jax_filler.datasets.tables.table import Table, from_frame
from jax_filler.datasets.transform import KINDS, FeatureTransform
from jax_filler.datasets.wording import quoted
from jax_filler.errors import InputError


def free_columns(table: Table, id_column: int, request: Request) -> list[int]:
    """Those that are named, and neither the ids nor ignored."""
    ignored = [c for name in as_names(request.ignore) for c in roles.called(table.header, name)]
    free = roles.named_columns(table, {id_column, *ignored})
    for name, times in Counter(table.header[column] for column in free).most_common(1):
        if times > 1:
            first, second = [column + 1 for column in free if table.header[column] == name][:2]
            raise InputError(
                f"{table.where}: columns {first} and {second} have the same name, {quoted(name)}. "
                "Rename one."
            )
    return free


def side_by_side(users: Matrix, items: Matrix) -> Matrix:
    """Each kind's rows, with zeros under the other's features."""
    if scipy.sparse.issparse(users) or scipy.sparse.issparse(items):
        blocks = [scipy.sparse.csr_array(block) for block in (users, items)]
        return dense_if_small(scipy.sparse.block_diag(blocks, "csr", np.float32))
    both = np.zeros(np.add(users.shape, items.shape), np.float32)
    both[: len(users), : users.shape[1]], both[len(users) :, users.shape[1] :] = users, items
    return both


def read_rows(
    frame: pd.DataFrame, transform: FeatureTransform, is_item: bool | None = None
) -> tuple[list[str] | None, Matrix]:
    """The ids, if it has them, and the features of raw rows, in their order and as in training.

    With a table for each kind, `is_item` says of which the rows are.
    """
    table = from_frame(frame, "the table of new rows", [])
    own, role = transform, "id"
    if transform.has_two_tables:
        if is_item is None:
            raise InputError("The model reads users and items. Say of which kind the rows are.")
        role = KINDS[is_item]
        own = transform.of_kind(role)
    every, order = list(range(len(table.header))), np.arange(len(frame))
    features = encode(table.where, own, read_as_in_training(table, every, every, own), order)
    if transform.has_two_tables:
        nobody = np.zeros((0, transform.width - own.width), np.float32)
        features = side_by_side(*((nobody, features) if is_item else (features, nobody)))
    if (column := roles.find(table, role, None, transform.headers.get(role))) is None:
        return None, dense_if_small(features)
    ids = NodeIds(table, column)
    return ids.texts.take(np.argsort(ids.order)).to_pylist(), dense_if_small(features)
