"""Measures what partitioning a graph saves and costs. It needs the extra `metis`."""

import argparse
import logging

import jax

from benchmarks.accelerators.targets import stay_offline
from benchmarks.partition import arxiv, processes
from jax_filler.graph.partitioning.cutting import has_metis

TABLES = {
    "halos": arxiv.halos,
    "memory": arxiv.memory,
    "time": arxiv.epoch_time,
    "compiled": arxiv.compiled,
    "processes": processes.peaks,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.partition", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=TABLES)
    parser.add_argument("--edges", type=int, default=50_000_000, help="for `processes`")
    parser.add_argument("--outside", type=float, default=0.05, help="the share of random edges")
    options = parser.parse_args()
    if not has_metis():
        parser.error('METIS is missing: pip install "jax-filler[metis]"')
    # A CUDA plugin logs a traceback when it finds no device.
    logging.getLogger("jax._src.xla_bridge").setLevel(logging.CRITICAL)
    stay_offline()
    # XLA has a thread for each device at least, so the timing gets no more than it uses.
    jax.config.update("jax_num_cpu_devices", 2 if options.tables == ["time"] else 8)
    for name in options.tables:
        header, *rows = TABLES[name](*[options.edges, options.outside] * (name == "processes"))
        lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        print(table, end="\n\n", flush=True)


if __name__ == "__main__":
    main()
