"""Reads another system's outputs by id, and writes further ones in the same form.

Like a graph's tables, the file is opened, its `OutputForm` is inferred, and that is applied: first
to read the stored outputs, and later to write those of the new nodes.

The *stored* outputs are what the other system computed for the nodes that it knew, such as
embeddings or logits. A *new* node is one without them. A *kind* here is a kind of node, `"user"` or
`"item"`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jax_filler.datasets import limits
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.names import loose, words_of
from jax_filler.datasets.schema import KINDS, NODE, Schema
from jax_filler.datasets.spreadsheet import as_spreadsheet_text, csv_cell, write_rows
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.delimited import read_utf8
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.inference import ROW_INDEX
from jax_filler.datasets.tables.numbers import (
    Notation,
    infer_notation,
    is_empty,
    is_number,
    read_numbers,
)
from jax_filler.datasets.tables.opening import PARQUET, WORKBOOKS, open_nodes
from jax_filler.datasets.tables.table import Table, as_text, is_text, to_numpy
from jax_filler.datasets.tables.vector_files import WORD2VEC, from_npy, from_word2vec, word2vec_text
from jax_filler.datasets.tables.vectors import BETWEEN, infer_width, spread
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

WRITTEN_SUFFIXES = (".csv", ".tsv", ".txt", *PARQUET, *WORD2VEC)
_ADVICE = "Mend it, or name the outputs in --output-columns."
_SAMPLE = 256
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


class OutputOptions(NamedTuple):
    """What the caller says about a file of outputs.

    Attributes:
        columns: the names of the columns that hold the outputs, if others stand beside them.
        id_column: the name of the column of ids, if it is in doubt.
        ids: the file with the ids of an `.npy` file's rows.
        are_scores: whether the outputs are all logits or all probabilities, and so of one range.
    """

    columns: Sequence[str] = ()
    id_column: str | None = None
    ids: Path | None = None
    are_scores: bool = False


class OutputForm(NamedTuple):
    """How a table holds its outputs.

    Attributes:
        format: `"table"`, `"word2vec"` or `"npy"`.
        id_column: the column of ids.
        kind_column: the column that says `user` or `item`, if one table has both.
        columns: the columns of outputs, in the outputs' order.
        list_width: the length of the lists, if one column holds all outputs.
        decimal_mark: the decimal mark of the numbers.
    """

    format: str
    id_column: int
    kind_column: int | None
    columns: list[int]
    list_width: int | None = None
    decimal_mark: str = "."


class OutputTable:
    """The stored outputs of one `kind` of a dataset's nodes, or of all if that is None.

    Attributes:
        form: how the file holds them.
        nodes: `[rows]`, the dataset's node for each row of the file, or `UNKNOWN` for a row that is
            left out.
        values: `[rows, width]` float32, all NaN in a row without outputs.
    """

    def __init__(
        self, path: Path, data: Dataset, kind: str | None, options: OutputOptions, notes: list[str]
    ) -> None:
        self._data, self._kind, self._schema = data, kind, data.columns or Schema()
        self._table, file_format = self._open(path, options, notes)
        if not len(self._table.rows):
            raise InputError(f"{self._table.where} has a header but no outputs.")
        self.form = self._infer(file_format, options)
        self.values = self._read()
        if not options.columns and self.form.list_width is None:
            _check_alike(self._table, self.form.columns, self.values, options.are_scores)
        self.nodes = self._match()
        # Arrow's allocator would otherwise keep the memory that parsing has freed.
        pa.default_memory_pool().release_unused()

    @property
    def description(self) -> str:
        """A sentence that tells the caller what was read."""
        table, rows = self._table, np.count_nonzero(~np.isnan(self.values[:, 0]))
        return (
            f"Read {counted(self.values.shape[1], 'output')} for each of {counted(rows, 'node')} "
            f"from {table.names(self.form.columns)} of {table.name}, "
            f"by the ids in column {self.form.id_column + 1}."
        )

    def align_with(self, other: "OutputTable") -> None:
        """Takes the other table's order of outputs, if the two have the same names for them."""
        names, wanted = ([t._table.header[c] for c in t.form.columns] for t in (self, other))
        if names != wanted and sorted(names) == sorted(set(wanted)):
            order = [names.index(name) for name in wanted]
            self.form = self.form._replace(columns=[self.form.columns[c] for c in order])
            self.values = self.values[:, order]

    def write(self, scratch: Path, suffix: str, nodes: np.ndarray, outputs: np.ndarray) -> None:
        """Writes the `outputs` of these `nodes`, in the format that this `suffix` stands for."""
        ids = self._data.node_ids or range(len(self._data.labels))
        names, outputs = [str(ids[node]) for node in nodes.tolist()], outputs.astype(np.float32)
        is_alike = isinstance(where := self._table.where, Path) and where.suffix.lower() == suffix
        kinds = [KINDS[is_item] for is_item in self._is_item(nodes)]
        if suffix in WORD2VEC or (is_alike and self.form.format == "word2vec" and suffix != ".csv"):
            if self.form.kind_column is not None:
                raise InputError("word2vec's format cannot tell users from items. Write a table.")
            scratch.write_text(word2vec_text(names, outputs), "utf-8", newline="")
        elif suffix in PARQUET:
            self._write_parquet(scratch, names, kinds, outputs)
        else:
            delimiter = (is_alike and self._table.delimiter) or _DELIMITERS.get(suffix, ",")
            mark = self.form.decimal_mark if is_alike else "."
            self._write_text(scratch, names, kinds, outputs, delimiter, mark)

    def _open(self, path: Path, options: OutputOptions, notes: list[str]) -> tuple[Table, str]:
        """Returns the table, and the name of its format."""
        suffix, flag = path.suffix.lower(), f"--{self._kind + '-' if self._kind else ''}output-ids"
        if suffix == ".npy":
            return from_npy(path, options.ids, flag, self._data.node_ids is not None, notes), "npy"
        if options.ids is not None:
            raise InputError(f"{flag} is for an .npy file, but {path} has ids of its own.")
        is_table = path.is_dir() or suffix in (*PARQUET, *WORKBOOKS, ".csv", ".tsv")
        if not is_table and (table := from_word2vec(path, read_utf8(path, notes), notes)):
            return table, "word2vec"
        conventions = {n: getattr(self._schema, n) for n in ("missing", "decimal_mark")}
        find = self._id_finder(options.id_column)
        return open_nodes(
            path, "output", find, options.id_column, Schema(**conventions), notes
        ), "table"

    def _id_finder(self, given: str | None) -> roles.Finder:
        """Looks for the graph's name for its ids or a usual one, or else for pandas' index."""
        schema, kind = self._schema, self._kind
        end = {"user": schema.source, "item": schema.target}.get(str(kind))
        by_name = roles.finder(kind or "id", schema.id_column(kind or NODE), end, schema.id)

        def find(header: list[str]) -> list[int]:
            if given is not None:
                return roles.called(header, given)
            is_numbered = header == [str(place) for place in range(len(header))]
            if is_numbered or (not header[0] and all(header[1:])):
                return by_name(header) or [0]
            return by_name(header) or roles.called(header, "__index_level_0__")

        return find

    def _infer(self, file_format: str, options: OutputOptions) -> OutputForm:
        table, rows = self._table, np.arange(len(self._table.rows))
        id_column, kind_column = self._id_column(options.id_column), self._kind_column()
        columns = sorted({roles.named(table, name, "--output-columns") for name in options.columns})
        columns = columns or [
            column
            for column in roles.named_columns(table, {id_column})
            if not ROW_INDEX.fullmatch(table.header[column])
            and column != kind_column
            and not is_empty(table, column)
        ]
        limits.check_feature_shape(table.where, len(rows), len(columns))
        widths = {
            column: width for column in columns if (width := infer_width(table, column, rows))
        }
        notations = {}
        for column in (column for column in columns if column not in widths):
            is_wanted = bool(options.columns) or _has_numbers(table, column)
            if (
                found := infer_notation(table, column, _ADVICE if is_wanted else None)
            ) or is_wanted:
                notations[column] = found or Notation()
        chosen = [*widths, *notations]
        if not chosen:
            raise InputError(f"{table.where} has no outputs: no column of numbers, or of lists.")
        if widths and len(chosen) > 1:
            raise _in_doubt(table, chosen)
        if others := [column for column in columns if column not in chosen]:
            table.notes.append(f"Ignored {table.names(others)} of {table.name}: no numbers.")
        mark = "," if any(found.decimal_mark == "," for found in notations.values()) else "."
        return OutputForm(file_format, id_column, kind_column, chosen, widths.get(chosen[0]), mark)

    def _id_column(self, given: str | None) -> int:
        """Finds the ids by name. Beside a single column of lists, they can only be the other."""
        table = self._table
        if given is not None:
            return roles.named(table, given, "--output-id-column")
        found = self._id_finder(None)(table.header) if table.has_header else [0]
        if not found and len(table.header) == 2:
            rows = np.arange(len(table.rows))
            found = [1 - column for column in (0, 1) if infer_width(table, column, rows)]
        if len(found) != 1:
            raise InputError(
                f"{table.where} has no column of ids that is beyond doubt, only "
                f"{listed(table.header)}. Say which it is: --output-id-column NAME."
            )
        return found[0]

    def _kind_column(self) -> int | None:
        if self._kind is not None or not self._schema.has_two_tables:
            return None
        if not (found := roles.called(self._table.header, "kind")):
            raise InputError(
                f"{self._table.where} has no column 'kind' to tell users from items. Give a table "
                "for each: --user-outputs FILE --item-outputs FILE."
            )
        return found[0]

    def _read(self) -> np.ndarray:
        table, columns = self._table, self.form.columns
        if (width := self.form.list_width) is not None:
            table, columns = spread(table, columns[0], width), list(range(width))
        values = np.empty((len(columns), len(table.rows)), np.float32)
        for place, column in enumerate(columns):
            values[place] = read_numbers(table, column, _ADVICE)
            table.forget(column)
        self._table.parsed.clear()
        gaps = np.isnan(values.T)
        if (partly := gaps.any(axis=1) & ~gaps.all(axis=1)).any():
            problem = "the cell is empty. A node has all its outputs, or none."
            raise table.error(row := int(partly.argmax()), columns[gaps[row].argmax()], problem)
        return values.T

    def _match(self) -> np.ndarray:
        """Returns the dataset's node for each row."""
        table, nodes = self._table, np.full(len(self._table.rows), UNKNOWN)
        if (kind_column := self.form.kind_column) is None:
            return self._nodes_of(table, self._kind)
        texts, codes = table.distinct(kind_column)
        kinds = np.array([loose(text) for text in texts.to_pylist()])[codes]
        table.refuse(~np.isin(kinds, KINDS), kind_column, "{cell} is not user or item.")
        for kind in KINDS:
            if not len(rows := np.flatnonzero(kinds == kind)):
                raise InputError(f"{table.where} has no outputs of any {kind}.")
            ids = {self.form.id_column: table.cells(self.form.id_column).take(rows)}
            part = replace(table, fetch=ids.__getitem__, rows=np.asarray(table.rows)[rows])
            nodes[rows] = self._nodes_of(part, kind)
        return nodes

    def _nodes_of(self, table: Table, kind: str | None) -> np.ndarray:
        """Returns the dataset's node of this `kind` for each row of `table`, matched by id."""
        data, schema, stored = self._data, self._schema, NodeIds(table, self.form.id_column)
        own = data.nodes_of_kind(kind)
        ids = pa.array(data.node_ids or map(str, own), pa.large_string()).take(own)
        places, nodes = stored.nodes_of(ids), np.full(len(table.rows), UNKNOWN)
        nodes[stored.order[places[places != UNKNOWN]]] = own[places != UNKNOWN]
        if not (unknown := nodes == UNKNOWN).any():
            return nodes
        count = f"{unknown.sum():,} of {counted(len(nodes), 'id')}"
        # A space without a table has only the ids that edges name, and the others matter to nobody.
        space = kind if kind and schema.has_two_tables else NODE
        if schema.spaces and schema.id_column(space) is None and not unknown.all():
            table.notes.append(f"Left out {count} of {table.name}: no edge names them.")
            return nodes
        examples = as_text(table.cells(self.form.id_column).filter(unknown)[:5]).to_pylist()
        raise table.error(
            int(unknown.argmax()),
            self.form.id_column,
            f"{quoted(examples[0])} is no {kind or 'node'} of the graph. That goes for {count}, "
            f"such as {listed(examples)}, where the graph has {listed(ids[:3].to_pylist())}. List "
            f"them among the {kind or 'node'}s, or remove their outputs.",
        )

    def _is_item(self, nodes: np.ndarray) -> list[bool]:
        is_item = self._data.is_item
        return [] if is_item is None else is_item[nodes].tolist()

    def _write_parquet(
        self, scratch: Path, names: list[str], kinds: list[str], outputs: np.ndarray
    ) -> None:
        """Writes the columns in the stored table's order, and in its types where those fit."""
        table, form = self._table, self.form
        columns = {form.id_column: _typed_ids(names, table.cells(form.id_column).type)}
        if form.kind_column is not None:
            columns[form.kind_column] = pa.array(kinds, pa.string())
        if form.list_width is not None:
            stored = table.cells(form.columns[0])
            has_floats = not is_text(stored) and pa.types.is_floating(stored.type.value_type)
            lists = pa.FixedSizeListArray.from_arrays(outputs.ravel(), outputs.shape[1])
            columns[form.columns[0]] = lists.cast(
                stored.type if has_floats else pa.list_(pa.float32())
            )
        else:
            for column, values in zip(form.columns, outputs.T, strict=True):
                is_float = pa.types.is_floating(kind := table.cells(column).type)
                columns[column] = pa.array(values).cast(kind if is_float else pa.float32())
        order = sorted(columns)
        pq.write_table(
            pa.table([columns[c] for c in order], [table.header[c] for c in order]), scratch
        )

    def _write_text(
        self,
        scratch: Path,
        names: list[str],
        kinds: list[str],
        outputs: np.ndarray,
        delimiter: str,
        mark: str,
    ) -> None:
        """Writes a CSV file in which the ids stay text, and lists are spelled as stored."""
        table, form = self._table, self.form
        columns = {form.id_column: [csv_cell(as_spreadsheet_text(n), delimiter) for n in names]}
        if form.kind_column is not None:
            columns[form.kind_column] = kinds
        if form.list_width is not None and form.format == "table":
            opening, between, closing = _spelling_of_lists(table, form.columns[0])
            lists = (opening + between.join(row.astype(str).tolist()) + closing for row in outputs)
            columns[form.columns[0]] = [csv_cell(cell, delimiter) for cell in lists]
        else:
            places = form.columns if form.list_width is None else range(1, 1 + form.list_width)
            for column, values in zip(places, outputs.T, strict=True):
                cells = values.astype(str).tolist()
                if mark != ".":
                    cells = [cell.replace(".", mark) for cell in cells]
                    cells = (
                        [csv_cell(cell, delimiter) for cell in cells]
                        if mark == delimiter
                        else cells
                    )
                columns[column] = cells
        order = sorted(columns)
        rows = list(zip(*(columns[column] for column in order), strict=True))
        if table.has_header:
            rows.insert(
                0, tuple(csv_cell(as_spreadsheet_text(table.header[c]), delimiter) for c in order)
            )
        write_rows(scratch, rows, delimiter)


