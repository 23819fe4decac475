"""From a name or a path to a `Dataset`."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from jax_filler.datasets import demo, search
from jax_filler.datasets.assembly import Wanted, assemble, has_classes, mark_stand_in
from jax_filler.datasets.cache import CacheEntry
from jax_filler.datasets.catalogue import NAMES, SOURCES, Layout
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.download import download, unpack
from jax_filler.datasets.names import as_names
from jax_filler.datasets.readers import csv_folder, npz
from jax_filler.datasets.tables import TableOptions, from_tables
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError, check_choice
from jax_filler.files import cache_folder, foreign_format, reading
from jax_filler.heads import HEADS


def load(
    name_or_path: str | os.PathLike[str] = "demo",
    *,
    data_dir: str | os.PathLike[str] | None = None,
    require_labels: bool = True,
    task: str | None = None,
    weight_column: str | None = None,
    directed: bool = False,
    **table_options: Unpack[TableOptions],
) -> Dataset:
    """Loads a whole graph, by default symmetrised. Only the features of tables are ever scaled.

    Args:
        name_or_path: One of `NAMES`, an `.npz` file, or a folder with `nodes.csv` and `edges.csv`.
        data_dir: Searched for a benchmark's files before they are downloaded, and never written
            to. The default is `$JAX_FILLER_DATA`.
        require_labels: If False, the user's graph may have too few labels to train on, or none.
            The masks of its `split` are then empty.
        task: What the labels are for, where they leave doubt. `"link"` needs none.
        weight_column: The column of `edges.csv`, or the array of an `.npz`, with the edges'
            weights. They become `graph.edges`, for `prepare(graph, weights=True)`.
        directed: Whether to keep the edges' directions, from source to target.
        **table_options: For a folder, those of `from_tables`. An `.npz` takes `unlabelled`.

    Raises:
        InputError: If the files cannot be found, fetched or understood.

    Example:
        >>> jf.datasets.load("demo")
        Dataset('demo': 2,000 nodes, 9,356 directed edges, 300 features, 6 classes)
    """
    given = os.fspath(name_or_path)
    if task is not None:
        check_choice("task", task, HEADS)
    if isinstance(name_or_path, str) and (name := given.lower()) in NAMES:
        _refuse_table_options(name, table_options)
        if weight_column is not None or not (has_classes(task) or task == "link"):
            lacking = (
                "edge weights" if weight_column is not None else f"labels for the task {task!r}"
            )
            raise InputError(f"{name} has one class for each node, and no {lacking}.")
        if name == "demo":
            dataset = assemble(name, demo.generate(), name, directed=directed)
        else:
            dataset = _load_benchmark(name, _data_folder(data_dir), directed)
        names = None if task == "link" else dataset.class_names
        return replace(dataset, task=task or dataset.task, class_names=names)
    path = Path(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        if isinstance(name_or_path, str) and path.name == given and not path.suffix:
            check_choice("dataset", given, (*NAMES, "or the path of an .npz or a CSV folder"))
        raise InputError(f"There is no file or folder {path}.")
    if _is_tables(path):
        with reading(path):
            nodes, edges = csv_folder.find(path, "nodes"), csv_folder.find(path, "edges")
        return from_tables(
            nodes,
            edges,
            require_labels=require_labels,
            task=task,
            weight_column=weight_column,
            directed=directed,
            **table_options,
        )
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"{path} is {foreign_format(path) or 'neither an .npz nor a folder of tables'}. Give a "
            "folder with nodes.csv and edges.csv, or tables of other names as --nodes and --edges."
        )
    unlabelled = table_options.pop("unlabelled", None)
    gap_words = None if unlabelled is None else as_names(unlabelled)
    _refuse_table_options(path, table_options)
    with reading(path):
        raw = npz.read(path, Wanted(require_labels, task, weight_column, gap_words))
        dataset = assemble(path.stem, raw, path, require_labels=require_labels, directed=directed)
    return mark_stand_in(dataset, path.parent)


def _is_tables(path: Path) -> bool:
    return path.is_dir() or path.name.lower() in csv_folder.FILE_NAMES


def _refuse_table_options(what: object, options: Mapping[str, object]) -> None:
    columns = options.get("columns")
    if isinstance(columns, FeatureTransform) and not columns.is_plain:
        raise InputError(
            f"The model makes its features from a table's columns, but {what} is no table. "
            "Give --nodes and --edges."
        )
    if given := [name for name in options if options[name] and name not in ("columns", "scale")]:
        raise InputError(f"{what} is not made of tables. Leave out the options {listed(given)}.")


def _load_benchmark(name: str, data_folder: Path | None, directed: bool) -> Dataset:
    folder, layout = _obtain(name, data_folder)
    paths = [folder / file for file in layout.files]
    entry = CacheEntry(name, paths, directed)
    dataset = entry.read()
    if dataset is None:
        where = paths[0] if len(paths) == 1 else folder
        with reading(where):
            dataset = assemble(name, layout.read(*paths), where, directed=directed)
        entry.write(dataset)
    if len(dataset.labels) != SOURCES[name].num_nodes:
        note = (
            f"The files in {folder} are not the published {name}: they have "
            f"{len(dataset.labels):,} nodes, not {SOURCES[name].num_nodes:,}."
        )
        dataset = replace(dataset, stand_in=True, notes=(note, *dataset.notes))
    return mark_stand_in(dataset, folder)


def _obtain(name: str, data_folder: Path | None) -> tuple[Path, Layout]:
    """The folder with the benchmark's files: the user's, or else that of the downloads."""
    source, downloads = SOURCES[name], cache_folder() / "downloads" / name
    published = source.layouts[0]
    if data_folder and (found := search.find_files(data_folder, name, source)):
        return found
    if all(os.path.isfile(downloads / file) for file in published.files):
        return downloads, published
    if data_folder and (archive := search.find_archive(data_folder, name, source)):
        unpack(archive, published.files, downloads)
        return downloads, published
    try:
        download(source, downloads)
    except InputError as error:
        if data_folder is None:
            raise
        raise InputError(f"{search.describe_missing(data_folder, name, source)} {error}") from error
    return downloads, published


def _data_folder(data_dir: str | os.PathLike[str] | None) -> Path | None:
    chosen = data_dir or os.environ.get("JAX_FILLER_DATA")
    if not chosen:
        return None
    folder = Path(os.path.expanduser(chosen))
    if not os.path.isdir(folder):
        setting = "The data folder" if data_dir else "JAX_FILLER_DATA is set, but"
        raise InputError(f"{setting} {folder} does not exist or is not a folder.")
    return folder
