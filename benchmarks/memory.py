"""Peak memory of a short run on a dataset, beside what the command's check expects.

    python benchmarks/memory.py DATASET MODEL [--neighbor] [--buffer]

The model has three layers of width 256. It trains for one epoch, and FILLER fits one iteration.
"""

import argparse
import resource
import sys

import jax

import jax_filler as jf
from jax_filler.training import memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("model", choices=jf.models.ARCHITECTURES)
    parser.add_argument("--neighbor", action="store_true", help="train on sampled batches")
    parser.add_argument("--buffer", action="store_true", help="train a buffer too")
    options = parser.parse_args()

    data = jf.datasets.load(options.dataset)
    graph = jf.prepare(data.graph)
    model = jf.models.ARCHITECTURES[options.model](hidden=(256, 256), num_classes=data.num_classes)
    batching, key = jf.NeighborSampling() if options.neighbor else None, jax.random.key(0)
    task = graph, data.labels, data.split
    with memory.guarded() as expected:
        params, _ = jf.train(model, *task, key=key, batching=batching, max_epochs=1)
        if options.buffer:
            jf.fit_buffer(model, params, *task, key=key, batching=batching, max_epochs=1)
        jf.fit_filler(
            jf.in_blocks(model, graph) if batching else model, params, graph, iterations=1
        )

    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    print(f"Peak {peak / 1e9:.2f} GB, expected {max(expected) / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
