"""Loads benchmark graphs and the caller's own, as NumPy arrays on the host.

Start at `loading`. It hands a source to one of three readers: `benchmarks`, `npz` or `tables`. Each
gives a `RawGraph`, which `assembly` checks and makes into a `Dataset`. A `Schema` records how the
caller's data was read, so that later data is read in the same way.
"""

from jax_filler.datasets.benchmarks.catalogue import NAMES
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.loading import from_tables, load
from jax_filler.datasets.matching import match_features, unused_features
from jax_filler.datasets.protocol import largest_component
from jax_filler.datasets.schema import Schema
from jax_filler.datasets.splits import link_split, per_class_split, stratified_split
from jax_filler.datasets.spreadsheet import write_text_csv
from jax_filler.datasets.transform import FeatureTransform

__all__ = [
    "NAMES",
    "Dataset",
    "FeatureTransform",
    "Schema",
    "from_tables",
    "largest_component",
    "link_split",
    "load",
    "match_features",
    "per_class_split",
    "stratified_split",
    "unused_features",
    "write_text_csv",
]
