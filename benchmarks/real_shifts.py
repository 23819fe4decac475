"""`python -m benchmarks.real_shifts`: `harden` beside four rivals, on nodes as they really arrived.

Each graph is split by its papers' years. A rival trains on the training labels, and its settings
are chosen on the validation nodes, which are scored as they arrived too. The script runs on the
datasets that are present, and goes on where it stopped.
"""

import argparse
import dataclasses
import fnmatch
import functools
import itertools
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax
from sklearn.ensemble import HistGradientBoostingClassifier

import jax_filler as jf
from benchmarks.pages import update_docs
from jax_filler.cli.console import run_command
from jax_filler.core import Model, Params, predict
from jax_filler.evaluation.scenarios import as_arrived
from jax_filler.graph import past_only
from jax_filler.support.files import writing
from jax_filler.training import LoopOptions

# Each file's name, and its array of times.
DATASETS = {"pubmed_years": "node_time", "arxiv_part_years": "node_time", "arxiv_titles": "year"}
ARCHITECTURES, SEEDS = ("sage", "gcn"), range(3)
TRAINING = LoopOptions(max_epochs=200, weight_decay=1e-4)
HIDDEN, MLP_HIDDEN, MOST_TREES = (64,), (256,), 150
DROP_RATES = (0.2, 0.5, 0.8)
# In a blend, the features' model gets the weight k / (k + degree), or one share for all nodes.
HALF_DEGREES = (0, 0.1, 0.3, 1, 2, 3, 5, 10, 30, 100, 1e6)
SHARES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
PARTS = ("base", "rivals", "harden")
RIVALS = {"dropedge": "DropEdge", "mlp": "MLP blend", "trees": "Trees blend", "glnn": "GLNN"}

Record = dict[str, float | str]
Results = Mapping[str, Sequence[Record]]


class Period(NamedTuple):
    """The validation or the test nodes, on the graph that they found.

    `rows` has the place of each of its nodes in the whole graph.
    """

    graph: jf.Graph
    labels: np.ndarray
    scored: np.ndarray
    rows: np.ndarray

    def probabilities(self, model: Model, params: Params) -> np.ndarray:
        return softmax(np.asarray(predict(model, params, self.graph)), axis=1)

    def accuracy(self, probabilities: np.ndarray) -> float:
        return 100 * float(np.mean((probabilities.argmax(axis=1) == self.labels)[self.scored]))


class Problem:
    """One dataset, with the models of its features alone, which both architectures share."""

    def __init__(self, path: Path, time_array: str, out: Path) -> None:
        self.data, self.out = jf.datasets.load(path, time=time_array), out / path.stem
        graph, labels, split = jf.prepare(self.data.graph), self.data.labels, self.data.split
        self.seen = past, past_labels, past_split = past_only(graph, labels, split)
        rows, is_later = np.arange(len(labels)), self.data.arrival > 0
        validation, test = (
            as_arrived(whole, new, key=jax.random.key(0)).graph_at(0.0)
            for whole, new in ((past, past_split.validation), (graph, is_later))
        )
        self.validation = Period(validation, past_labels, past_split.validation, rows[~is_later])
        self.test = Period(test, labels, split.test, rows)
        self.mlp = jf.models.MLP(MLP_HIDDEN, self.data.num_classes)

    def by_mlp(self, seed: int) -> np.ndarray:
        """The probabilities of all nodes."""
        if not (path := self.out / f"mlp-{seed}.npy").exists():
            params, _ = jf.train(self.mlp, *self.seen, key=jax.random.key(seed), **TRAINING)
            _save_array(path, self.test.probabilities(self.mlp, params))
        return np.load(path)

    def by_trees(self) -> np.ndarray:
        """As `by_mlp`, but for all seeds, with the number of trees that validates best."""
        if (path := self.out / "trees.npy").exists():
            return np.load(path)
        features, labels = np.asarray(self.data.graph.nodes), self.data.labels
        train, validation, _ = self.data.split
        # Without the penalty, rare classes make the boosting diverge.
        trees = HistGradientBoostingClassifier(
            max_iter=MOST_TREES,
            l2_regularization=1.0,
            max_features=0.3,
            early_stopping=False,
            random_state=0,
        ).fit(features[train], labels[train])
        stages = trees.staged_predict(features[validation])
        best = int(np.argmax([np.mean(classes == labels[validation]) for classes in stages]))
        probabilities = np.zeros((len(labels), self.data.num_classes), np.float32)
        stages = trees.staged_predict_proba(features)
        probabilities[:, trees.classes_] = next(itertools.islice(stages, best, None))
        _save_array(path, probabilities)
        return probabilities


