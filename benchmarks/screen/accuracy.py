"""One seed of SAGE under wrong edges: unrepaired, with the screen, and with a rival."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from scipy.special import softmax

import jax_filler as jf
from jax_filler.core import Params, predict
from jax_filler.evaluation.scenarios import LEVELS, WRONG_EDGES
from jax_filler.experiment.keys import seed_key
from jax_filler.experiment.presets import resolve
from jax_filler.experiment.setup import Setup, Trial
from jax_filler.heads.masks import nodes_owning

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
    """Scores by kind of wrong edge, row and level. In `new-nodes` they come with the new nodes."""
    model, head, key = setup.model, setup.head, seed_key(trial.seed, "shift")
    is_new = trial.stage.name == "new-nodes"
    whole = trial.stage.graph_at(0.0) if is_new else trial.seen.graph
    expect = ["noise", "new-nodes"] if is_new else "noise"
    auto, report = jf.harden(model, base, *trial.seen, expect=expect, metric=head.metric.name)
    screened, fit = jf.fit_screen(model, base, trial.seen.graph)
    rows = {"base": base, "screen": screened, "auto": auto}
    scored = np.asarray(trial.split.test) & trial.stage.scored[head.nodes_of(setup.labels)[:, 0]]
    targets, scored = head.targets(setup.labels, scored, setup.graph), np.flatnonzero(scored)

    def score(outputs: Any) -> float:
        return 100 * head.measure(outputs, targets, scored)

    def noise(kind: str, nodes: np.ndarray) -> Callable[[float], jf.Graph]:
        classes = np.argmax(predict(model, base, whole), 1) if kind == "aimed" else None
        return jf.stage("noise", whole, nodes, key=key, wrong_edges=kind, classes=classes).graph_at

    record: Record = {"chosen": report.chosen, "separation": fit.separation}
    for kind in WRONG_EDGES if with_rivals else ["random"]:
        graph_at, found = noise(kind, trial.stage.scored), {}
        for level in LEVELS["noise"] if kind == "random" else RIVAL_LEVELS:
            graph = graph_at(level)
            cells = {name: score(predict(model, params, graph)) for name, params in rows.items()}
            suspects = jf.suspect_edges(screened, graph)
            cells["share"] = 100 * suspects.share
            cells["dropped"] = 100 * suspects.is_dropped.sum() / np.count_nonzero(graph.links)
            found[str(level)] = cells
        record[kind] = found
    if with_rivals:
        rival = _Similarity(setup, trial, base, screened, whole)
        nodes = nodes_owning(head, setup.labels, trial.split.validation, whole.num_nodes)
        for kind in WRONG_EDGES:
            graph_at = noise(kind, trial.stage.scored)
            validated_at = noise(kind, nodes) if kind == "aimed" else graph_at
            for level in RIVAL_LEVELS:
                outputs = rival.tuned(validated_at(level), graph_at(level))
                record[kind][str(level)] |= {name: score(rows) for name, rows in outputs.items()}
    return record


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
