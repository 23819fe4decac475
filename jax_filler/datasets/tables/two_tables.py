"""Users and items in a table each, with their own ids and columns."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.matrices import Matrix
from jax_filler.datasets.names import as_names, loose
from jax_filler.datasets.request import Request
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.edges import ENDS, read_edges
from jax_filler.datasets.tables.encoding import encode, read_as_in_training
from jax_filler.datasets.tables.features import free_columns, side_by_side
from jax_filler.datasets.tables.fitting import fit_columns
from jax_filler.datasets.tables.ids import NodeIds, distinct_ids
from jax_filler.datasets.tables.opening import open_edges, open_nodes
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.transform import KINDS, FeatureTransform, Kinds
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError


class _Kind(NamedTuple):
    name: str
    ids: NodeIds
    is_given: bool


def read_two_tables(
    sources: tuple[object, object], edge_source: object, request: Request
) -> RawGraph:
    """The users come first. A kind whose source is None has the ids that the edges name."""
    notes: list[str] = []
    given = {
        kind: _open(kind, source, request, notes)
        for kind, source in zip(KINDS, sources, strict=True)
        if source is not None
    }
    finders = [_end_finder(kind, given.get(kind), request) for kind in KINDS]
    known = [given.get(kind) for kind in KINDS]
    table = open_edges(edge_source, finders, known, notes, bool(request.source))
    columns = _end_columns(table, finders, request)
    users, items = kinds = [
        _Kind(kind, given.get(kind) or distinct_ids(table, column), kind in given)
        for kind, column in zip(KINDS, columns, strict=True)
    ]
    tables = [ids.table for ids in given.values()]
    _check_names(tables, table, request)
    notes += [_origin(kind, table, column) for kind, column in zip(kinds, columns, strict=True)]
    edges = read_edges(table, columns, (users.ids, items.ids), tables, None, request)

    transforms, features = zip(*(_features(kind, request) for kind in kinds), strict=True)
    headers = {kind: ids.header for kind, ids in given.items()} | edges.headers
    transform = replace(
        FeatureTransform.joined(transforms),
        headers=headers,
        directed=request.directed,
        kinds=Kinds("tables"),
    )
    counts = [len(kind.ids.texts) for kind in kinds]
    return RawGraph(
        side_by_side(*features),
        edges.sources,
        edges.targets + counts[0],
        labels=None,
        node_ids=(*users.ids.texts.to_pylist(), *items.ids.texts.to_pylist()),
        feature_names=transform.feature_names,
        notes=notes,
        weights=edges.weights,
        task="link",
        columns=transform,
        is_item=np.repeat([False, True], counts),
    )


def _open(kind: str, source: object, request: Request, notes: list[str]) -> NodeIds:
    given, former = request.header_of(kind)
    find = roles.finder(kind, given, request.id, former)
    table = open_nodes(source, find, given or request.id, former, notes, kind)
    if (column := roles.only(table, kind, find(table.header))) is None:
        raise roles.missing(table, kind)
    return NodeIds(table, column, f"--{kind}-column")


def _end_finder(kind: str, ids: NodeIds | None, request: Request) -> roles.Finder:
    """The edges' source is the user, and their target the item."""
    end = ENDS[KINDS.index(kind)]
    given, former = request.header_of(end)
    own = ids.header if ids and loose(ids.header) != "id" and ids.table.has_header else None
    by_kind = roles.finder(kind, request.header_of(kind)[0], former, own)

    def find(header: list[str]) -> list[int]:
        if given is not None:
            return roles.called(header, given)
        unnumbered = ["" if loose(name) == "id" else name for name in header]  # the edges' own ids
        return by_kind(unnumbered) or roles.candidates(header, end)

    return find


def _end_columns(table: Table, finders: list[roles.Finder], request: Request) -> list[int]:
    for end in ENDS:
        if (name := getattr(request, end)) is not None:
            roles.named(table, name, f"--{end}-column")
    found = [
        roles.only(table, k, find(table.header)) for k, find in zip(KINDS, finders, strict=True)
    ]
    named = [column for column, name in enumerate(table.header) if name]
    if len(named) == 2 or table.header[:2] in (["0", "1"], ["1", "2"]):
        spare = iter(column for column in named if column not in found)
        found = [next(spare) if column is None else column for column in found]
    if lacking := [kind for kind, column in zip(KINDS, found, strict=True) if column is None]:
        raise roles.missing(table, *lacking)
    if found[0] == found[1]:
        raise InputError(
            f"{table.where}: {quoted(table.header[found[0] or 0])} cannot hold both the users and "
            "the items. Name their columns: --source-column NAME --target-column NAME."
        )
    return [column for column in found if column is not None]


def _check_names(tables: list[Table], edges: Table, request: Request) -> None:
    """A name in an option need not be in every table, but must be in one."""
    headers = [name for table in tables for name in table.header]
    options = {
        "--user-column": (request.user_column, [*headers, *edges.header]),
        "--item-column": (request.item_column, [*headers, *edges.header]),
        "--ignore-columns": (request.ignore, [*headers, *edges.header]),
        "--id-column": (request.id, headers),
        "--label-column": (request.label, headers),
        "--category-columns": (request.categories, headers),
        "--text-columns": (request.text, headers),
    }
    for flag, (names, present) in options.items():
        if lacking := [name for name in as_names(names) if not roles.called(present, name)]:
            raise InputError(
                f"No table has the column {listed(lacking)} for {flag}. They have "
                f"{listed(dict.fromkeys(present), 30) or 'only edges'}."
            )


def _origin(kind: _Kind, edges: Table, column: int) -> str:
    count, end = counted(len(kind.ids.texts), kind.name), quoted(edges.header[column])
    if not kind.is_given:
        return f"Took {count} from {end} of {edges.name}."
    return (
        f"Took {count} from {quoted(kind.ids.header)} of {kind.ids.table.name}, and their edges "
        f"from {end} of {edges.name}."
    )


def _features(kind: _Kind, request: Request) -> tuple[FeatureTransform, Matrix]:
    ids, table = kind.ids, replace(kind.ids.table, notes=[])

    def own(names: object) -> list[str]:
        return [name for name in as_names(names) if roles.called(table.header, name)]

    labels = {c for name in own(request.label) for c in roles.called(table.header, name)}
    free = [column for column in free_columns(table, ids.column, request) if column not in labels]
    if request.columns is None:
        text = None if request.text is None else own(request.text)
        options = replace(request, categories=own(request.categories), text=text)
        transform, cells = fit_columns(table, free, ids.order, None, options, kind.name)
    else:
        transform = request.columns.of_kind(kind.name)
        if len(transform.columns) > 1 and not kind.is_given:
            raise InputError(
                f"The model was trained on columns of the {kind.name}s. Give their table: "
                f"--{kind.name}s FILE."
            )
        cells = read_as_in_training(table, free, free, transform)
    ids.table.notes += [f"{kind.name.title()}s: {note}" for note in table.notes]
    return transform, encode(table.where, transform, cells, ids.order)
