"""Hardens a PyTorch Geometric model as it is, and returns a torch module.

To *harden* a trained model is to fit *repairs*: small terms beside its unchanged weights that keep
it accurate when edges are missing or wrong.

The package `repaired` has all that loading and serving need, and imports only torch. The package
`fit` also needs JAX and PyG, so it is imported when a fit is first asked for.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if not find_spec("torch"):
    raise ImportError("jax_filler.pytorch needs PyTorch: pip install 'jax-filler[torch]'")

from jax_filler.pytorch.repaired.assembly import restore

if TYPE_CHECKING:
    from jax_filler.pytorch.fit.calls import fit_backfill, fit_filler, fit_screen, harden

__all__ = ["fit_backfill", "fit_filler", "fit_screen", "harden", "restore"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not (find_spec("jax") and find_spec("torch_geometric")):
        raise ImportError(f"{name} needs JAX and PyG as well: pip install 'jax-filler[torch]'")
    return getattr(import_module("jax_filler.pytorch.fit.calls"), name)


def __dir__() -> list[str]:
    return __all__
