"""Reads the nodes' ids, and looks up the ids that edges and other tables refer to.

Ids are text, so `007` and `7` are different nodes.
"""

import shlex
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jax_filler.datasets.names import loose, natural_order
from jax_filler.datasets.tables.table import Table, as_text, to_numpy, without_point_zero
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

UNKNOWN = -1
_TOTALS = {"total", "totals", "grandtotal", "sum", "average", "mean"}


class NodeIds:
    """The ids in one column of a table, which must be distinct.

    Nodes are numbered in the natural order of their ids, so the order of the rows changes nothing,
    not even a seeded split. `flag` is the option that names the column, for messages.

    Attributes:
        texts: `[nodes]`, each node's id, so in sorted order.
        order: `[nodes]`, the row of the table that each node is in. `by_row[order]` is thus an
            array by node.
        table: the table.
        column: the position of the table's column of ids.
        header: that column's name.
    """

    def __init__(self, table: Table, column: int, flag: str = "--id-column") -> None:
        if not len(table.rows):
            raise InputError(f"{table.where} has a header but no nodes.")
        self.header, self._flag = table.header[column], flag
        cells = _whole_if_possible(table.cells(column))
        texts = as_text(cells)
        if not pc.ends_with(texts, ".0").false_count:
            texts = without_point_zero(texts)
        problem = "the cell is empty. Every node needs an id."
        table.refuse(to_numpy(pc.equal(texts, "")), column, problem)
        self.order = _natural_argsort(texts)
        self.texts, self.table, self.column = texts.take(self.order), table, column
        if len(repeats := np.flatnonzero(to_numpy(pc.equal(self.texts[1:], self.texts[:-1])))):
            first, second = self.order[repeats[0] : repeats[0] + 2]
            problem = (
                f"{quoted(texts[first].as_py())} is already the id in row {table.rows[first]}. "
                "List each node once."
            )
            raise table.error(second, column, problem)
        self._integers = cells.take(self.order) if pa.types.is_integer(cells.type) else None

    def nodes_of(self, cells: pa.Array) -> np.ndarray:
        """Returns the number of the node whose id each cell holds, or `UNKNOWN`."""
        cells = _whole_if_possible(cells)
        if self._integers is not None and cells.type == self._integers.type:
            return _positions(cells, self._integers)
        # Tidying every cell would be slow, and is needless for one that is an id as it stands.
        if cells.type != self.texts.type or not as_text(self.texts).equals(self.texts):
            cells = as_text(cells)
        nodes = _positions(cells, self.texts)
        for respell in (as_text, lambda texts: without_point_zero(as_text(texts))):
            if len(lost := np.flatnonzero(nodes == UNKNOWN)):
                nodes[lost] = _positions(respell(cells.take(lost)), self.texts)
        return nodes

    def refuse_unknown(self, edges: Table, ends: dict[int, np.ndarray]) -> Exception:
        """Returns the error for edges to unknown ids. `ends` has `nodes_of` for each column."""
        lost = {column: np.flatnonzero(nodes == UNKNOWN) for column, nodes in ends.items()}
        index, column = min((rows[0], column) for column, rows in lost.items() if len(rows))
        texts = {end: as_text(edges.cells(end).take(rows[:1000])) for end, rows in lost.items()}
        names = dict.fromkeys(name for cells in texts.values() for name in cells.to_pylist())
        first = texts[column][0].as_py()
        problem = f"{quoted(first)} is not an id in {self.table.name}."
        if not first:
            problem = "the cell is empty."
        elif similar := self._similar(first):
            problem += f" It has {quoted(similar)}: write ids in the same way in both tables."
        count = len(np.unique(np.concatenate(list(lost.values()))))
        advice = "Add the nodes, or pass --drop-unknown-edges."
        if count * 2 > len(edges.rows) and (better := self._column_with(list(names))):
            advice = f"The column {quoted(better)} has them: {self._flag} {shlex.quote(better)}."
        elif count == len(edges.rows):
            advice = f"Check {self._flag}, --source-column and --target-column."
        return edges.error(
            index,
            column,
            f"{problem} In all, {count:,} of {counted(len(edges.rows), 'edge')} lack a node, such "
            f"as {listed(list(names)[:5])}. {advice}",
        )

    def check_last_row(self, ends: Sequence[np.ndarray]) -> None:
        """Refuses a last row that has an id such as `Total`, and no edges.

        Spreadsheets often end in such a row, whose sums would distort every feature's scale. `ends`
        has arrays of the node numbers at the edges' ends.
        """
        node = int(self.order.argmax())
        name = self.texts[node].as_py()
        if loose(name).rstrip(":") in _TOTALS and not any(node in nodes for nodes in ends):
            problem = (
                f"{quoted(name)} comes last and has no edges, like a row of totals. Delete the "
                "row, or move it up if it is a node."
            )
            raise self.table.error(len(self.order) - 1, self.column, problem)

    def _column_with(self, names: list[str]) -> str | None:
        """Returns another column of the table that could be the ids, and has most of `names`."""
        for column, title in enumerate(self.table.header):
            cells = self.table.cells(column)
            if column == self.column or pa.types.is_nested(cells.type):
                continue
            if len(cells.unique()) == len(cells):
                texts = as_text(_whole_if_possible(cells))
                if pc.is_in(pa.array(names, texts.type), texts).true_count * 2 > len(names):
                    return title
        return None

    def _similar(self, text: str) -> str | None:
        """Returns an id that differs from `text` only in letter case or leading zeros, if any."""

        def essence(texts: pa.Array) -> pa.Array:
            return pc.utf8_ltrim(pc.utf8_lower(without_point_zero(texts)), "0")

        wanted = essence(pa.array([text], self.texts.type))[0]
        node = pc.index(essence(self.texts), wanted).as_py()
        return self.texts[node].as_py() if node >= 0 else None


