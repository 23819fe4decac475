"""From the flags that describe the user's files to a dataset, for both commands."""

import shlex
from pathlib import Path
from typing import Any

from jax_filler import datasets
from jax_filler.errors import InputError
from jax_filler.experiment.settings import Settings, flag

# Each setting's name as an argument of `from_tables`.
TABLE_OPTIONS = {
    "id_column": "id",
    "label_column": "label",
    "source_column": "source",
    "target_column": "target",
    "ignore_columns": "ignore",
    "category_columns": "categories",
    "time_column": "time",
    "time_cuts": "time_cuts",
    "drop_unknown_edges": "drop_unknown_edges",
}


def load_dataset(settings: Settings, data_dir: str | Path | None, **more: Any) -> datasets.Dataset:
    """`more` are further arguments of both `load` and `from_tables`."""
    options = {name: getattr(settings, name) for name in ("task", "weight_column", "directed")}
    options |= {own: getattr(settings, name) for name, own in TABLE_OPTIONS.items()} | more
    if settings.nodes is None and settings.edges is None:
        return datasets.load(settings.dataset, data_dir=data_dir, **options)
    if settings.dataset not in (Settings.dataset, settings.nodes):
        raise InputError("Give either --dataset, or --nodes and --edges.")
    return datasets.from_tables(settings.nodes, settings.edges, **options)


def data_flags(settings: Settings) -> str:
    """Those with which `predict` reads the same graph. The model knows the columns' names."""
    names = ("nodes", "edges") if settings.nodes else ("dataset",)
    words = [word for name in names for word in (flag(name), getattr(settings, name))]
    return shlex.join(words + ["--drop-unknown-edges"] * settings.drop_unknown_edges)
