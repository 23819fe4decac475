"""One seed of SAGE under wrong edges: unrepaired, with the screen, and with a rival."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import softmax

import jax_filler as jf
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.setup import Setup, Trial, seed_key
from jax_filler.core import Params, predict
from jax_filler.evaluation.scenarios import LEVELS, WRONG_EDGES

MOST_EPOCHS = 300
RIVAL_LEVELS = (0.25, 1.0)
_SHARES_DROPPED = (0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8)
_BACKFILL_STRENGTHS = (0, 1, 3, 10)

Record = dict[str, Any]


def set_up(source: str, data_dir: Path, scenario: str, **flags: Any) -> Setup:
    """Under the FILLER paper's protocol. A `source` with a dot lies in `data_dir`."""
    source = str(data_dir / source) if "." in source else source
    data = jf.datasets.load(source, data_dir=data_dir, task=flags.get("task"))
    given = {"dataset": source, "model": "sage", "protocol": "filler", "scenario": scenario}
    return Setup(resolve(given | flags, data), data)


def trained(setup: Setup, trial: Trial, path: Path) -> Params:
    if not path.exists():
        options = {
            name: getattr(setup.settings, name) for name in ("learning_rate", "weight_decay")
        }
        options |= {"task": setup.head.name, "metric": setup.head.metric.name}
        key = seed_key(trial.seed, "train")
        params, _ = jf.train(setup.model, *trial.seen, key=key, max_epochs=MOST_EPOCHS, **options)
        jf.save(path, params)
    return jf.load(path).params


def measure(setup: Setup, trial: Trial, base: Params, with_rivals: bool) -> Record:
    """Scores by kind of wrong edge, level and row. In `new-nodes` they come with the new nodes."""
    model, metric, run = setup.model, setup.head.metric.name, _Run(setup, trial, base)
    expect = ["noise", "new-nodes"] if trial.stage.name == "new-nodes" else "noise"
    auto, report = jf.harden(model, base, *trial.seen, expect=expect, metric=metric)
    screened, fit = jf.fit_screen(model, base, trial.seen.graph)
    rows = {"base": base, "screen": screened, "auto": auto}
    rival = _Similarity(setup, trial, base, screened, run.whole) if with_rivals else None
    record: Record = {"chosen": report.chosen, "separation": fit.separation}
    for kind in WRONG_EDGES if rival else ["random"]:
        graph_at, record[kind] = run.noise(kind, trial.stage.scored), {}
        for level in LEVELS["noise"] if kind == "random" else RIVAL_LEVELS:
            graph = graph_at(level)
            cells = {name: run.score(predict(model, given, graph)) for name, given in rows.items()}
            suspects = jf.suspect_edges(screened, graph)
            cells["share"] = 100 * suspects.share
            cells["dropped"] = 100 * suspects.is_dropped.sum() / np.count_nonzero(graph.links)
            if rival and level in RIVAL_LEVELS:
                cells |= run.rival_scores(rival, kind, level, graph)
            record[kind][str(level)] = cells
    return record


class _Run:
    """The wrong edges of one seed, and its scored nodes."""

    def __init__(self, setup: Setup, trial: Trial, base: Params) -> None:
        self._setup, self._trial, self._base, stage = setup, trial, base, trial.stage
        self.whole = stage.graph_at(0.0) if stage.name == "new-nodes" else trial.seen.graph
        owners = setup.head.nodes_of(setup.labels)[:, 0]
        scored = np.asarray(trial.split.test) & stage.scored[owners]
        self._targets = setup.head.targets(setup.labels, scored, setup.graph)
        self._rows = np.flatnonzero(scored)

    def score(self, outputs: Any) -> float:
        return 100 * self._setup.head.measure(outputs, self._targets, self._rows)

    def noise(self, kind: str, nodes: np.ndarray) -> Callable[[float], jf.Graph]:
        options: Any = {"key": seed_key(self._trial.seed, "shift"), "wrong_edges": kind}
        if kind == "aimed":
            options["classes"] = np.argmax(predict(self._setup.model, self._base, self.whole), 1)
        return jf.stage("noise", self.whole, nodes, **options).graph_at

    def rival_scores(
        self, rival: "_Similarity", kind: str, level: float, graph: jf.Graph
    ) -> dict[str, float]:
        validated, nodes = graph, np.asarray(self._trial.split.validation)
        if kind == "aimed":  # as many at each validation node as at each test node
            validated = self.noise(kind, nodes)(level * nodes.sum() / len(self._rows))
        return {name: self.score(rows) for name, rows in rival.tuned(validated, graph).items()}


class _Similarity:
    """Drops the edges whose ends' features have a cosine below a threshold.

    Validation nodes choose that, and whether the features are raw or weighed, for each kind and
    level of wrong edges anew. So it knows more of them than the screen does.
    """

    def __init__(
        self, setup: Setup, trial: Trial, base: Params, backfilled: Params, whole: jf.Graph
    ) -> None:
        self._model, self._base, self._labels = setup.model, base, setup.labels
        self._validation = np.asarray(trial.split.validation)
        self._student = softmax(predict(setup.model, backfilled, whole.without_edges()), axis=1)
        x = whole.features_of(np.arange(whole.num_nodes))
        x = x.toarray() if scipy.sparse.issparse(x) else np.asarray(x)
        if x.min() < 0:
            weighed = (x - x.mean(axis=0)) / x.std(axis=0)
        else:
            weighed = x * np.log((1 + len(x)) / (1 + np.count_nonzero(x, axis=0)), dtype=np.float32)
        self._rows = [
            rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)
            for rows in (x, weighed)
        ]

    def tuned(self, validated: jf.Graph, tested: jf.Graph) -> dict[str, np.ndarray]:
        """Its predictions on `tested`: alone, and with the backfill that validation likes best."""
        scores = {}
        for rule, graph in self._rules(validated):
            for strength, shares in self._blends(graph).items():
                is_right = shares.argmax(axis=1) == self._labels
                scores[*rule, strength] = is_right[self._validation].mean()
        choices = {
            "similarity": max((key for key in scores if not key[2]), key=scores.__getitem__),
            "similarity and backfill": max(scores, key=scores.__getitem__),
        }
        return {
            name: self._blends(_above(tested, self._cosines(form, tested), threshold))[strength]
            for name, (form, threshold, strength) in choices.items()
        }

    def _rules(self, graph: jf.Graph) -> Iterator[tuple[tuple[int, float], jf.Graph]]:
        for form in range(len(self._rows)):
            cosines = self._cosines(form, graph)
            cuts = np.quantile(cosines[np.asarray(graph.links)], _SHARES_DROPPED[1:])
            for threshold in (*[-2.0] * (not form), *np.unique(cuts)):
                yield (form, threshold), _above(graph, cosines, threshold)

    def _cosines(self, form: int, graph: jf.Graph) -> np.ndarray:
        return np.asarray(jf.ops.sddmm(graph.index, self._rows[form], self._rows[form]))

    def _blends(self, graph: jf.Graph) -> dict[float, np.ndarray]:
        shares = softmax(predict(self._model, self._base, graph), axis=1)
        degree = np.asarray(graph.degree)[:, None]
        return {
            k: k * self._student + degree * shares if k else shares for k in _BACKFILL_STRENGTHS
        }


def _above(graph: jf.Graph, cosines: np.ndarray, threshold: float) -> jf.Graph:
    return graph.with_links(np.asarray(graph.links) & (cosines > threshold))
