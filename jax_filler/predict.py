"""`python -m jax_filler.predict`: what a saved model says of the nodes of a graph."""

import sys

from jax_filler.cli.console import run_command
from jax_filler.cli.predict import main

if __name__ == "__main__":
    sys.exit(run_command(main))
