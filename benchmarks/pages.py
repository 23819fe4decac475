"""Puts measured tables into the manual."""

import re
from collections.abc import Mapping
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_TABLE = re.compile(r"<!-- table (\S+) -->(.*?)<!-- end -->", re.DOTALL)


def tables_in_docs(folder: Path = DOCS) -> dict[str, str]:
    pages = (page.read_text("utf-8") for page in folder.rglob("*.md"))
    return {name: table.strip() for text in pages for name, table in _TABLE.findall(text)}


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
