"""`python -m jax_filler.run`: train, harden, and compare accuracy as the graph shifts."""

import sys
from collections.abc import Sequence

from jax_filler.console import run_command
from jax_filler.experiment.command import run_experiment
from jax_filler.experiment.flags import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, and returns its exit status."""

    def run() -> None:
        run_experiment(build_parser().parse_args(argv))

    return run_command(run)


if __name__ == "__main__":
    sys.exit(main())