def _has_numbers(table: Table, column: int) -> bool:
    """Returns whether a column of text is too much like numbers to be left out."""
    return is_text(cells := table.cells(column)) and is_number(cells[:_SAMPLE]).mean() > 0.1


def _check_alike(table: Table, columns: list[int], values: np.ndarray, are_scores: bool) -> None:
    """Refuses columns that are unlike the others, such as a class or a confidence beside logits.

    Columns whose names begin with the same word are a family, such as `logit_0` and `logit_1`, and
    are never told apart.
    """
    first_words = [words_of(table.header[column])[:1] for column in columns]
    stems = ["" if not words or words[0].isdigit() else words[0] for words in first_words]
    traits = {"whole numbers": [not (np.nan_to_num(cells) % 1).any() for cells in values.T]}
    if are_scores:
        traits["values from 0 to 1"] = [not ((cells < 0) | (cells > 1)).any() for cells in values.T]
    if (family := Counter(stems).most_common(1)[0])[1] > 1:
        traits["another name"] = [stem != family[0] for stem in stems]
    for trait, has_it in traits.items():
        usual = {stem for stem, has in zip(stems, has_it, strict=True) if not has}
        if usual and (
            odd := [c for c, stem in zip(columns, stems, strict=True) if stem not in usual]
        ):
            raise _in_doubt(table, columns, f" Only {table.names(odd)} has {trait}.")


