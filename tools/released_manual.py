"""Runs the examples of the latest release's manual against the working tree.

    python -m tools.released_manual [PAGE ...]
    python -m tools.released_manual --record CHECKOUT    # at a release

They run unchanged, except that experiments with flags get fewer seeds and epochs.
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
# The README's bare command runs in full. The others show their flags just as well in a short run.
_RUN_WITH_FLAGS, _SHORT_RUN = "jax_filler.run --", ("--seeds", "2", "--max-epochs", "20")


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
            environment["JAX_FILLER_QUICK"] = "1"
        if examples["commands"]:
            _write_users_files(Path(folder), " ".join(examples["commands"]))
        Path(folder, "page.py").write_text("\n".join(examples["code"]), "utf-8")
        for command in ["page.py"] * bool(examples["code"]) + examples["commands"]:
            process = subprocess.run(
                [sys.executable, *shlex.split(command), *_SHORT_RUN * (_RUN_WITH_FLAGS in command)],
                cwd=folder,
                env=environment,
                capture_output=True,
                text=True,
            )
            if process.returncode:
                return f"python {command}\n{process.stderr[-3000:]}"
    return None


def _write_users_files(folder: Path, commands: str) -> None:
    """The files that the commands name."""
    demo = jf.datasets.load("demo")
    nodes = pd.DataFrame(np.asarray(demo.graph.nodes)).add_prefix("word_")
    edges = pd.DataFrame({"source": demo.graph.senders, "target": demo.graph.receivers})
    (folder / "my-graph").mkdir()
    nodes.to_csv(folder / "my-graph" / "nodes.csv", index_label="id")
    edges.to_csv(folder / "my-graph" / "edges.csv", index=False)
    _write_accounts(folder, "account" if "--id-column account" in commands else "id")
    _write_ratings(folder)


def _write_accounts(folder: Path, id_column: str) -> None:
    """A small graph under both of its names, and another system's scores for most of its nodes."""
    rng, is_fraud = np.random.default_rng(0), np.arange(200) % 2
    nodes = pd.DataFrame(rng.normal(is_fraud[:, None], size=(200, 3))).add_prefix("amount_")
    status, sources = np.where(is_fraud, "fraud", "honest"), rng.integers(200, size=600)
    targets = (sources + 2 * rng.integers(1, 100, 600)) % 200
    edges = pd.DataFrame({"source": sources, "target": targets})
    nodes.assign(label=status).to_csv(folder / "nodes.csv", index_label="id")
    nodes.assign(status=status).to_csv(folder / "accounts.csv", index_label=id_column)
    for name in ("edges.csv", "payments.csv"):
        edges.to_csv(folder / name, index=False)
    edges.to_parquet(folder / "payments.parquet")
    fraud = 0.1 + 0.8 * is_fraud[:180]
    scores = pd.DataFrame({"fraud": fraud, "honest": 1 - fraud})
    scores.to_csv(folder / "scores.csv", index_label=id_column)


def _write_ratings(folder: Path) -> None:
    """Users who rate the films of their own taste, and stored vectors for most of both."""
    rng, ids = np.random.default_rng(0), np.arange(60)
    tastes = np.eye(3)[ids % 3]
    for kind in ("user", "movie"):
        table = pd.DataFrame(rng.normal(tastes, 0.5)).add_prefix(f"{kind}_trait_")
        table.to_csv(folder / f"{kind}s.csv", index_label=f"{kind}_id")
        vectors = pd.DataFrame({f"{kind}_id": ids, "vector": list(rng.normal(tastes, 0.1))})
        vectors[:54].to_parquet(folder / f"{kind}-vectors.parquet")
    users, movies = np.nonzero(rng.random((60, 60)) < 0.3 * tastes @ tastes.T)
    pd.DataFrame({"user_id": users, "movie_id": movies}).to_csv(folder / "ratings.csv", index=False)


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
            for command in ("run", "predict", "extend")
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
