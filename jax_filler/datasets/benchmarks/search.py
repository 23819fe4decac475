"""Finding a benchmark's files, flat or as PyG, DGL or OGB left them, or else fetching them."""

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
    """The folder with the benchmark's files: the user's, or else that of the downloads."""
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
    """The first folder under `root` that has all the files of one layout."""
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
    """What the most nearly complete folder lacks."""
    files = source.layouts[0].files
    lacking = {
        folder: [file for file in files if not isfile(folder / file)]
        for folder in (root, *_folders(root, name, source))
    }
    folder = min(lacking, key=lambda folder: len(lacking[folder]))
    return f"{folder} lacks {', '.join(lacking[folder])}."


def _folders(root: Path, name: str, source: Benchmark) -> Iterator[Path]:
    """Folders named after the dataset come first, as file names alone can be another dataset's."""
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
    """Without case, punctuation, DGL's hash of the URL, or OGB's mark of the library."""
    return re.sub(r"_([0-9a-f]{8}|pyg|dgl)$|[^a-z0-9]", "", folder_name.lower())
