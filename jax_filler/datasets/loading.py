"""`load` and `from_tables`, which choose the reader for a name, a path or a set of tables."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from jax_filler.datasets import npz
from jax_filler.datasets.assembly import assemble, has_classes, mark_stand_in
from jax_filler.datasets.benchmarks import demo, search
from jax_filler.datasets.benchmarks.cache import CacheEntry
from jax_filler.datasets.benchmarks.catalogue import NAMES, SOURCES, FileSet
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.schema import KINDS, NODE, Schema, as_token
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError, check_choice
from jax_filler.graph import with_schema
from jax_filler.support.files import foreign_format, reading

if TYPE_CHECKING:
    import pandas as pd

TableLike: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_PACKED = (text + end for end in (".gz", ".bz2", ".xz", ".zip") for text in _TEXT_SUFFIXES)
_SUFFIXES = (*_TEXT_SUFFIXES, *_PACKED, ".parquet", ".xlsx")
# The options that any source takes, and the further ones of an `.npz` file.
_GRAPH_OPTIONS = ("task", "directed", "weight_column", "scale")
_NPZ_OPTIONS = ("unlabelled", "time", "time_cuts", "edge_time", "ignore")
TABLES = ("nodes", "users", "items", "edges")
TABLE_NAMES = tuple(stem + suffix for stem in TABLES for suffix in _SUFFIXES)


def load(
    name_or_path: str | os.PathLike[str] = "demo",
    *,
    data_dir: str | os.PathLike[str] | None = None,
    require_labels: bool = True,
    columns: Schema | None = None,
    **options: object,
) -> Dataset:
    """Loads a whole graph, by default symmetrised. Only the features of tables are ever scaled.

    Args:
        name_or_path: One of `NAMES`, an `.npz` file, or a folder with `edges.csv` and
            `nodes.csv`, or in place of that `users.csv`, `items.csv` or both.
        data_dir: Searched for a benchmark's files before they are downloaded, and never written
            to. The default is `$JAX_FILLER_DATA`.
        require_labels: If False, the user's graph may have too few labels to train on, or none.
            The masks of its `split` are then empty.
        columns: The `Schema` of an earlier dataset or of a saved model, so that this data is read
            in the same way.
        **options: Attributes of `Schema`. A benchmark takes `task` and `directed`. An `.npz` also
            takes `unlabelled`, and `weight_column`, `time`, `time_cuts`, `edge_time` and `ignore`
            for its arrays. It is split by its arrays `node_time` and `edge_time`, unless they are
            ignored. A folder takes them all.

    Raises:
        InputError: If the files cannot be found, fetched or understood.

    Example:
        >>> jf.datasets.load("demo")
        Dataset('demo': 2,000 nodes, 9,356 directed edges, 300 features, 6 classes)
    """
    given = os.fspath(name_or_path)
    if isinstance(name_or_path, str) and (name := given.lower()) in NAMES:
        return _load_named(name, data_dir, _for_arrays(name, columns, options, _GRAPH_OPTIONS))

    path = Path(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        if isinstance(name_or_path, str) and path.name == given and not path.suffix:
            check_choice("dataset", given, (*NAMES, "or the path of an .npz or a CSV folder"))
        raise InputError(f"There is no file or folder {path}.")
    if path.is_dir() or path.name.lower() in TABLE_NAMES:
        with reading(path):
            tables = _tables_in(path)
        nodes, users, items, edges = tables
        return from_tables(
            nodes,
            edges,
            users=users,
            items=items,
            columns=columns,
            require_labels=require_labels,
            **options,
        )
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"{path} is {foreign_format(path) or 'neither an .npz nor a folder of tables'}. Give a "
            "folder with nodes.csv and edges.csv, or tables of other names as --nodes and --edges."
        )
    asked = _for_arrays(path, columns, options, (*_GRAPH_OPTIONS, *_NPZ_OPTIONS))
    with reading(path):
        raw = replace(npz.read(path, asked, require_labels), schema=_of_edges(asked))
        dataset = assemble(path.stem, raw, path, require_labels)
    return mark_stand_in(dataset, path.parent)


def from_tables(
    nodes: "TableLike | None" = None,
    edges: "TableLike | None" = None,
    *,
    users: "TableLike | None" = None,
    items: "TableLike | None" = None,
    columns: Schema | None = None,
    require_labels: bool = True,
    **options: object,
) -> Dataset:
    """Reads a graph from tables. The result's `columns` and `notes` say how each column was read.

    Args:
        nodes: A DataFrame, a CSV, TSV, Parquet or `.xlsx` file, or a folder of Parquet parts, with
            a row for each node. Without any table of nodes, they are the ids that the edges name,
            which serves only for links or for prediction.
        edges: Another such table, with a row for each edge.
        users: In place of `nodes`, for links between two kinds of node: a table of the users.
        items: A table of the items, with ids and columns of its own. If only one of the two tables
            is given, the other kind of node has the ids that the edges name, and no features.
        columns: The `Schema` of an earlier dataset or of a saved model. What it has decided is not
            inferred again, so each cell gives the feature that it gave there.
        require_labels: If False, the tables may have too few labels to train on, or none. The masks
            of `split` are then empty, and the split by time of `columns` is not repeated.
        **options: Attributes of `Schema`, such as `id`, `label`, `directed`, `weight_column` or
            `time`. They override those of `columns`.

    Raises:
        InputError: If a table cannot be read, or can be read in two ways.

    Example:
        >>> import pandas as pd
        >>> nodes = pd.DataFrame({"key": range(6), "label": [*"aaabbb"], "plan": [*"xyxyxy"]})
        >>> edges = pd.DataFrame({"source": [0, 3], "target": [1, 4]})
        >>> jf.datasets.from_tables(nodes, edges, id="key").feature_names
        ('plan=x', 'plan=y')
    """
    from jax_filler.datasets.tables.graph import read_graph  # pandas is slow to import

    if edges is None:
        raise InputError("A graph needs a table of edges too. Give one: --edges FILE.")
    earlier = _checked(columns)
    if not require_labels:
        earlier = replace(earlier, time=None, time_cuts=(), edge_time=None)
    tables = zip((NODE, *KINDS), (nodes, users, items), strict=True)
    sources = {space: table for space, table in tables if table is not None}
    asked = _with_spaces(earlier.changed(**options), set(sources), require_labels)
    raw = read_graph(sources, edges, asked, require_labels)
    if not isinstance(named := edges if nodes is None else nodes, str | os.PathLike):
        return assemble("tables", raw, "The tables", require_labels)
    path = Path(named).expanduser()
    stem = path.name.partition(".")[0]
    name = path.parent.resolve().name if stem.lower() in TABLES else stem
    return mark_stand_in(assemble(name, raw, path, require_labels), path.parent)


def _checked(columns: object) -> Schema:
    if not isinstance(columns, Schema | None):
        raise InputError("columns must be a Schema: `dataset.columns` or `saved.columns`.")
    return columns or Schema()


def _with_spaces(schema: Schema, tables: set[str], require_labels: bool) -> Schema:
    """Sets the spaces of ids that these `tables` imply, and refuses options that contradict them.

    The spaces are `("node",)` or `("user", "item")`. They stay undecided if there are only edges,
    and no option tells what those join.
    """
    names_kinds = bool(tables & set(KINDS) or schema.user_column or schema.item_column)
    if NODE in tables:
        if schema.has_two_tables:
            raise InputError(
                "The model reads users and items. Give --users or --items, not --nodes."
            )
        if names_kinds:
            raise InputError("Give either --nodes, or --users and --items with their columns.")
        return replace(schema, spaces=(NODE,))
    if not (names_kinds or schema.has_two_tables or schema.two_kinds):
        if schema.time or (require_labels and schema.task != "link"):
            raise InputError(
                "Without a node table there are no features or labels. Give one: --nodes FILE, or "
                "--users or --items FILE. To predict links from the edges alone: --task link."
            )
        return replace(schema, spaces=(NODE,)) if schema.two_kinds is False else schema
    if schema.spaces == (NODE,):
        raise InputError("The model was trained on one table of nodes. Give it: --nodes FILE.")
    if schema.task not in (None, "link") or schema.time or schema.two_kinds is False:
        raise InputError(
            "Tables of users and items are two kinds of node, for the task 'link' and without "
            "--time-column. For anything else, put them in one table with different ids: --nodes."
        )
    return replace(schema, spaces=KINDS)


def _tables_in(path: Path) -> tuple[Path | None, Path | None, Path | None, Path]:
    """Finds the nodes, users, items and edges. `path` is their folder, or one of the files."""
    folder = path if path.is_dir() else path.parent
    files = {file.name.lower(): file for file in sorted(folder.iterdir())}

    def find(stem: str) -> Path | None:
        if path.is_file() and path.name.lower().startswith(stem):
            return path
        return next((files[stem + end] for end in _SUFFIXES if stem + end in files), None)

    nodes, users, items, edges = map(find, TABLES)
    if nodes and edges:
        return nodes, None, None, edges
    if edges and (users or items):
        return None, users, items, edges
    stem = "edges" if nodes or users or items else "nodes"
    raise InputError(
        f"{folder} has no {stem}.csv. Your own graph needs nodes.csv, which holds the features, "
        "and edges.csv; give files of other names as --nodes and --edges. For a benchmark, give "
        "its name as the dataset and this folder as the data folder."
    )


def _for_arrays(
    what: object, columns: Schema | None, options: Mapping[str, object], allowed: tuple[str, ...]
) -> Schema:
    """Returns the schema for a source that is no table, and refuses the options of tables."""
    if not (earlier := _checked(columns)).is_plain:
        raise InputError(
            f"The model makes its features from a table's columns, but {what} is no table. "
            "Give --nodes and --edges."
        )
    asked = _of_edges(earlier).changed(**options)
    if given := [name for name, value in options.items() if value and name not in allowed]:
        raise InputError(f"{what} is not made of tables. Leave out the options {listed(given)}.")
    return asked


def _of_edges(schema: Schema) -> Schema:
    """Returns a schema with only `directed` and `weight_column`, which apply to arrays as well."""
    return Schema(directed=bool(schema.directed), weight_column=schema.weight_column)


def _load_named(name: str, data_dir: str | os.PathLike[str] | None, asked: Schema) -> Dataset:
    task, schema = asked.task, _of_edges(asked)
    if asked.weight_column is not None:
        raise InputError(f"{name} has no edge weights.")
    if not (has_classes(task) or task == "link"):
        raise InputError(f"{name} has one class for each node, and no labels for {task!r}.")
    if name == "demo":
        dataset = assemble(name, replace(demo.generate(), schema=schema), name)
    else:
        dataset = _load_benchmark(name, *search.obtain(name, data_dir), schema.directed)
    if schema.directed:  # The cache does not hold the schema.
        dataset = replace(
            dataset, graph=with_schema(dataset.graph, as_token(schema)), columns=schema
        )
    names = None if task == "link" else dataset.class_names
    return replace(dataset, task=task or dataset.task, class_names=names)


def _load_benchmark(name: str, folder: Path, layout: FileSet, directed: bool) -> Dataset:
    """Reads a benchmark from the cache, or else from its files in `folder`."""
    paths = [folder / file for file in layout.files]
    entry = CacheEntry(name, paths, directed)
    dataset = entry.read()
    if dataset is None:
        where = paths[0] if len(paths) == 1 else folder
        with reading(where):
            dataset = assemble(
                name, replace(layout.read(*paths), schema=Schema(directed=directed)), where
            )
        entry.write(dataset)
    if len(dataset.labels) != SOURCES[name].num_nodes:
        note = (
            f"The files in {folder} are not the published {name}: they have "
            f"{len(dataset.labels):,} nodes, not {SOURCES[name].num_nodes:,}."
        )
        dataset = replace(dataset, stand_in=True, notes=(note, *dataset.notes))
    return mark_stand_in(dataset, folder)
