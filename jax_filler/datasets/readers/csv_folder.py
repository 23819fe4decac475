"""The user's own graph as a folder with a table `nodes` and a table `edges`."""

from pathlib import Path

from jax_filler.errors import InputError

_SUFFIXES = (
    *(
        text + packing
        for packing in ("", ".gz", ".bz2", ".xz", ".zip")
        for text in (".csv", ".tsv", ".txt")
    ),
    ".parquet",
    ".xlsx",
)
FILE_NAMES = tuple(stem + suffix for stem in ("nodes", "edges") for suffix in _SUFFIXES)


def find(path: Path, stem: str) -> Path:
    """`path` is the folder, or one of its two files."""
    if path.is_file() and path.name.lower().startswith(stem):
        return path
    folder = path if path.is_dir() else path.parent
    files = {file.name.lower(): file for file in sorted(folder.iterdir())}
    for suffix in _SUFFIXES:
        if stem + suffix in files:
            return files[stem + suffix]
    raise InputError(
        f"{folder} has no {stem}.csv. Your own graph needs nodes.csv, which holds the features, "
        "and edges.csv; give files of other names as --nodes and --edges. For a benchmark, give "
        "its name as the dataset and this folder as the data folder."
    )
