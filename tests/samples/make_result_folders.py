"""`python make_result_folders.py VERSION [NAME ...]` writes folders that were cut off in seed 1.

Run it from this folder, once for each new format, with that format's package on the path. The
samples of a released format are never made again. Beside each folder lies the `results.csv` of the
same command left undisturbed. For `dated`, that whole folder is kept as `result-folder-VERSION`,
beside the predictions of its model to deploy.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

from jax_filler import Checkpoints, predict, run

SMALL = ["--hidden", "2", "--seeds", "2", "--max-epochs", "8", "--levels", "0,1", "--devices", "1"]
TABLES = ["--nodes", "accounts/nodes.csv", "--edges", "accounts/edges.csv"]
DATED = ["--nodes", "years/nodes.csv", "--edges", "years/edges.csv"]
# Each sample's flags, and the first format that had them.
COMMANDS = {
    "demo": (SMALL, 1),
    "tables": ([*SMALL, *TABLES], 2),
    "folder": ([*SMALL, "--dataset", "ratings", "--methods", "filler"], 2),
    "years": ([*SMALL, "--dataset", "years/papers.npz", "--methods", "auto"], 3),
    "dated": ([*SMALL, *DATED, "--time-column", "year", "--methods", "auto"], 3),
}


def write_accounts(folder):
    """400 accounts, of which a fifth are frauds that spend more and mostly pay each other."""
    rng = np.random.default_rng(0)
    is_fraud = np.arange(400) % 5 == 0
    amounts, plans = rng.lognormal(8 + is_fraud, 0.6), rng.choice(["free", "paid"], 400)
    rows = zip(np.where(is_fraud, "fraud", "fine"), amounts, plans, strict=True)
    lines = [f"a{i},{label},{amount:.0f},{plan}\n" for i, (label, amount, plan) in enumerate(rows)]
    sources = rng.integers(400, size=800)
    targets = (sources + 5 * rng.integers(1, 80, 800) + (rng.random(800) < 0.2)) % 400
    pairs = [f"a{source},a{target}\n" for source, target in zip(sources, targets, strict=True)]
    folder.mkdir()
    (folder / "nodes.csv").write_text("id,label,amount,plan\n" + "".join(lines))
    (folder / "edges.csv").write_text("source,target\n" + "".join(pairs))


def write_ratings(folder):
    """Labels of -1, 0 and 1, and features whose sizes are far apart."""
    rng, labels = np.random.default_rng(0), np.arange(90) % 3 - 1
    rows = enumerate(zip(labels, rng.normal(labels), rng.normal(9000, 2000, 90), strict=True))
    lines = [f"{i},{label},{small:.2f},{large:.0f}\n" for i, (label, small, large) in rows]
    folder.mkdir()
    (folder / "nodes.csv").write_text("id,label,small,large\n" + "".join(lines))
    pairs = [f"{i},{(i + 3) % 90}\n" for i in range(90)]
    (folder / "edges.csv").write_text("source,target\n" + "".join(pairs))


def write_years(folder):
    """200 papers of ten years, as tables and as an `.npz` whose masks follow the years."""
    rng, labels, years = np.random.default_rng(0), np.arange(200) % 2, 2000 + np.arange(200) // 20
    x = rng.normal(labels[:, None], size=(200, 2)).round(2)
    sources = rng.integers(200, size=400)
    targets = (sources + 2 * rng.integers(1, 100, 400)) % 200
    cited = np.maximum(years[sources], years[targets]) + (np.arange(400) % 10 == 0)
    folder.mkdir()
    nodes = pd.DataFrame({"label": labels, "year": years, "a": x[:, 0], "b": x[:, 1]})
    nodes.to_csv(folder / "nodes.csv", index_label="id")
    edges = pd.DataFrame({"source": sources, "target": targets, "year": cited})
    edges.to_csv(folder / "edges.csv", index=False)
    parts = np.digitize(years, (2006, 2008))
    masks = {f"{name}_mask": parts == part for part, name in enumerate(("train", "val", "test"))}
    arrays = {"x": x, "y": labels, "edge_index": [sources, targets]}
    np.savez_compressed(folder / "papers.npz", **arrays, **masks, node_time=years, edge_time=cited)


def cut_off_in_seed_1(flags, out):
    save = Checkpoints.save

    def save_and_stop(self, *arguments):
        save(self, *arguments)
        if (out / "seeds" / "0.json").exists():
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop):
        run.main([*flags, "--parallel-seeds", "1", "--checkpoint-seconds", "0", "--out", str(out)])
    for marker in out.rglob("commit_success.txt"):
        marker.write_text("Committed.\n")  # in place of this machine's path


def keep_finished(folder, name):
    shutil.copytree(folder, name, ignore=shutil.ignore_patterns("*.png"))
    model = f"{name}/models/deploy.safetensors"
    predict.main([*DATED, "--model", model, "--write=probabilities", "--out", f"{name}.csv"])


if __name__ == "__main__":
    version = int(sys.argv[1])
    writers = {"accounts": write_accounts, "ratings": write_ratings, "years": write_years}
    for folder, write in writers.items():
        if not Path(folder).exists():
            write(Path(folder))
    for name in sys.argv[2:] or COMMANDS:
        flags, since = COMMANDS[name]
        if version >= since and not (out := Path(f"unfinished-{name}-{version}")).exists():
            cut_off_in_seed_1(flags, out)
            with tempfile.TemporaryDirectory() as whole:
                run.main([*flags, "--out", whole])
                shutil.copy(Path(whole, "results.csv"), out.with_suffix(".csv"))
                if name == "dated":
                    keep_finished(whole, f"result-folder-{version}")
