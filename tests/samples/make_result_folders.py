"""`python make_result_folders.py VERSION` writes result folders that were cut off in seed 1.

Run it from this folder, once for each new format, with that format's package on the path. The
samples of a released format are never made again. Beside each folder lies the `results.csv` of the
same command left undisturbed.
"""

import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from jax_filler import Checkpoints, run

SMALL = ["--hidden", "2", "--seeds", "2", "--max-epochs", "8", "--levels", "0,1", "--devices", "1"]
TABLES = ["--nodes", "accounts/nodes.csv", "--edges", "accounts/edges.csv"]
# Each sample's flags, and the first format that had them.
COMMANDS = {
    "demo": (SMALL, 1),
    "tables": ([*SMALL, *TABLES], 2),
    "folder": ([*SMALL, "--dataset", "ratings", "--methods", "filler"], 2),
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


if __name__ == "__main__":
    version = int(sys.argv[1])
    for folder, write in {Path("accounts"): write_accounts, Path("ratings"): write_ratings}.items():
        if not folder.exists():
            write(folder)
    for name, (flags, since) in COMMANDS.items():
        if version >= since and not (out := Path(f"unfinished-{name}-{version}")).exists():
            cut_off_in_seed_1(flags, out)
            with tempfile.TemporaryDirectory() as whole:
                run.main([*flags, "--out", whole])
                shutil.copy(Path(whole, "results.csv"), out.with_suffix(".csv"))
