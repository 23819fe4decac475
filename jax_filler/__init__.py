"""Repair a trained graph neural network for graphs whose edges change.

The names in `__init__.pyi` are imported at their first use, so serving from PyTorch needs no JAX.
"""

from importlib.util import find_spec

from jax_filler import startup

startup.guard_a_commands_imports()

if find_spec("lazy_loader"):  # a host that only serves from PyTorch installs no dependency
    import lazy_loader

    __getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
