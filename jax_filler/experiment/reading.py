"""From the flags that describe the user's files to a dataset."""

from pathlib import Path

from jax_filler import datasets
from jax_filler.errors import InputError
from jax_filler.experiment.settings import Settings

# Each setting's name as an argument of `from_tables`.
TABLE_OPTIONS = {
    "id_column": "id",
    "label_column": "label",
    "unlabelled": "unlabelled",
    "source_column": "source",
    "target_column": "target",
    "ignore_columns": "ignore",
    "category_columns": "categories",
    "time_column": "time",
    "time_cuts": "time_cuts",
    "edge_time_column": "edge_time",
    "scale": "scale",
    "drop_unknown_edges": "drop_unknown_edges",
}


def load_dataset(settings: Settings, data_dir: Path | None) -> datasets.Dataset:
    options = {name: getattr(settings, name) for name in ("task", "weight_column", "directed")}
    options |= {option: getattr(settings, name) for name, option in TABLE_OPTIONS.items()}
    if settings.nodes is None and settings.edges is None:
        return datasets.load(settings.dataset, data_dir=data_dir, **options)
    if settings.dataset not in (Settings.dataset, settings.nodes):
        raise InputError("Give either --dataset, or --nodes and --edges.")
    return datasets.from_tables(settings.nodes, settings.edges, **options)