@dataclasses.dataclass
class Run:
    """One architecture and seed. Its methods `base`, `rivals` and `harden` each give a record."""

    problem: Problem
    architecture: str
    seed: int

    def __post_init__(self) -> None:
        kind = jf.models.ARCHITECTURES[self.architecture]
        self.model = kind(hidden=HIDDEN, num_classes=self.problem.data.num_classes)
        self.key = jax.random.key(self.seed)
        self.folder = self.problem.out / f"{self.architecture}-{self.seed}"

    @functools.cached_property
    def params(self) -> Params:
        return jf.load(self.folder / "base.safetensors").params

    def base(self) -> Record:
        start = time.perf_counter()
        params, _ = jf.train(self.model, *self.problem.seen, key=self.key, **TRAINING)
        jax.block_until_ready(params)
        seconds = time.perf_counter() - start
        jf.save(self.folder / "base.safetensors", params, model=self.model)
        return {"base": self._tested(self.model, params), "training_seconds": seconds}

    def harden(self) -> Record:
        params, start = self.params, time.perf_counter()
        params, report = jf.harden(self.model, params, *self.problem.seen, key=self.key)
        jax.block_until_ready(params)
        seconds, estimate = time.perf_counter() - start, report.by_level[0.0]
        return {
            "harden": self._tested(self.model, params),
            "harden_seconds": seconds,
            "reported": 100 * float(estimate.after),
            "margin": 100 * float(estimate.margin),
        }

    def rivals(self) -> Record:
        problem = self.problem
        student, _ = jf.baselines.train_glnn(
            self.model, self.params, *problem.seen, student=problem.mlp, key=self.key, **TRAINING
        )
        return {
            "glnn": self._tested(problem.mlp, student),
            **self._dropedge(),
            **self._blend("mlp", problem.by_mlp(self.seed)),
            **self._blend("trees", problem.by_trees()),
        }

    def _dropedge(self) -> Record:
        """The first seed chooses the rate for all."""
        first = _read(self.folder.with_name(f"{self.architecture}-0"))
        rates = [float(first["dropedge_rate"])] if self.seed else DROP_RATES
        train = functools.partial(jf.baselines.train_dropedge, self.model, *self.problem.seen)
        fits = {rate: train(key=self.key, rate=rate, **TRAINING)[0] for rate in rates}
        period = self.problem.validation
        best = max(fits, key=lambda r: period.accuracy(period.probabilities(self.model, fits[r])))
        return {"dropedge": self._tested(self.model, fits[best]), "dropedge_rate": best}

    def _blend(self, name: str, by_features: np.ndarray) -> Record:
        def scores(period: Period) -> dict[str, float]:
            by_graph, own = period.probabilities(self.model, self.params), by_features[period.rows]
            degree = np.asarray(period.graph.degree)[:, None]
            weights = {f"k = {k:g}": k / np.maximum(k + degree, 1e-9) for k in HALF_DEGREES}
            weights |= {f"share {share:g}": share for share in SHARES}
            return {
                setting: period.accuracy(weight * own + (1 - weight) * by_graph)
                for setting, weight in weights.items()
            }

        validated = scores(self.problem.validation)
        best = max(validated, key=validated.__getitem__)
        return {name: scores(self.problem.test)[best], f"{name}_weight": best}

    def _tested(self, model: Model, params: Params) -> float:
        return self.problem.test.accuracy(self.problem.test.probabilities(model, params))


def _save_array(path: Path, values: np.ndarray) -> None:
    with writing(path) as partial, partial.open("wb") as file:
        np.save(file, values)


