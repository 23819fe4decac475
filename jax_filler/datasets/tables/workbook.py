"""A sheet of an `.xlsx` workbook, as the CSV file that a spreadsheet would save of it."""

import csv
import io
from pathlib import Path
from typing import Any

from jax_filler.datasets import limits
from jax_filler.datasets.names import loose
from jax_filler.datasets.tables.delimited import HEADER_WITHIN_LINES, RowTest
from jax_filler.datasets.wording import quoted
from jax_filler.support.files import reading


def sheet_as_csv(path: Path, name: str, is_header: RowTest, notes: list[str]) -> bytes:
    """The sheet of this `name`, or else the first that has the header, or else the first."""
    import openpyxl  # slow to import

    def rank(sheet: Any) -> tuple[bool, ...]:
        sheet.reset_dimensions()  # Some programs write wrong ones.
        top = sheet.iter_rows(max_row=HEADER_WITHIN_LINES, values_only=True)
        has_header = any(is_header([str(cell or "").strip() for cell in row]) for row in top)
        return loose(sheet.title) == name, sheet.sheet_state == "visible", has_header

    writer = csv.writer(text := io.StringIO())
    with reading(path), path.open("rb") as file:
        sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
        sheet = max(sheets, key=rank)
        if len(sheets) > 1:
            notes.append(f"Read the {name} from the sheet {quoted(sheet.title)} of {path.name}.")
        for row in sheet.iter_rows():
            writer.writerow(_shown(cell.value, cell.number_format) for cell in row)
            limits.check_limit(path, "bytes", text.tell(), limits.MAX_CSV_BYTES)
    return text.getvalue().encode()


def _shown(value: object, number_format: str | None) -> object:
    """With all its digits, but with the percent sign or the leading zeros of its format."""
    if isinstance(value, int | float) and number_format:
        if number_format.endswith("%"):
            return f"{100 * value:.15g}%"
        if set(number_format) == {"0"} and isinstance(value, int):
            return str(value).zfill(len(number_format))
    return value
