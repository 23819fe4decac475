"""`python -m benchmarks.precision`: each method's score under an accelerator's rounding.

A model is trained once. Each repair is then fitted and scored on new nodes in each arithmetic, as
`benchmarks.like_device` emulates it on a CPU: bfloat16 goes with a TPU's `eigh`. It goes on where
it stopped.
"""

import argparse
import contextlib
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_filler as jf
from benchmarks.like_device import rounded, tpu_linalg
from jax_filler.core import predict
from jax_filler.methods.registry import METHODS

DATASETS = {
    "Tolokers": ("tolokers.npz", partial(jf.models.GCN, (256, 256))),
    "Cora": ("cora", partial(jf.models.SAGE, (64,))),
    "Photo": ("photo", partial(jf.models.SAGE, (64,))),
    "The arxiv titles": ("arxiv_titles.npz", partial(jf.models.GCN, (128,))),
}
ROWS = ("base", "filler", "filler-local", "backfill", "buffer", "harden")
ARITHMETICS = ("float32", "tf32", "bfloat16")
_EPOCHS, _BUFFER_EPOCHS = 60, 10


@contextlib.contextmanager
def arithmetic(name: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if name != "float32":
            stack.enter_context(rounded(name))
        if name == "bfloat16":
            stack.enter_context(tpu_linalg())
        yield


def repaired(row: str, job: jf.Job) -> Any:
    if row == "base":
        return job.params
    if row == "harden":
        return jf.harden(job.model, job.params, job.graph, job.labels, job.split)[0]
    options = {"max_epochs": _BUFFER_EPOCHS} if METHODS[row].trains else {}
    return METHODS[row].fit(job, **options).params


def measure(dataset: str, data_dir: Path) -> dict[str, dict[str, list[float]]]:
    """By arithmetic and row: new nodes' scores at each level, and then without any edges."""
    source, architecture = DATASETS[dataset]
    data, key = (
        jf.datasets.load(data_dir / source if "." in source else source, data_dir=data_dir),
        jax.random.key(0),
    )
    model, graph = architecture(data.num_classes), jf.prepare(data.graph)
    stage = jf.stage("new-nodes", graph, data.split.test, key=key)
    problem = stage.training_graph, data.labels, data.split
    params, history = jf.train(model, *problem, key=key, max_epochs=_EPOCHS)
    job = jf.Job(model, params, problem[0], history.task, key, "new-nodes", *problem[1:])
    found = {}
    for name in ARITHMETICS:
        with arithmetic(name):
            models = {row: partial(predict, model, repaired(row, job)) for row in ROWS}
            score = partial(jf.evaluate, models, graph, *problem[1:], key=key, prepared=True)
            tables = score(scenario=stage), score(scenario="removal", levels=[1.0])
        found[name] = {row: [100 * x for table in tables for x in table[row]] for row in ROWS}
    return found


def table(results: dict[str, Any]) -> str:
    """The largest change of any of a row's scores, under TF32 / bfloat16."""
    lines = [f"| | {' | '.join(f'`{row}`' for row in ROWS)} |", "|---" + "|--:" * len(ROWS) + "|"]
    for dataset, found in results.items():
        exact, *others = (np.array([found[name][row] for row in ROWS]) for name in ARITHMETICS)
        changes = np.transpose([abs(other - exact).max(axis=1) for other in others])
        lines.append(f"| {dataset} | {' | '.join(f'{a:.2f} / {b:.2f}' for a, b in changes)} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True, metavar="DIR")
    parser.add_argument("--out", type=Path, default=Path("runs/precision.json"), metavar="FILE")
    parser.add_argument("--only", nargs="*", default=DATASETS, choices=DATASETS)
    arguments = parser.parse_args()
    results = json.loads(arguments.out.read_text()) if arguments.out.exists() else {}
    for dataset in (name for name in arguments.only if name not in results):
        results[dataset] = measure(dataset, arguments.data_dir)
        arguments.out.parent.mkdir(parents=True, exist_ok=True)
        arguments.out.write_text(json.dumps(results))
    print(table(results))


if __name__ == "__main__":
    main()
