"""Saves and loads params, and the parts of a partitioned graph, as safetensors files.

`saved` decides what a model's file holds, and `parts` does so for one device's share of a graph.
`trees` turns pytrees into named arrays, `container` writes and reads the file, and `versions`
upgrades older formats. The formats are described in docs/reference/file-formats.md.
"""

from jax_filler.storage.container import FORMAT_VERSION
from jax_filler.storage.parts import load_parts, save_parts
from jax_filler.storage.saved import Saved, load, save

__all__ = ["FORMAT_VERSION", "Saved", "load", "load_parts", "save", "save_parts"]
