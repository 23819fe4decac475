"""One of two processes on loopback: `python -m tests.partition.host PORT ID FOLDER [wait]`."""

import pickle
import sys
from pathlib import Path

import jax

import jax_filler as jf
from jax_filler.models import SAGE
from jax_filler.training import chunks

MODEL = SAGE((), 3, input_dropout=0.2)


def results(graph, **options):
    from tests.partition.cases import LABELS, SPLIT  # it starts JAX, which must join hosts first

    key, problem = jax.random.key(0), (graph, LABELS, SPLIT)
    params, history = jf.train(MODEL, *problem, key=key, max_epochs=8, **options)
    hardened, report = jf.harden(MODEL, params, *problem, expect="removal")
    outputs = MODEL.apply(hardened, jf.drop_edges(graph, 0.5, key=key))
    return jax.device_get((history["loss"], report.candidates, outputs))


def main(port, process, folder, waits=False):
    jf.join_hosts(f"127.0.0.1:{port}", num_processes=2, process_id=int(process))
    own, epochs = Path(folder) / process, []
    chunks.next_chunk = lambda seconds: 1

    def progress(report):
        epochs.append(report.epoch)
        if waits and report.epoch == 3:
            print("ready", flush=True)
            sys.stdin.readline()

    checkpoint = jf.Checkpoints(own / "checkpoints", every_seconds=0)
    found = results(jf.load_parts(own, jax.devices()), checkpoint=checkpoint, progress=progress)
    (own / "results.pickle").write_bytes(pickle.dumps((epochs[0], found)))


if __name__ == "__main__":
    main(*sys.argv[1:])
