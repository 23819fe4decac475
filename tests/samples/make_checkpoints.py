"""`python -m tests.samples.make_checkpoints` writes runs that were cut off after one epoch.

Run it once for each new format. The samples of a released format are never made again.
"""

import contextlib
import functools
from pathlib import Path

import jax
import optax

import jax_filler as jf
from jax_filler.checkpoints import FORMAT
from tests import toy

MODEL = jf.models.GCN((), toy.CLASSES)
COMMON = {"max_epochs": 4, "patience": 4}


def train(backend="auto", model=MODEL, **options):
    graph, *rest = toy.problem()
    graph = jf.prepare(graph.to_graphs_tuple(), backend=backend, sparse_features=True)
    return jf.train(model, graph, *rest, key=jax.random.key(0), **COMMON, **options)


def buffer(**options):
    start = MODEL, toy.random_params(MODEL), *toy.problem()
    return jf.fit_buffer(*start, key=jax.random.key(0), **COMMON, **options)


RUNS = {
    "buffer": buffer,
    # As on a TPU, whose layout of the graph was part of the graph's checksum in format 1.
    "bucketed": functools.partial(train, "bucketed", batching=None),
    "sampled": functools.partial(train, batching=jf.NeighborSampling((2,), 8)),
    "optimizer": functools.partial(train, optimizer=optax.sgd(0.1)),
}


def cut_off(progress):
    raise KeyboardInterrupt


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"checkpoints-{FORMAT}")
    folder.mkdir()
    for name, run in RUNS.items():
        with contextlib.suppress(KeyboardInterrupt):
            run(checkpoint=jf.Checkpoints(folder / name, 0), progress=cut_off)
    for marker in folder.rglob("commit_success.txt"):
        marker.write_text("Committed.\n")  # in place of this machine's path
