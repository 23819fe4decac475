"""Finds a benchmark's files, lying flat or as PyG, DGL or OGB left them, or else fetches them."""

import os
import re
from collections.abc import Iterator
from os.path import isdir, isfile  # Unlike Path's, they pass over what may not be read.
from pathlib import Path

from jax_filler.datasets.benchmarks.catalogue import SOURCES, Benchmark, FileSet
from jax_filler.datasets.benchmarks.download import download, unpack
from jax_filler.errors import InputError
from jax_filler.support.files import cache_folder

_SHARED_FOLDERS = {"raw", "data", "dataset", "datasets", "dgl", "planetoid", "amazon", "coauthor"}
_MAX_DEPTH = 4


def obtain(name: str, data_dir: str | os.PathLike[str] | None) -> tuple[Path, FileSet]:
    """Returns the folder that has a benchmark's files, and the set of files that it has.

    The data folder is searched first, and then earlier downloads. Failing both, the files are
    unpacked from an archive in the data folder, or downloaded.
    """
    source, downloads = SOURCES[name], cache_folder() / "downloads" / name
    root, published = _data_folder(data_dir), source.layouts[0]
    if root and (found := find_files(root, name, source)):
        return found
    if all(isfile(downloads / file) for file in published.files):
        return downloads, published
    if root and source.archive:
        for folder in _folders(root, name, source):
            if isfile(folder / source.archive):
                unpack(folder / source.archive, published.files, downloads)
                return downloads, published
    try:
        download(source, downloads)
    except InputError as error:
        if root is None:
            raise
        raise InputError(f"{_describe_missing(root, name, source)} {error}") from error
    return downloads, published


def find_files(root: Path, name: str, source: Benchmark) -> tuple[Path, FileSet] | None:
    """Returns the first folder under `root` that has all files of one layout, and that layout."""
    for folder in _folders(root, name, source):
        for layout in source.layouts:
            if all(isfile(folder / file) for file in layout.files):
                return folder, layout
    return None


def _data_folder(data_dir: str | os.PathLike[str] | None) -> Path | None:
    chosen = data_dir or os.environ.get("JAX_FILLER_DATA")
    if not chosen:
        return None
    folder = Path(os.path.expanduser(chosen))
    if not isdir(folder):
        setting = "The data folder" if data_dir else "JAX_FILLER_DATA is set, but"
        raise InputError(f"{setting} {folder} does not exist or is not a folder.")
    return folder


def _describe_missing(root: Path, name: str, source: Benchmark) -> str:
    """Says which files the most nearly complete folder lacks."""
    files = source.layouts[0].files
    lacking = {
        folder: [file for file in files if not isfile(folder / file)]
        for folder in (root, *_folders(root, name, source))
    }
    folder = min(lacking, key=lambda folder: len(lacking[folder]))
    return f"{folder} lacks {', '.join(lacking[folder])}."


def _folders(root: Path, name: str, source: Benchmark) -> Iterator[Path]:
    """Yields the folders to search.

    Those that are named after the dataset come first, since several datasets share file names.
    """
    dataset_names = {_plain(folder_name) for folder_name in (name, *source.folder_names)}

    def walk(folder: Path, depth: int) -> Iterator[Path]:
        try:
            children = sorted(folder.iterdir()) if depth < _MAX_DEPTH else []
        except OSError:
            children = []
        for names in (dataset_names, _SHARED_FOLDERS):
            for child in children:
                if _plain(child.name) in names and isdir(child):
                    yield from walk(child, depth + 1)
        yield folder

    return walk(root, 0)


def _plain(folder_name: str) -> str:
    """Returns a folder's name without case, punctuation, or the suffix that DGL or OGB adds."""
    return re.sub(r"_([0-9a-f]{8}|pyg|dgl)$|[^a-z0-9]", "", folder_name.lower())
