"""One of two processes on loopback: `python -m tests.training.two_hosts PORT ID FOLDER`."""

import pickle
import sys
from pathlib import Path

import jax

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.models import GCN
from tests import toy

# One layer, since compiling takes all the time.
MODEL = GCN((), toy.CLASSES, input_dropout=0.2)
OPTIONS = {"max_epochs": 30, "patience": 4, "learning_rate": 0.05}
SAMPLING = jf.NeighborSampling((2,), batch_size=7)


def train(key, **options):
    params, history = jf.train(MODEL, *toy.problem(), key=key, **OPTIONS | options)
    return jax.device_get((params, history.epochs, history["loss"][..., :4]))


def seeds(**options):
    return train(jax.random.split(jax.random.key(0), 3), **options)


def batches(**options):
    return train(jax.random.key(0), batching=SAMPLING, **options)


def parts(devices=None):
    graph = toy.problem().graph
    graph = graph if devices is None else jf.partition(graph, devices)
    params = jf.replicate(toy.random_params(MODEL), devices)
    fitted, _ = jf.fit_filler(MODEL, params, graph, iterations=1)
    return jax.device_get((fitted, predict(MODEL, fitted, graph)))


def main(port, process, folder):
    jf.join_hosts(f"127.0.0.1:{port}", num_processes=2, process_id=int(process))
    devices = jax.devices()
    assert [device.process_index for device in devices] == [0, 1]
    # A folder for each, as on hosts that share no disk.
    checkpoint = jf.Checkpoints(Path(folder) / process, every_seconds=0)

    def interrupt(progress):
        raise KeyboardInterrupt

    try:
        seeds(devices=devices, checkpoint=checkpoint, progress=interrupt)
    except KeyboardInterrupt:
        reports = []
    results = {
        "seeds": seeds(devices=devices, checkpoint=checkpoint, progress=reports.append),
        "batches": batches(devices=devices),
        "parts": parts(devices),
        "resumed at": reports[0].epoch,
    }
    (Path(folder) / f"{process}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
