"""What the caller of `load` or `from_tables` asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_filler.datasets.names import as_names
from jax_filler.datasets.transform import KINDS, FeatureTransform
from jax_filler.errors import InputError, check_choice
from jax_filler.heads import HEADS, infer_task

# `none` and `-` can be classes.
_GAP_WORDS = (
    *("na", "n/a", "#n/a", "<na>", "nan", "null", "\\n", "?"),
    *("unknown", "unlabelled", "unlabeled"),
)


@dataclass
class Request:
    """The options of `from_tables`. Unless labels are required, doubt about them is no error."""

    require_labels: bool = True
    task: str | None = None
    weight_column: str | None = None
    directed: bool = False
    id: str | None = None
    label: str | Sequence[str] | None = None
    unlabelled: str | Sequence[object] | None = None
    source: str | None = None
    target: str | None = None
    ignore: str | Sequence[str] = ()
    categories: str | Sequence[str] = ()
    text: str | Sequence[str] | None = None
    user_column: str | None = None
    item_column: str | None = None
    two_kinds: bool | None = None
    time: str | None = None
    time_cuts: Sequence[object] = ()
    edge_time: str | None = None
    drop_unknown_edges: bool = False
    columns: FeatureTransform | None = None
    scale: bool = True

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, HEADS)
        self.directed = self.directed or (self.columns is not None and self.columns.directed)

    @property
    def gap_words(self) -> list[str]:
        """The labels that mean no label, in lower case."""
        words = _GAP_WORDS if self.unlabelled is None else as_names(self.unlabelled)
        return [word.lower() for word in words if word]

    def header_of(self, role: str) -> tuple[str | None, str | None]:
        """For a role such as the id: the name that was given, and that from training."""
        given = getattr(self, f"{role}_column" if role in KINDS else role)
        return given, self.columns.headers.get(role) if self.columns else None

    def task_for(self, numbers: np.ndarray, where: object) -> str:
        """The task that was asked for, or else what `heads` makes of numbers with NaN for gaps."""
        if numbers.ndim == 1:  # Whether a file has 3 or 3.0 tells nothing.
            numbers = numbers[numbers == numbers]
            if (numbers == np.rint(numbers)).all():
                numbers = np.clip(numbers.astype(float), -(2**62), 2**62).astype(np.int64)
        try:
            return self.task or infer_task(numbers)
        except InputError as error:
            if self.require_labels:
                raise InputError(f"{where}: {error}") from None
            return "regression"
