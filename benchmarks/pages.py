"""Puts measured tables into the manual."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_TABLE = re.compile(r"<!-- table (\S+) -->(.*?)<!-- end -->", re.DOTALL)
# The columns that say which experiment a row is about.
_SUBJECT = ("Model", "Dataset", "Method", "Decay")

Row = dict[str, str]


def markdown(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def tables_in_docs(folder: Path = DOCS) -> dict[str, str]:
    pages = (page.read_text("utf-8") for page in folder.rglob("*.md"))
    return {name: table.strip() for text in pages for name, table in _TABLE.findall(text)}


def merged(shown: str, measured: str) -> str:
    """Returns the table `shown` with the experiments that were `measured` put into it.

    An experiment is a row, with those below it whose first cell is empty. It is added if it is new,
    and replaces the one shown unless that would lose a row or a seed. All others stay as they are.
    """
    header, new = _experiments(measured)
    shown_header, experiments = _experiments(shown) if shown else (header, {})
    if shown_header != header:
        raise ValueError(f"The manual's table has the columns {shown_header}, and not {header}.")
    for subject, rows in new.items():
        old = experiments.get(subject, [])
        pairs = zip(_seeds(rows), _seeds(old), strict=False)
        if len(rows) >= len(old) and all(now >= before for now, before in pairs):
            experiments[subject] = rows
    return markdown(header, (row.values() for rows in experiments.values() for row in rows))


def _experiments(table: str) -> tuple[list[str], dict[tuple[str, ...], list[Row]]]:
    """Parses a table into its header, and each experiment's rows by their subject."""
    header, _, *lines = ([c.strip() for c in line.split("|")[1:-1]] for line in table.splitlines())
    experiments: dict[tuple[str, ...], list[Row]] = {}
    for cells in lines:
        row = dict(zip(header, cells, strict=True))
        if cells[0]:
            subject = tuple(row.get(name, "") for name in _SUBJECT)
        experiments.setdefault(subject, []).append(row)
    return header, experiments


def _seeds(rows: Sequence[Row]) -> list[int]:
    return [int(row["Seeds"]) for row in rows if row["Seeds"]]


def update_docs(tables: Mapping[str, str], folder: Path = DOCS) -> None:
    """Rewrites what stands between `<!-- table NAME -->` and `<!-- end -->`, on every page."""

    def replace(match: re.Match[str]) -> str:
        name = match[1]
        return (
            f"<!-- table {name} -->\n{tables[name]}\n<!-- end -->" if name in tables else match[0]
        )

    for page in folder.rglob("*.md"):
        text = page.read_text("utf-8")
        updated = _TABLE.sub(replace, text)
        if updated != text:
            page.write_text(updated, "utf-8")