def _read(folder: Path) -> Record:
    parts = (json.loads(path.read_text("utf-8")) for path in folder.glob("*.json"))
    return {name: value for part in parts for name, value in part.items()}


def measure(dataset: str, architectures: Sequence[str], arguments: argparse.Namespace) -> None:
    if not (path := arguments.data_dir / f"{dataset}.npz").exists():
        print(f"Not run, for want of {path}.", file=sys.stderr)
        return
    problem = Problem(path, DATASETS[dataset], arguments.out)
    for architecture, seed in itertools.product(architectures, SEEDS):
        run = Run(problem, architecture, seed)
        run.folder.mkdir(parents=True, exist_ok=True)
        for part in PARTS:
            file = run.folder / f"{part}.json"
            if part != arguments.skip and (part == arguments.redo or not file.exists()):
                text = json.dumps(getattr(run, part)())
                with writing(file) as partial:
                    partial.write_text(text + "\n", "utf-8")
                print(dataset, architecture, seed, text, file=sys.stderr, flush=True)
    jax.clear_caches()


def _mean(records: Sequence[Record], name: str) -> float:
    """NaN unless every seed has it."""
    return float(np.mean([record.get(name, np.nan) for record in records]))


def _shown(value: float, form: str = ".1f") -> str:
    return "" if np.isnan(value) else format(value, form)


def _lead(records: Sequence[Record], name: str) -> float:
    """Over the rival with the best mean test score, which no user could have known."""
    return _mean(records, name) - np.max([_mean(records, rival) for rival in RIVALS])


def table(results: Results) -> str:
    titles = ["Base", *RIVALS.values(), "`harden`", "Over the best rival"]
    lines = [f"| | {' | '.join(titles)} |", "|---" + "|--:" * len(titles) + "|"]
    for row, records in results.items():
        cells = [_shown(_mean(records, name)) for name in ("base", *RIVALS, "harden")]
        cells.append(_shown(_lead(records, "harden"), "+z.1f"))
        lines.append(f"| {row} | {' | '.join(cells)} |")
    return "\n".join(lines)


def summary(results: Results) -> Iterator[str]:
    for name, title in (RIVALS | {"harden": "harden"}).items():
        if rows := [records for records in results.values() if not np.isnan(_mean(records, name))]:
            gain = np.mean([_mean(records, name) - _mean(records, "base") for records in rows])
            leads = " / ".join(_shown(_lead(records, name), "+z.1f") or "?" for records in rows)
            yield f"{title}: {gain:+.2f} over the base on average; over the best rival {leads}"
    hardened = [record for records in results.values() for record in records if "harden" in record]
    inside = sum(abs(run["harden"] - run["reported"]) <= run["margin"] for run in hardened)
    if hardened:
        seconds = (_mean(hardened, f"{name}_seconds") for name in ("harden", "training"))
        yield "On average harden took {:.1f} s, and training {:.1f} s.".format(*seconds)
        yield f"The test score lies within the report's range in {inside} of {len(hardened)} runs."


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.real_shifts", description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, required=True, metavar="DIR")
    add("--out", type=Path, default=Path("runs/real-shifts"), metavar="DIR")
    add("--only", default="*", metavar="PATTERN", help="such as 'pubmed*-sage'; '' runs nothing")
    add("--skip", choices=PARTS[1:], help="leave this part for later")
    add("--redo", choices=PARTS, help="measure this part again, and keep the others")
    add("--update-docs", action="store_true", help="also write the table into docs/")
    arguments, results = parser.parse_args(), {}
    for dataset in DATASETS:
        wanted = [a for a in ARCHITECTURES if fnmatch.fnmatch(f"{dataset}-{a}", arguments.only)]
        if wanted:
            measure(dataset, wanted, arguments)
        for architecture in ARCHITECTURES:
            records = [_read(arguments.out / dataset / f"{architecture}-{seed}") for seed in SEEDS]
            if all(records):
                results[f"{dataset} {architecture.upper()}"] = records
    if results:
        print(table(results), "\n".join(summary(results)), sep="\n\n")
    if results and arguments.update_docs:
        update_docs({"real-shifts": table(results)})


if __name__ == "__main__":
    sys.exit(run_command(main))
