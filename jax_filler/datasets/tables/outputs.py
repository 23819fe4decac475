"""Another system's outputs by id, and further ones written in the same layout."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.spreadsheet import as_spreadsheet_text
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.fitting import ROW_INDEX
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import (
    is_empty,
    is_gap,
    is_number,
    maybe_numbers,
    read_numbers,
)
from jax_filler.datasets.tables.opening import PARQUET, open_nodes
from jax_filler.datasets.tables.table import Table, as_text, is_text, to_numpy
from jax_filler.datasets.tables.vectors import BETWEEN, with_vectors_spread
from jax_filler.datasets.transform import KINDS
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

_ADVICE = "Mend it, or name the outputs in --output-columns."
_SAMPLE = 256
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


class OutputTable:
    """The outputs of one `kind` of the dataset's nodes, or of all.

    Attributes:
        nodes: The node of each row, or `UNKNOWN` for one that is left out.
        values: `[rows, width]` float32, all NaN in a row without outputs.
    """

    def __init__(
        self, path: Path, data: Dataset, kind: str | None, names: Sequence[str], notes: list[str]
    ) -> None:
        self._data, self._kind = data, kind
        find = _id_finder(data.columns.headers if data.columns else {}, kind)
        self._table = table = open_nodes(path, find, None, None, notes, "output")
        self._id = self._id_column(find(table.header))
        self._kind_column = self._find_kind_column()
        self._columns, self.values = self._read(names)
        self.nodes = self._match()
        pa.default_memory_pool().release_unused()

    @property
    def description(self) -> str:
        table, rows = self._table, np.count_nonzero(~np.isnan(self.values[:, 0]))
        return (
            f"Read {counted(self.values.shape[1], 'output')} for each of {counted(rows, 'node')} "
            f"from {table.names(self._columns)} of {table.name}, "
            f"by the ids in column {self._id + 1}."
        )

    def align_with(self, other: "OutputTable") -> None:
        """Takes the other's order of outputs, if the two have the same names for them."""
        names, wanted = ([t._table.header[c] for c in t._columns] for t in (self, other))
        if names != wanted and sorted(names) == sorted(set(wanted)):
            order = [names.index(name) for name in wanted]
            self._columns, self.values = [self._columns[c] for c in order], self.values[:, order]

    def write(self, scratch: Path, suffix: str, nodes: np.ndarray, outputs: np.ndarray) -> None:
        """The `outputs` of these `nodes`, in the format that a file of this `suffix` has."""
        table, is_parquet = self._table, suffix in PARQUET
        ids = self._data.node_ids or range(len(self._data.labels))
        texts = [str(ids[node]) for node in nodes.tolist()]
        columns = {self._id: self._typed(texts) if is_parquet else _for_spreadsheets(texts)}
        if self._kind_column is not None and (kinds := self._data.node_kinds):
            columns[self._kind_column] = pa.array([kinds[n] for n in nodes.tolist()], pa.string())
        if self._is_list:
            columns[self._columns[0]] = self._lists(outputs, is_parquet)
        else:
            for column, values in zip(self._columns, outputs.T, strict=True):
                kind = table.cells(column).type if is_parquet else pa.float32()
                columns[column] = pa.array(values).cast(_float_or_default(kind))
        order = sorted(columns)
        written = pa.table([columns[c] for c in order], [table.header[c] for c in order])
        if is_parquet:
            pq.write_table(written, scratch)
            return
        is_alike = isinstance(table.where, Path) and table.where.suffix.lower() == suffix
        delimiter = (is_alike and table.delimiter) or _DELIMITERS.get(suffix, ",")
        frame: pd.DataFrame = written.to_pandas()
        frame.to_csv(
            scratch,
            index=False,
            header=table.has_header and _for_spreadsheets(written.column_names).to_pylist(),
            sep=delimiter,
            decimal=self._decimal_mark if is_alike else ".",
            encoding="utf-8" if "".join([*texts, *table.header]).isascii() else "utf-8-sig",
            lineterminator="\n",
            compression=None,
        )

    def _id_column(self, found: list[int]) -> int:
        table = self._table
        if not table.has_header:
            return 0
        if (column := roles.only(table, self._kind or "id", found)) is None:
            raise InputError(
                f"{table.where} has no column of ids, only {listed(table.header)}. Name it 'id', "
                "or as the graph's table does."
            )
        return column

    def _find_kind_column(self) -> int | None:
        if self._kind is not None or self._data.node_kinds is None:
            return None
        if not (found := roles.called(self._table.header, "kind")):
            raise InputError(
                f"{self._table.where} has no column 'kind' to tell users from items. Give a table "
                "for each: --user-outputs FILE --item-outputs FILE."
            )
        return found[0]

    def _read(self, names: Sequence[str]) -> tuple[list[int], np.ndarray]:
        table, rows = self._table, np.arange(len(self._table.rows))
        if not len(rows):
            raise InputError(f"{table.where} has a header but no outputs.")
        columns = sorted({roles.named(table, name, "--output-columns") for name in names})
        columns = columns or [
            column
            for column in roles.named_columns(table, {self._id})
            if not ROW_INDEX.fullmatch(table.header[column])
            and column != self._kind_column
            and not is_empty(table, column)
        ]
        spread, places = with_vectors_spread(table, columns, rows, {})
        lists = [column for column in columns if column not in places]
        values, marks = np.empty((len(places), len(rows)), np.float32), set()
        kept: list[int] = []
        for place in places:
            is_wanted = bool(names) or place not in columns or _has_numbers(table, place)
            if found := (read_numbers if is_wanted else maybe_numbers)(spread, place, _ADVICE):
                values[len(kept)] = found.values
                kept.append(place)
                marks.add(found.decimal_mark)
        self._is_list, self._decimal_mark = bool(lists), "," if "," in marks else "."
        numbers, values = [c for c in kept if c in columns], values[: len(kept)].T
        if not kept:
            raise InputError(f"{table.where} has no outputs: no column of numbers, or of lists.")
        if lists and len(lists + numbers) > 1:
            raise _in_doubt(table, lists + numbers)
        if not names and (odd := _stand_apart(table, numbers, values)):
            raise _in_doubt(table, numbers, f" Only {table.names(odd)} has whole numbers.")
        if others := [column for column in columns if column not in (*lists, *numbers)]:
            table.notes.append(f"Ignored {table.names(others)} of {table.name}: no numbers.")
        gaps = np.isnan(values)
        if (partly := gaps.any(axis=1) & ~gaps.all(axis=1)).any():
            problem = "the cell is empty. A node has all its outputs, or none."
            raise spread.error(row := int(partly.argmax()), kept[gaps[row].argmax()], problem)
        return lists or numbers, values

    def _match(self) -> np.ndarray:
        table, nodes = self._table, np.full(len(self._table.rows), UNKNOWN)
        if self._kind_column is None:
            return self._nodes_of(table, self._kind)
        kinds, codes = table.distinct(self._kind_column)
        kinds = np.array([loose(text) for text in kinds.to_pylist()])[codes]
        table.refuse(~np.isin(kinds, KINDS), self._kind_column, "{cell} is not user or item.")
        for kind in KINDS:
            if not len(rows := np.flatnonzero(kinds == kind)):
                raise InputError(f"{table.where} has no outputs of any {kind}.")
            cells = table.cells(self._id).take(rows)
            part = replace(table, fetch=lambda _, c=cells: c, rows=np.asarray(table.rows)[rows])  # type: ignore[misc]
            nodes[rows] = self._nodes_of(part, kind)
        return nodes

    def _nodes_of(self, table: Table, kind: str | None) -> np.ndarray:
        data, stored = self._data, NodeIds(table, self._id)
        own = nodes_of_kind(data, kind)
        ids = pa.array(data.node_ids or map(str, own), pa.large_string()).take(own)
        places, nodes = stored.nodes_of(ids), np.full(len(table.rows), UNKNOWN)
        nodes[stored.order[places[places != UNKNOWN]]] = own[places != UNKNOWN]
        if not (unknown := nodes == UNKNOWN).any():
            return nodes
        count = f"{unknown.sum():,} of {counted(len(nodes), 'id')}"
        # A kind without a table has only the ids that edges name, and the others matter to nobody.
        is_absent = (
            data.columns and data.columns.has_two_tables and kind not in data.columns.headers
        )
        if is_absent and not unknown.all():
            table.notes.append(f"Left out {count} of {table.name}: no edge names them.")
            return nodes
        examples = as_text(table.cells(self._id).filter(unknown)[:5]).to_pylist()
        raise table.error(
            int(unknown.argmax()),
            self._id,
            f"{quoted(examples[0])} is no {kind or 'node'} of the graph. That goes for {count}, "
            f"such as {listed(examples)}, where the graph has {listed(ids[:3].to_pylist())}. List "
            f"them among the {kind or 'node'}s, or remove their outputs.",
        )

    def _typed(self, texts: list[str]) -> pa.Array:
        """Integers, if the stored ids are and that changes none of these."""
        cells, kind = pa.array(texts, pa.string()), self._table.cells(self._id).type
        are_whole = not pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$").false_count
        if not (pa.types.is_integer(kind) and are_whole):
            return cells
        whole, bounds = cells.cast(pa.int64()), np.iinfo(kind.to_pandas_dtype())
        fits = ((to_numpy(whole) >= bounds.min) & (to_numpy(whole) <= bounds.max)).all()
        return whole.cast(kind) if fits else whole

    def _lists(self, outputs: np.ndarray, is_parquet: bool) -> pa.Array:
        stored = self._table.cells(self._columns[0])
        lists = pa.FixedSizeListArray.from_arrays(outputs.ravel(), outputs.shape[1])
        if is_parquet:
            has_floats = not is_text(stored) and pa.types.is_floating(stored.type.value_type)
            return lists.cast(stored.type if has_floats else pa.list_(pa.float32()))
        example = stored.filter(~is_gap(stored))[0].as_py() if is_text(stored) else "[0, 0]"
        opening, closing = next(
            (pair for pair in ("[]", "{}", "()") if pair[0] in example), ("", "")
        )
        between = re.search(rf"[\d.]\)?({BETWEEN})[^\s\])}}]", example)
        mark = re.sub(r"\s+", " ", between[1]) if between else ", "
        joined = pc.binary_join(lists.cast(pa.list_(pa.string())), mark)
        return pc.binary_join_element_wise(opening, joined, closing, "")