def _in_doubt(table: Table, columns: list[int], why: str = "") -> InputError:
    return InputError(
        f"{table.where}: not all of {table.names(columns)} seem to be outputs.{why} Say which are: "
        "--output-columns NAME,..."
    )


def _typed_ids(names: list[str], stored: pa.DataType) -> pa.Array:
    """Returns the ids as integers, if the stored ones are and that changes none of these."""
    cells = pa.array(names, pa.string())
    are_whole = not pc.match_substring_regex(cells, r"^(0|-?[1-9]\d{0,17})$").false_count
    if not (pa.types.is_integer(stored) and are_whole):
        return cells
    whole, bounds = cells.cast(pa.int64()), np.iinfo(stored.to_pandas_dtype())
    fits = ((to_numpy(whole) >= bounds.min) & (to_numpy(whole) <= bounds.max)).all()
    return whole.cast(stored) if fits else whole


def _spelling_of_lists(table: Table, column: int) -> tuple[str, str, str]:
    """Returns what opens a stored list, what stands between its numbers, and what closes it."""
    stored = table.cells(column)
    example = stored.filter(~table.has_no_value(stored))[0].as_py() if is_text(stored) else "[0, 0]"
    opening, closing = next((pair for pair in ("[]", "{}", "()") if pair[0] in example), ("", ""))
    between = re.search(rf"[\d.]\)?({BETWEEN})[^\s\])}}]", example)
    return opening, re.sub(r"\s+", " ", between[1]) if between else ", ", closing
