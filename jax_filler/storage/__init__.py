"""Saving and loading params, as one safetensors file. See docs/reference/file-formats.md."""

from jax_filler.storage.container import FORMAT_VERSION
from jax_filler.storage.parts import load_parts, save_parts
from jax_filler.storage.saved import Saved, load, save

__all__ = ["FORMAT_VERSION", "Saved", "load", "load_parts", "save", "save_parts"]
