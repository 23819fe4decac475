"""`python -m jax_filler.run` trains and repairs models, and compares them as the graph shifts."""

import gc
import sys
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command with these arguments, and returns its exit status."""
    gc.disable()  # imports make no garbage, and the search for it would take a fifth of their time
    from jax_filler.cli.console import run_command
    from jax_filler.cli.experiment.command import carry_out
    from jax_filler.cli.experiment.flags import build_parser

    def run() -> None:
        gc.enable()  # by now `run_command` has set aside all that was imported
        carry_out(build_parser().parse_args(argv))

    return run_command(run)


if __name__ == "__main__":
    sys.exit(main())
