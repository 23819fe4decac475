"""`python -m benchmarks.sgc_decay DATASET PROTOCOL [FLAGS]` tries decays on validation nodes.

It uses the splits of the seeds 100 to 102, which no table reports.
"""

import sys

import numpy as np

import jax_filler as jf
from jax_filler.cli.console import run_command
from jax_filler.cli.experiment.flags import build_parser, given_settings
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.setup import Setup, seed_key

DECAYS = (0.0, 5e-5, 5e-4, 1e-3, 1e-2, 3e-2)


def main() -> None:
    name, protocol, *flags = sys.argv[1:]
    flags += ["--dataset", name, "--protocol", protocol, "--model", "sgc"]
    given, dataset = given_settings(build_parser().parse_args(flags)), jf.datasets.load(name)
    setup = Setup(resolve(given, dataset), dataset)
    options = {
        name: getattr(setup.settings, name) for name in ("learning_rate", "max_epochs", "patience")
    }

    def score(decay: float, seed: int) -> float:
        problem = setup.model, setup.graph, setup.labels, setup.split(seed)
        _, history = jf.train(
            *problem, key=seed_key(seed, "train"), weight_decay=decay, metric="accuracy", **options
        )
        return 100 * np.nanmax(history["validation_accuracy"])

    for decay in DECAYS:
        print(f"{decay:g}: {np.mean([score(decay, seed) for seed in (100, 101, 102)]):.1f}")


if __name__ == "__main__":
    sys.exit(run_command(main))
