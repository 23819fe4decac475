"""`python -m jax_filler.extend`: outputs for the nodes that another system's table lacks."""

import sys

from jax_filler.cli.console import run_command
from jax_filler.cli.extend import main

if __name__ == "__main__":
    sys.exit(run_command(main))
