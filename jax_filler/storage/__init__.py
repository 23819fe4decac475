"""Saving and loading params, as one safetensors file. `docs/file-formats.md` has the format."""

from jax_filler.storage.container import FORMAT_VERSION
from jax_filler.storage.saved import Saved, load, save

__all__ = ["FORMAT_VERSION", "Saved", "load", "save"]