def ids_in_edges(edges: Table, columns: list[int]) -> NodeIds:
    """Returns the ids that these columns of the edges name, for nodes that have no table."""
    named = [as_text(_whole_if_possible(edges.cells(column).unique())) for column in columns]
    texts = without_point_zero(pa.concat_arrays(named)).unique()
    texts = texts.filter(pc.not_equal(texts, ""))
    header, rows = [edges.header[columns[0]]], range(len(texts))
    return NodeIds(replace(edges, header=header, fetch=lambda _: texts, rows=rows, numeric=()), 0)


def listed_ids(names: Sequence[str], where: str) -> NodeIds:
    """Returns the ids of a list, which messages call `where`."""
    texts = pa.array(names, pa.large_string())
    return NodeIds(Table(where, ["id"], lambda _: texts, range(1, len(texts) + 1), []), 0)


def _positions(cells: pa.Array, ids: pa.Array) -> np.ndarray:
    return np.array(pc.index_in(cells, ids).fill_null(UNKNOWN))


def _whole_if_possible(cells: pa.Array) -> pa.Array:
    """Turns whole floats into integers, since pandas uses floats wherever a cell is missing."""
    if pa.types.is_floating(cells.type):
        values = to_numpy(cells.drop_null())
        if np.all((values == np.rint(values)) & (np.abs(values) < 2**53)):
            return cells.cast(pa.int64())
    return cells


def _natural_argsort(texts: pa.Array) -> np.ndarray:
    """Returns the indices that sort ids stably, with `n2` before `n10`.

    Ids that differ only in a final number are sorted in Arrow, which is quicker.
    """
    stems = pc.ascii_rtrim(texts, "0123456789")
    if len(stems.unique()) == 1:
        digits = pc.utf8_slice_codeunits(texts, len(stems[0].as_py()))
        lengths = to_numpy(pc.binary_length(digits))
        if lengths.min() >= 1 and lengths.max() <= 18:
            keys = pa.table({"number": digits.cast(pa.int64()), "text": texts})
            by = [(name, "ascending") for name in keys.column_names]
            return to_numpy(pc.sort_indices(keys, by)).astype(np.int64)
    names = [natural_order(text) for text in texts.to_pylist()]
    return np.array(sorted(range(len(names)), key=names.__getitem__))
