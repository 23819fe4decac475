"""PyTorch in, PyTorch out: hardening any PyG model as it is. See docs/pytorch.md."""

from importlib.util import find_spec

if not (find_spec("torch") and find_spec("torch_geometric")):
    raise ImportError(
        "jax_filler.pytorch needs PyTorch and PyTorch Geometric: pip install 'jax-filler[torch]'"
    )

from jax_filler.pytorch.fits import fit_backfill, fit_filler, harden
from jax_filler.pytorch.hardened import restore

__all__ = ["fit_backfill", "fit_filler", "harden", "restore"]
