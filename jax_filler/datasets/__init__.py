"""Benchmark graphs and the user's own, as NumPy arrays on the host."""

from jax_filler.datasets.catalogue import NAMES
from jax_filler.datasets.columns import ColumnTransform
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.loading import load
from jax_filler.datasets.names import match_features, unused_features
from jax_filler.datasets.preprocessing import FeatureTransform, largest_component
from jax_filler.datasets.splits import per_class_split, stratified_split
from jax_filler.datasets.spreadsheet import write_text_csv
from jax_filler.datasets.tables import from_tables
from jax_filler.datasets.tasks import link_split

__all__ = [
    "NAMES",
    "ColumnTransform",
    "Dataset",
    "FeatureTransform",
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
