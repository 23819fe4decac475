"""Runs the examples of the latest release's manual, unchanged, against the working tree.

    python -m tools.released_manual [PAGE ...]
    python -m tools.released_manual --record CHECKOUT    # at a release

The examples are kept in a sample file, so that no git history is needed.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jax_filler as jf
from tools.offline import refusing_downloads

ROOT = Path(__file__).parents[1]
SAMPLE = ROOT / "tests" / "samples" / "released-manual.json"
# Stands for a notebook's cells that install.
_NOTEBOOK_START = 'SOURCE, QUICK = ".", True\n'
_INSTALLS = re.compile(r"\bpip\b|!git")
_BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Indented or fenced, with continued lines. Several hosts are left to the tests of the command.
_COMMAND = re.compile(r"^(?: {4}(?:.*&& )?)?python (-m jax_filler\.(?:.*\\\n)*.*)", re.MULTILINE)
_HOSTS = "--distributed"


def released() -> dict[str, dict]:
    """`pages` have `code` and `commands`; `names` have parameters and members; `flags`."""
    return json.loads(SAMPLE.read_text("utf-8"))


def failure(page: str) -> str | None:
    """Runs the page's code, then its commands, in one folder. Returns the first one's error."""
    examples = released()["pages"][page]
    with tempfile.TemporaryDirectory() as folder, refusing_downloads() as offline:
        environment = os.environ | offline | {"PYTHONPATH": str(ROOT), "MPLBACKEND": "Agg"}
        if page.endswith(".ipynb"):  # they fall back on the demo graph
            environment.pop("JAX_FILLER_DATA", None)
        if examples["commands"]:
            _write_users_files(Path(folder))
        Path(folder, "page.py").write_text("\n".join(examples["code"]), "utf-8")
        for command in ["page.py"] * bool(examples["code"]) + examples["commands"]:
            process = subprocess.run(
                [sys.executable, *shlex.split(command)],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                return f"python {command}\n{process.stderr[-3000:]}"
    return None


def _write_users_files(folder: Path) -> None:
    """The files that the commands name, made of the demo graph."""
    demo = jf.datasets.load("demo")
    nodes = pd.DataFrame(np.asarray(demo.graph.nodes)).add_prefix("word_")
    edges = pd.DataFrame({"source": demo.graph.senders, "target": demo.graph.receivers})
    (folder / "my-graph").mkdir()
    nodes.to_csv(folder / "my-graph" / "nodes.csv", index_label="id")
    edges.to_csv(folder / "my-graph" / "edges.csv", index=False)
    accounts = nodes.iloc[:, :20].assign(status=np.where(demo.labels < 2, "fraud", "honest"))
    accounts.to_csv(folder / "accounts.csv", index_label="account")
    edges.to_parquet(folder / "payments.parquet")


def record(checkout: Path) -> None:
    pages, flags = {}, set()
    for path in (checkout / "README.md", *sorted(checkout.glob("docs/**/*.md"))):
        text = path.read_text("utf-8")
        commands = [
            shlex.split(c.replace("\\\n", ""), comments=True) for c in _COMMAND.findall(text)
        ]
        pages[path] = {
            "code": "".join(_BLOCK.findall(text)).splitlines(),
            "commands": [shlex.join(words) for words in commands if _HOSTS not in words],
        }
        flags |= set(re.findall(r"--[a-z][\w-]+", text))
    for path in sorted(checkout.glob("notebooks/*.ipynb")):
        cells = json.loads(path.read_text("utf-8"))["cells"]
        sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
        code = _NOTEBOOK_START + "\n".join(cell for cell in sources if not _INSTALLS.search(cell))
        pages[path] = {"code": code.splitlines(), "commands": []}
    sample = {
        "pages": {
            path.relative_to(checkout).as_posix(): examples
            for path, examples in pages.items()
            if any(examples.values())
        },
        "names": _names((checkout / "docs" / "reference" / "api.md").read_text("utf-8")),
        "flags": {
            command: " ".join(sorted(flags & flags_of(command, checkout)))
            for command in ("run", "predict")
        },
    }
    SAMPLE.write_text(json.dumps(sample, indent=1, ensure_ascii=False) + "\n", "utf-8")


def flags_of(command: str, checkout: Path = ROOT) -> set[str]:
    text = subprocess.check_output(
        [sys.executable, "-m", f"jax_filler.{command}", "--help"],
        cwd=checkout,
        env=os.environ | {"COLUMNS": "1000"},
        text=True,
    )
    return set(re.findall(r"--[a-z][\w-]+", text))


def _names(api_page: str) -> dict[str, str]:
    """Each public name and member, and its signature without the name."""
    names = {}
    for module, section in re.findall(r"^## (\S+)\n(.*?)(?=^## |\Z)", api_page, re.S | re.M):
        for name, entry in re.findall(r"^### (\S+)\n(.*?)(?=^### |\Z)", section, re.S | re.M):
            signature = re.match(rf"\n```\n{name}(.*?)\n```", entry, re.S)
            names[f"{module}:{name}"] = " ".join(signature[1].split()) if signature else ""
            for member, rest in re.findall(
                r"^- `(\w+)(.*?)`", entry.partition("Members:")[2], re.M
            ):
                names[f"{module}:{name}.{member}"] = rest
    return names


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.released_manual", description=__doc__)
    parser.add_argument("pages", nargs="*", metavar="PAGE", help="such as docs/scale.md")
    parser.add_argument("--record", type=Path, metavar="CHECKOUT", help="of a new release")
    options = parser.parse_args()
    if options.record:
        record(options.record)
        return 0
    pages = list(released()["pages"])
    if unknown := set(options.pages) - set(pages):
        parser.error(f"no examples in {unknown.pop()}. Choose from {', '.join(pages)}")
    failed = False
    for page in options.pages or pages:
        error = failure(page)
        print(f"{page}: {error or 'ok'}", flush=True)
        failed |= error is not None
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
