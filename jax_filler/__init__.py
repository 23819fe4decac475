"""Repair a trained graph neural network for graphs whose edges change.

The names in `__init__.pyi` are imported at their first use, so serving from PyTorch needs no JAX.
"""

import lazy_loader

from jax_filler import startup

startup.guard_a_commands_imports()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
