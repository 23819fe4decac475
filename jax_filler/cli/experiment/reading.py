"""Loads the dataset that an experiment's settings name: a benchmark, a file, or tables."""

from pathlib import Path

from jax_filler import datasets
from jax_filler.cli.experiment.settings import FILE_FIELDS, Settings
from jax_filler.errors import InputError

# Maps the name of each setting for tables to the name of its argument in `from_tables`.
TABLE_OPTIONS = {
    "id_column": "id",
    "label_column": "label",
    "unlabelled": "unlabelled",
    "source_column": "source",
    "target_column": "target",
    "ignore_columns": "ignore",
    "category_columns": "categories",
    "text_columns": "text",
    "user_column": "user_column",
    "item_column": "item_column",
    "two_kinds": "two_kinds",
    "time_column": "time",
    "time_cuts": "time_cuts",
    "edge_time_column": "edge_time",
    "scale": "scale",
    "drop_unknown_edges": "drop_unknown_edges",
}


def load_dataset(settings: Settings, data_dir: Path | None) -> datasets.Dataset:
    """Reads the tables if any are named, and otherwise `settings.dataset`.

    `data_dir` is searched for a benchmark before it is downloaded.
    """
    options = {name: getattr(settings, name) for name in ("task", "weight_column", "directed")}
    options |= {option: getattr(settings, name) for name, option in TABLE_OPTIONS.items()}
    tables = {name: getattr(settings, name) for name in FILE_FIELDS}
    if not any(tables.values()):
        return datasets.load(settings.dataset, data_dir=data_dir, **options)
    if settings.dataset not in (Settings.dataset, settings.nodes or settings.edges):
        raise InputError("Give either --dataset, or --nodes and --edges.")
    return datasets.from_tables(**tables, **options)
