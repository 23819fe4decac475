"""From a name, a path or two tables to a `Dataset`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypedDict, Unpack

from jax_filler.datasets import demo, search
from jax_filler.datasets.assembly import assemble, has_classes, mark_stand_in
from jax_filler.datasets.cache import CacheEntry
from jax_filler.datasets.catalogue import NAMES, SOURCES, Layout
from jax_filler.datasets.dataset import Dataset
from jax_filler.datasets.readers import npz
from jax_filler.datasets.request import Request
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError, check_choice
from jax_filler.support.files import foreign_format, reading

if TYPE_CHECKING:
    import pandas as pd

TableLike: TypeAlias = "pd.DataFrame | str | os.PathLike[str]"
_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_PACKED = (text + end for end in (".gz", ".bz2", ".xz", ".zip") for text in _TEXT_SUFFIXES)
_SUFFIXES = (*_TEXT_SUFFIXES, *_PACKED, ".parquet", ".xlsx")
_NPZ_OPTIONS = ("unlabelled", "time", "time_cuts", "edge_time", "ignore")
TABLES = ("nodes", "users", "items", "edges")
TABLE_NAMES = tuple(stem + suffix for stem in TABLES for suffix in _SUFFIXES)


class TableOptions(TypedDict, total=False):
    """The options of `from_tables` that `load` passes on for a folder."""

    id: str | None
    label: str | Sequence[str] | None
    unlabelled: str | Sequence[object] | None
    source: str | None
    target: str | None
    ignore: str | Sequence[str]
    categories: str | Sequence[str]
    text: str | Sequence[str] | None
    user_column: str | None
    item_column: str | None
    two_kinds: bool | None
    time: str | None
    time_cuts: Sequence[object]
    edge_time: str | None
    drop_unknown_edges: bool
    columns: FeatureTransform | None
    scale: bool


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
        name_or_path: One of `NAMES`, an `.npz` file, or a folder with `edges.csv` and
            `nodes.csv`, or in place of that `users.csv`, `items.csv` or both.
        data_dir: Searched for a benchmark's files before they are downloaded, and never written
            to. The default is `$JAX_FILLER_DATA`.
        require_labels: If False, the user's graph may have too few labels to train on, or none.
            The masks of its `split` are then empty.
        task: What the labels are for, where they leave doubt. `"link"` needs none.
        weight_column: The column of `edges.csv`, or the array of an `.npz`, with the edges'
            weights. They become `graph.edges`, for `prepare(graph, weights=True)`.
        directed: Whether to keep the edges' directions, from source to target.
        **table_options: For a folder, those of `from_tables`. An `.npz` takes `unlabelled`,
            and `time`, `time_cuts`, `edge_time` and `ignore` for its arrays. It is split by its
            arrays `node_time` and `edge_time`, unless they are ignored.

    Raises:
        InputError: If the files cannot be found, fetched or understood.

    Example:
        >>> jf.datasets.load("demo")
        Dataset('demo': 2,000 nodes, 9,356 directed edges, 300 features, 6 classes)
    """
    given = os.fspath(name_or_path)
    request = Request(require_labels, task, weight_column, directed, **table_options)
    if isinstance(name_or_path, str) and (name := given.lower()) in NAMES:
        _refuse_table_options(name, table_options)
        if weight_column is not None:
            raise InputError(f"{name} has no edge weights.")
        if not (has_classes(task) or task == "link"):
            raise InputError(f"{name} has one class for each node, and no labels for {task!r}.")
        if name == "demo":
            dataset = assemble(name, demo.generate(), name, Request(directed=request.directed))
        else:
            dataset = _load_benchmark(name, *search.obtain(name, data_dir), request.directed)
        names = None if task == "link" else dataset.class_names
        return replace(dataset, task=task or dataset.task, class_names=names)

    path = Path(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        if isinstance(name_or_path, str) and path.name == given and not path.suffix:
            check_choice("dataset", given, (*NAMES, "or the path of an .npz or a CSV folder"))
        raise InputError(f"There is no file or folder {path}.")
    if path.is_dir() or path.name.lower() in TABLE_NAMES:
        with reading(path):
            tables = _tables_in(path)
        return _load_tables(*tables, request)
    if path.suffix.lower() != ".npz":
        raise InputError(
            f"{path} is {foreign_format(path) or 'neither an .npz nor a folder of tables'}. Give a "
            "folder with nodes.csv and edges.csv, or tables of other names as --nodes and --edges."
        )
    _refuse_table_options(path, {**table_options, **dict.fromkeys(_NPZ_OPTIONS)})
    with reading(path):
        dataset = assemble(path.stem, npz.read(path, request), path, request)
    return mark_stand_in(dataset, path.parent)


def from_tables(
    nodes: "TableLike | None" = None,
    edges: "TableLike | None" = None,
    *,
    users: "TableLike | None" = None,
    items: "TableLike | None" = None,
    id: str | None = None,
    label: str | Sequence[str] | None = None,
    unlabelled: str | Sequence[object] | None = None,
    source: str | None = None,
    target: str | None = None,
    ignore: str | Sequence[str] = (),
    categories: str | Sequence[str] = (),
    text: str | Sequence[str] | None = None,
    user_column: str | None = None,
    item_column: str | None = None,
    two_kinds: bool | None = None,
    time: str | None = None,
    time_cuts: Sequence[object] = (),
    edge_time: str | None = None,
    drop_unknown_edges: bool = False,
    columns: FeatureTransform | None = None,
    scale: bool = True,
    require_labels: bool = True,
    task: str | None = None,
    weight_column: str | None = None,
    directed: bool = False,
) -> Dataset:
    """Reads a graph from tables. The result's `notes` say how each column was read.

    Args:
        nodes: A DataFrame, or a CSV, TSV, Parquet or `.xlsx` file, with a row for each node.
        edges: Another, with a row for each edge.
        users: In place of `nodes`, for links between two kinds of node: a table of the users.
        items: One of the items, with ids and columns of its own. If only one of the two is given,
            the other kind has the ids that the edges name, and no features.
        id: The column of the nodes' ids, if it has none of the usual names.
        label: The column to predict, or several.
        unlabelled: The words or numbers that mean no label, in place of `NA`, `NULL`, `unknown`
            and the like. An empty cell always does.
        source: The column of `edges` with the node at which an edge starts.
        target: The column of `edges` with the node at which it ends.
        ignore: Columns to leave out, of `nodes` or else of `edges`.
        categories: Columns to read as categories whatever they hold, such as postcodes.
        text: The columns to read as weighted words, in place of those that look like prose.
        user_column: The column of the users' ids, in their table, in `edges`, or in both.
        item_column: That of the items' ids.
        two_kinds: Whether edges join users with items. For links in one table of `nodes`, that is
            found out unless you say. With `edges` alone, True takes both kinds from them.
        time: The column of dates or numbers that tells when each node arrived. The earliest nodes
            then train, the next validate and the latest test, and `columns` is fitted on the
            training period alone.
        time_cuts: The times at which validation and testing begin. By default they leave about
            60, 20 and 20% of the labelled nodes.
        edge_time: The column of `edges` that tells when each came, if that is in doubt.
        drop_unknown_edges: Whether to drop edges to ids that `nodes` lacks, and not refuse them.
        columns: The `columns` of an earlier dataset or of a saved model, to use and not fit anew.
            The edges are then directed if they were there.
        scale: If every feature column is full of numbers, they stay as they are unless their sizes
            are far apart. False keeps them as they are even then.
        require_labels: As for `load`.
        task: As for `load`.
        weight_column: As for `load`.
        directed: As for `load`.

    Raises:
        InputError: If a table cannot be read, or can be read in two ways.

    Example:
        >>> import pandas as pd
        >>> nodes = pd.DataFrame({"id": range(6), "label": [*"aaabbb"], "plan": [*"xyxyxy"]})
        >>> edges = pd.DataFrame({"source": [0, 3], "target": [1, 4]})
        >>> jf.datasets.from_tables(nodes, edges).feature_names
        ('plan=x', 'plan=y')
    """
    options = {name: value for name, value in locals().items() if name not in TABLES}
    if edges is None:
        raise InputError("A graph needs a table of edges too. Give one: --edges FILE.")
    return _load_tables(nodes, users, items, edges, Request(**options))


def _load_tables(
    nodes: object, users: object, items: object, edges: object, request: Request
) -> Dataset:
    from jax_filler.datasets.tables.graph import read_graph  # pandas is slow to import
    from jax_filler.datasets.tables.two_tables import read_two_tables

    if request.columns is not None and not request.columns.columns:
        raise InputError("columns must be those of a table: `dataset.columns` or `saved.columns`.")
    if _has_two_tables(nodes, users is not None or items is not None, request):
        request.task = "link"
        raw = read_two_tables((users, items), edges, request)
    else:
        raw = read_graph(nodes, edges, request)
    if not isinstance(named := edges if nodes is None else nodes, str | os.PathLike):
        return assemble("tables", raw, "The tables", request)
    path = Path(named).expanduser()
    stem = path.name.partition(".")[0]
    name = path.parent.resolve().name if stem.lower() in TABLES else stem
    return mark_stand_in(assemble(name, raw, path, request), path.parent)


def _has_two_tables(nodes: object, has_a_kind: bool, request: Request) -> bool:
    """Raises for options that do not go with the answer."""
    is_asked = has_a_kind or bool(request.user_column or request.item_column)
    was_trained_so = request.columns is not None and request.columns.has_two_tables
    if nodes is not None:
        if was_trained_so:
            raise InputError(
                "The model reads users and items. Give --users or --items, not --nodes."
            )
        if is_asked:
            raise InputError("Give either --nodes, or --users and --items with their columns.")
        return False
    if not (is_asked or was_trained_so or request.two_kinds):
        raise InputError(
            "Without a node table there are no features. Give one: --nodes FILE, or --users or "
            "--items FILE. To take users and items from the edges alone: --two-kinds."
        )
    if request.columns is not None and not was_trained_so:
        raise InputError("The model was trained on one table of nodes. Give it: --nodes FILE.")
    if request.task not in (None, "link") or request.time or request.two_kinds is False:
        raise InputError(
            "Tables of users and items are two kinds of node, for the task 'link' and without "
            "--time-column. For anything else, put them in one table with different ids: --nodes."
        )
    return True


def _tables_in(path: Path) -> tuple[Path | None, Path | None, Path | None, Path]:
    """The nodes, users, items and edges. `path` is the folder, or one of its files."""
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


def _refuse_table_options(what: object, options: Mapping[str, object]) -> None:
    columns = options.get("columns")
    if isinstance(columns, FeatureTransform) and not columns.is_plain:
        raise InputError(
            f"The model makes its features from a table's columns, but {what} is no table. "
            "Give --nodes and --edges."
        )
    if given := [name for name in options if options[name] and name not in ("columns", "scale")]:
        raise InputError(f"{what} is not made of tables. Leave out the options {listed(given)}.")


def _load_benchmark(name: str, folder: Path, layout: Layout, directed: bool) -> Dataset:
    paths = [folder / file for file in layout.files]
    entry = CacheEntry(name, paths, directed)
    dataset = entry.read()
    if dataset is None:
        where = paths[0] if len(paths) == 1 else folder
        with reading(where):
            dataset = assemble(name, layout.read(*paths), where, Request(directed=directed))
        entry.write(dataset)
    if len(dataset.labels) != SOURCES[name].num_nodes:
        note = (
            f"The files in {folder} are not the published {name}: they have "
            f"{len(dataset.labels):,} nodes, not {SOURCES[name].num_nodes:,}."
        )
        dataset = replace(dataset, stand_in=True, notes=(note, *dataset.notes))
    return mark_stand_in(dataset, folder)
