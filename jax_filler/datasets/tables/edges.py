"""The ends, weights and times of the rows of an edge table."""

import numpy as np

from jax_filler.datasets import limits
from jax_filler.datasets.assembly import RawGraph
from jax_filler.datasets.names import loose
from jax_filler.datasets.tables import roles
from jax_filler.datasets.tables.ids import UNKNOWN, NodeIds
from jax_filler.datasets.tables.numbers import numbers
from jax_filler.datasets.tables.periods import Periods, read_times
from jax_filler.datasets.tables.request import Request
from jax_filler.datasets.tables.table import Table
from jax_filler.datasets.tasks import unused_weights
from jax_filler.datasets.wording import counted, listed, quoted
from jax_filler.errors import InputError

ENDS = ("source", "target")


def read_edges(
    raw: RawGraph, table: Table, ids: NodeIds, periods: Periods | None, request: Request
) -> dict[str, str]:
    """Returns the headers of the two ends."""
    limits.check_edge_count(table.where, len(table.rows))
    columns = _end_columns(table, request)
    ends = {column: ids.nodes_of(table.cells(column)) for column in columns}
    sources, targets = ends.values()
    kept = (sources != UNKNOWN) & (targets != UNKNOWN)
    if not kept.all():
        if not request.drop_unknown_edges:
            raise ids.refuse_unknown(table, ends)
        raw.notes.append(f"Dropped {counted(np.sum(~kept), 'edge')} to unknown nodes.")
    others = roles.named_columns(table, set(columns))
    dated = [c for c in others if loose(table.header[c]) == loose(request.time or "")]
    if periods is not None and raw.arrival is not None and dated:
        times, are_dates = read_times(table, dated[0])
        if are_dates != periods.are_dates:
            raise InputError(f"{table.where}: write {request.time!r} as the node table has it.")
        # Such an edge came later than both its nodes, which would have it when they are scored.
        node_times = np.maximum(periods.times[ids.order], periods.test_from)
        is_old = (raw.arrival[sources] == 0) & (raw.arrival[targets] == 0)
        due = np.maximum(node_times[sources], node_times[targets])
        late = kept & np.where(is_old, times >= due, times > due)
        raw.notes.append(
            f"Dropped {counted(late.sum(), 'edge')} dated in the test period and after both nodes."
        )
        kept &= ~late
        others.remove(dated[0])
    weights = _weights(table, others, request.wanted.weight_column)
    chosen = slice(None) if kept.all() else kept
    raw.sources, raw.targets = sources[chosen], targets[chosen]
    raw.weights = None if weights is None else weights[chosen]
    return {role: table.header[column] for role, column in zip(ENDS, columns, strict=True)}


def _end_columns(table: Table, request: Request) -> list[int]:
    found = [roles.find(table, role, *request.header_of(role)) for role in ENDS]
    named = [column for column, name in enumerate(table.header) if name]
    is_nameless = table.header[:2] in (["0", "1"], ["1", "2"])
    if found == [None, None] and (len(named) == 2 or is_nameless):
        source, target = (quoted(table.header[column]) for column in named[:2])
        table.notes.append(f"Read the edges of {table.name} from column {source} to {target}.")
        return named[:2]
    if lacking := [role for role, column in zip(ENDS, found, strict=True) if column is None]:
        raise roles.missing(table, *lacking)
    if found[0] == found[1]:
        raise InputError("--source-column and --target-column must name different columns.")
    return [column for column in found if column is not None]


def _weights(table: Table, columns: list[int], name: str | None) -> np.ndarray | None:
    """Also notes the columns that are left."""
    others = {column: table.header[column] for column in columns}
    if name is None:
        chosen = [column for column, own in others.items() if "weight" in own.lower()]
        table.notes += [unused_weights(others[column]) for column in chosen]
    else:
        chosen = [column for column, own in others.items() if loose(own) == loose(name)]
        if len(chosen) != 1:
            raise InputError(
                f"{table.where} must have one column {name!r} for the weights, but beside its "
                f"source and target it has {listed(others.values()) or 'none'}."
            )
    if ignored := [own for column, own in others.items() if column not in chosen]:
        table.notes.append(
            f"Ignored {counted(len(ignored), 'column')} of {table.name}: {listed(ignored)}."
        )
    if name is None:
        return None
    advice = "Every edge needs a number as its weight."
    weights = numbers(table, chosen[0], advice)
    if (gaps := np.isnan(weights)).any():
        raise table.error(int(gaps.argmax()), chosen[0], f"the cell is empty. {advice}")
    return weights
