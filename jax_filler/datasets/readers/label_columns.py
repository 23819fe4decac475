"""The labels of `nodes.csv`: the column `label`, or else all that begin with `label_`."""

from array import array

import numpy as np

from jax_filler.datasets.readers.numbers import GAPS, NumberColumns, any_number
from jax_filler.datasets.readers.table import Batch, Table
from jax_filler.datasets.readers.text_labels import number_classes
from jax_filler.datasets.spreadsheet import plain_text
from jax_filler.datasets.tasks import CLASS_TASKS, MANY_VALUES, Wanted
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError

_PREFIX = "label_"
Labels = tuple[str | None, np.ndarray | None, tuple[str, ...] | None]


class LabelColumns:
    """Collects them. One column is kept as text too, until it is known what it holds."""

    def __init__(self, table: Table, wanted: Wanted, notes: list[str]) -> None:
        self._table, self._wanted, self._notes = table, wanted, notes
        self._is_single = "label" in table.roles
        self.columns = [c for c in table.others if table.header[c].lower().startswith(_PREFIX)]
        if self._is_single:
            self.columns = [table.roles["label"]]
        elif not wanted.labels:
            # Beside a column `label`, a model may have been trained on them as features.
            self.columns = [] if wanted.task is None else self.columns
        elif wanted.task != "link" and not self.columns:
            raise InputError(
                f"{table.path}, row {table.header_row}: there is no column 'label', only "
                f"{listed(table.header)}. Give that name to the column that is to be predicted, "
                "or begin the names of several with 'label_'."
            )
        self._numbers_notes: list[str] = []
        self._numbers = NumberColumns(table, self.columns, self._numbers_notes, "label")
        self._no_number: InputError | None = None
        self._code_of: dict[str, int] = {}
        self._codes = array("i")

    def add(self, batch: Batch) -> None:
        if self._is_single:
            cells, code_of = batch.column(self.columns[0]), self._code_of
            self._codes.extend([code_of.setdefault(cell, len(code_of)) for cell in cells])
        if self.columns and self._no_number is None:
            try:
                self._numbers.add(batch)
            except InputError as error:
                self._no_number = error

    def finish(self, order: np.ndarray) -> Labels:
        """The task, the labels in this order of rows, and the names of their classes or columns."""
        task, where = self._wanted.task, f"{self._table.path}: the label"
        if task == "link" or not self.columns:
            return task, None, None
        if not self._is_single:
            values = self._values(order)
            task = self._wanted.task_of(values, where)
            if task in CLASS_TASKS:
                raise InputError(
                    f"{where} columns may be flags, values, or one class written out. Pass --task "
                    "multilabel or regression, or put each node's class into one column 'label'."
                )
            return task, values, tuple(self._table.header[c][len(_PREFIX) :] for c in self.columns)
        texts, codes = list(map(plain_text, self._code_of)), np.asarray(self._codes)[order]
        numbers = [np.nan if text.lower() in GAPS else any_number(text) for text in texts]
        if task is None and None not in numbers:
            if len(texts) > MANY_VALUES:
                task = self._wanted.task_of(np.array(numbers)[codes], where)
            elif np.any(np.array(numbers) % 1 > 0):
                self._notes.append(
                    "Took the labels for classes, as they are few. If not: --task regression."
                )
        if task in CLASS_TASKS:
            return task, *self._classes(texts, codes)
        return task, self._values(order), None

    def _values(self, order: np.ndarray) -> np.ndarray:
        if self._no_number is not None:
            raise self._no_number
        values = self._numbers.finish(order)
        self._notes += self._numbers_notes
        return values

    def _classes(self, texts: list[str], codes: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
        class_of, names = number_classes(set(texts), self._notes)
        labels = np.array([class_of[text] for text in texts])[codes]
        sizes = np.bincount(labels[labels >= 0])
        if rare := [names[label] for label in np.flatnonzero(sizes == 1).tolist()]:
            self._notes.append(f"These labels occur only once, and may be typos: {listed(rare)}.")
        return labels, names