def nodes_of_kind(data: Dataset, kind: str | None) -> np.ndarray:
    """The users, the items, or all."""
    every = np.arange(len(data.labels))
    return every if kind is None else every[data.is_item == (kind == "item")]


def _id_finder(headers: Mapping[str, str], kind: str | None) -> roles.Finder:
    """By the graph's name for its ids or a usual one; or else as pandas writes an index."""
    end = headers.get("target" if kind == "item" else "source") if kind else None
    by_name = roles.finder(kind or "id", headers.get(kind or "id"), end, headers.get("id"))

    def find(header: list[str]) -> list[int]:
        is_numbered = header == [str(place) for place in range(len(header))]
        if is_numbered or (not header[0] and all(header[1:])):
            return by_name(header) or [0]
        return by_name(header) or roles.called(header, "__index_level_0__")

    return find


def _has_numbers(table: Table, column: int) -> bool:
    """Whether it is too like numbers to be left out as text."""
    return is_text(cells := table.cells(column)) and is_number(cells[:_SAMPLE]).mean() > 0.1


def _stand_apart(table: Table, columns: list[int], values: np.ndarray) -> list[int]:
    """Whole numbers beside fractions and under another name, such as the class beside logits."""
    names = [words_of(table.header[column])[:1] for column in columns]
    stems = [name if name and not name[0].isdigit() else [] for name in names]
    is_whole = [not (np.nan_to_num(cells) % 1).any() for cells in values.T[: len(columns)]]
    usual = [stem for stem, whole in zip(stems, is_whole, strict=True) if not whole]
    return [c for c, stem in zip(columns, stems, strict=True) if usual and stem not in usual]


def _in_doubt(table: Table, columns: list[int], why: str = "") -> InputError:
    return InputError(
        f"{table.where}: not all of {table.names(columns)} seem to be outputs.{why} Say which are: "
        "--output-columns NAME,..."
    )


def _float_or_default(kind: pa.DataType) -> pa.DataType:
    return kind if pa.types.is_floating(kind) else pa.float32()


def _for_spreadsheets(texts: Sequence[str]) -> pa.Array:
    return pa.array(map(as_spreadsheet_text, texts), pa.string())
