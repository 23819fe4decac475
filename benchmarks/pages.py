"""Puts measured tables into the manual."""

import re
from collections.abc import Mapping
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def update_docs(tables: Mapping[str, str], folder: Path = DOCS) -> None:
    """Rewrites what stands between `<!-- table NAME -->` and `<!-- end -->`, on every page."""

    def replace(match: re.Match[str]) -> str:
        name = match[1]
        return (
            f"<!-- table {name} -->\n{tables[name]}\n<!-- end -->" if name in tables else match[0]
        )

    for page in folder.rglob("*.md"):
        text = page.read_text("utf-8")
        updated = re.sub(r"<!-- table (\S+) -->.*?<!-- end -->", replace, text, flags=re.DOTALL)
        if updated != text:
            page.write_text(updated, "utf-8")
