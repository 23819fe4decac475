"""`python -m benchmarks.deployment --data-dir DIR`: is the model that the command names any good?

Each dataset becomes two CSV files, and the command gets no flags but those that describe them. Some
labels are kept from it altogether. The named model predicts those through `jax_filler.predict`, and
scikit-learn scores it beside a logistic regression on all the labels that the command had.
"""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.model_selection import GridSearchCV

from jax_filler.cli import predict
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.command import run_experiment
from jax_filler.cli.experiment.flags import build_parser
from jax_filler.cli.experiment.results import accuracies


def node_table(features: np.ndarray, labels: np.ndarray, **columns: np.ndarray) -> pd.DataFrame:
    named = {f"x{position}": column for position, column in enumerate(features.T)}
    classes = [f"class {label:02}" for label in labels]
    return pd.DataFrame({"id": range(len(labels)), "label": classes, **columns, **named})


def write(folder: Path, name: str, nodes: pd.DataFrame, edges: np.ndarray) -> list[str]:
    """The nodes, and the edges among them. Returns the flags that name the two files."""
    paths = [folder / f"{name}-{part}.csv" for part in ("nodes", "edges")]
    nodes.to_csv(paths[0], index=False)
    among = edges[np.isin(edges, nodes["id"]).all(axis=1)]
    pd.DataFrame(among, columns=["source", "target"]).to_csv(paths[1], index=False)
    return ["--nodes", str(paths[0]), "--edges", str(paths[1])]


def named_model(
    folder: Path, known: Sequence[str], later: Sequence[str], form: str
) -> tuple[float, pd.DataFrame]:
    """`auto`'s test score in the command's table, and the named model's predictions by id."""
    with contextlib.redirect_stdout(sys.stderr):
        _, results = run_experiment(build_parser().parse_args([*known, "--out", f"{folder}/run"]))
        model, out = f"{folder}/run/models/deploy.safetensors", f"{folder}/predictions.csv"
        predict.main(["--model", model, *later, "--write", form, "--out", out])
    return accuracies(results, "auto")[:, 0].mean(), pd.read_csv(out, index_col="id")


def logistic_regression(nodes: pd.DataFrame, metric: str) -> GridSearchCV:
    """Its penalty is chosen by cross-validation on these nodes."""
    model = GridSearchCV(
        LogisticRegression(max_iter=1000), {"C": [0.001, 0.01, 0.1, 1]}, cv=3, scoring=metric
    )
    common = nodes.groupby("label").filter(lambda rows: len(rows) >= 3)
    return model.fit(common.filter(like="x"), common["label"])


def tolokers(data_dir: Path, folder: Path, flags: Sequence[str]) -> tuple[float, float, float]:
    """A random fifth of the workers is in the graph without labels."""
    arrays = np.load(data_dir / "tolokers.npz")
    nodes = node_table(arrays["node_features"], arrays["node_labels"])
    hidden = np.random.default_rng(0).random(len(nodes)) < 0.2
    files = write(folder, "all", nodes.assign(label=nodes["label"].mask(hidden)), arrays["edges"])
    table, shares = named_model(folder, [*files, *flags], files, "probabilities")
    unseen = nodes[hidden]
    ours = shares.loc[unseen["id"], "probability_class 01"]
    linear = logistic_regression(nodes[~hidden], "roc_auc").predict_proba(unseen.filter(like="x"))[
        :, 1
    ]
    return table, *(100 * roc_auc_score(unseen["label"], found) for found in (ours, linear))


def arxiv_titles(
    last_year: int, data_dir: Path, folder: Path, flags: Sequence[str]
) -> tuple[float, float, float]:
    """The papers of the last year, and their citations, are in no file that the command reads."""
    arrays = np.load(data_dir / "arxiv_titles.npz")
    nodes, edges = (
        node_table(np.float32(arrays["x"]), arrays["y"], year=arrays["year"]),
        arrays["edge_index"].T,
    )
    nodes = nodes[nodes["year"] <= last_year]
    is_last = nodes["year"] == last_year
    known = [*write(folder, "known", nodes[~is_last], edges), "--time-column", "year", *flags]
    later = write(folder, "later", nodes.drop(columns="label"), edges)
    table, classes = named_model(folder, known, later, "labels")
    unseen = nodes[is_last]
    ours = classes.loc[unseen["id"]].iloc[:, 0]
    linear = logistic_regression(nodes[~is_last], "accuracy").predict(unseen.filter(like="x"))
    return table, *(100 * accuracy_score(unseen["label"], found) for found in (ours, linear))


CASES: dict[str, tuple[str, Callable[..., tuple[float, float, float]]]] = {
    "tolokers": ("Tolokers, ROC-AUC on a fifth of the nodes", tolokers),
    "titles-2022": ("The arxiv titles by time, accuracy in 2022", partial(arxiv_titles, 2022)),
    "titles-2023": ("The arxiv titles by time, accuracy in 2023", partial(arxiv_titles, 2023)),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployment", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--only", choices=CASES, help="one case, for which no page is updated")
    arguments, flags = parser.parse_known_args()  # the rest go to the command, such as --seeds 1
    lines = ["| | `auto` in the run's table | The named model | Logistic regression |"]
    lines.append("|---|--:|--:|--:|")
    for title, case in [CASES[arguments.only]] if arguments.only else CASES.values():
        with tempfile.TemporaryDirectory() as folder:
            scores = case(arguments.data_dir, Path(folder), flags)
        lines.append(f"| {title} | {' | '.join(f'{score:.1f}' for score in scores)} |")
    print("\n".join(lines))


if __name__ == "__main__":
    sys.exit(run_command(main))
