"""`python -m jax_filler.run`: train, repair, and compare scores as the graph shifts."""

import gc
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, and returns its exit status."""
    gc.disable()  # imports make no garbage, and the search for it would take a fifth of their time
    from jax_filler.cli.console import run_command
    from jax_filler.cli.experiment.command import run_experiment
    from jax_filler.cli.experiment.flags import build_parser

    def run() -> None:
        gc.enable()  # by now `run_command` has set aside all that was imported
        run_experiment(build_parser().parse_args(argv))

    return run_command(run)


if __name__ == "__main__":
    sys.exit(main())
