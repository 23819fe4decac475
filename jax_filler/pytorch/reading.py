"""What a trace says of a model: where a repair applies, what it reads, and its FILLER sites."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.argument_paths import Path, Place, fetch, leaves
from jax_filler.pytorch.call_trace import Step, Trace
from jax_filler.pytorch.data import NodeType, Relation, count_links, edges_by_relation, node_stores
from jax_filler.pytorch.edge_changes import names_by_edge
from jax_filler.pytorch.layout import Edges, Entry, LayerRepair
from jax_filler.support.pyg_modules import EDGE_DATA, ends_of, parameters_of


class TorchSite(NamedTuple):
    name: str
    repair: LayerRepair
    widths: tuple[int, int]
    reads_features: bool


def predicting_step(trace: Trace) -> Step:
    """The outermost one that is given the edges and returns the call's result."""
    results = {id(leaf) for _, leaf in leaves(trace.result) if isinstance(leaf, Tensor)}
    for step in _given_edges(trace):
        if results and results <= {id(leaf) for _, leaf in leaves(step.returned)}:
            return step
    raise InputError("`call` must return one of the module's outputs unchanged.")


def encoding_step(trace: Trace) -> Step:
    """Of a link model, the innermost one that is given the edges and runs each graph layer."""
    steps = _given_edges(trace)
    layers = {id(step) for step in trace.steps if step.is_layer}
    counts = {store.num_nodes for store in node_stores(trace.data).values()}
    for step in steps[::-1] if layers else steps:
        has_rows = any(_is_table(leaf, *counts) for _, leaf in leaves(step.returned))
        if has_rows and layers <= set(map(id, (step, *step.inside))):
            return step
    raise InputError(
        "A link model is repaired at its embeddings, so it needs a submodule or a method, such as "
        "`encoder` or `encode`, that is given the edges and returns a row for each node."
    )


def _given_edges(trace: Trace) -> list[Step]:
    if not (steps := [step for step in trace.steps if step.has_edges]):
        raise InputError(
            "The module must be given the data's edges unchanged, since the repair reads them from "
            "its arguments. Transform the data beforehand."
        )
    return steps


def receiving_rows(module: nn.Module, trace: Trace, step: Step) -> tuple[int, ...]:
    """Those of `edge_index` at which the model's layers aggregate, by their `flow` or a flip."""
    rows, (edges, *others) = set(), edges_by_relation(trace.data).values()
    for layer in (inner for inner in (step, *step.inside) if inner.is_layer):
        row = int(getattr(module.get_submodule(layer.name), "flow", "") != "target_to_source")
        if not others and (found := layer.find(_is_edges)) and found[1] is not edges:
            given, counts = torch.stack(ends_of(found[1])[:2]), count_links(found[1], [row])
            is_flip = given.flip(0).equal(torch.stack(ends_of(edges)[:2]))
            matches = [counts.equal(count_links(edges, [r])) for r in (row, 1 - row)]
            row = 1 - row if is_flip or matches == [False, True] else row
        rows.add(row)
    return tuple(sorted(rows)) or (1,)


def relations_read(trace: Trace, step: Step) -> dict[Relation, Place]:
    places = {id(leaf): place for place, leaf in reversed(step.arguments)}
    return {
        key: places[id(e)] for key, e in edges_by_relation(trace.data).items() if id(e) in places
    }


def features_place(trace: Trace, step: Step, node_type: NodeType) -> Place | None:
    """Of the data's `x`, or else of what the step is given in its stead, such as a projection."""
    store = node_stores(trace.data)[node_type]
    if (x := store.get("x")) is not None and x.ndim == 2 and (found := step.find(lambda v: v is x)):
        return found[0]
    for place, leaf in step.arguments:
        if _is_table(leaf, store.num_nodes) and (node_type is None or node_type in place.path):
            return None if _is_edges(leaf) else place
    return None


def output_path(trace: Trace, step: Step, node_type: NodeType, is_encoder: bool) -> Path | None:
    """In what the step returns. None if that has no rows for the type."""
    count = node_stores(trace.data)[node_type].num_nodes
    returned = [(path, leaf) for path, leaf in leaves(step.returned) if isinstance(leaf, Tensor)]
    if is_encoder:  # a variational one gives its means first
        tables = [path for path, leaf in returned if _is_table(leaf, count)]
        return next(iter([path for path in tables if node_type in path] or tables), None)
    results = [(path, leaf) for path, leaf in leaves(trace.result) if isinstance(leaf, Tensor)]
    if any(key in node_stores(trace.data) for path, _ in results for key in path):
        results = [(path, leaf) for path, leaf in results if node_type in path]
    if len(results) > 1:
        raise InputError(
            "The module returns several things. Say which holds its predictions, as in "
            "call=lambda module, data: module(data.x, data.edge_index)[0]."
        )
    return next((path for path, leaf in returned for _, result in results if leaf is result), None)


def entry_of(
    trace: Trace, step: Step, node_type: NodeType, rows: Sequence[int], is_encoder: bool
) -> Entry:
    nodes = "node" if node_type is None else f"{node_type!r} node"
    if (features := features_place(trace, step, node_type)) is None:
        raise InputError(f"The repair needs features: give the module an `x` for each {nodes}.")
    if (output := output_path(trace, step, node_type, is_encoder)) is None:
        raise InputError(f"The module must give a row for each {nodes}, but gives none.")
    store, shape = node_stores(trace.data)[node_type], fetch(step.returned, output).shape
    if (
        len(shape) not in (1, 2)
        or not store.get("batch_size", store.num_nodes) <= shape[0] <= store.num_nodes
    ):
        raise InputError(
            f"The module must give a row for each of the {store.num_nodes} {nodes}s, not "
            f"{list(shape)}."
        )
    edges = tuple(
        Edges(place, receivers, relation[0] == relation[2])
        for relation, place in relations_read(trace, step).items()
        if (receivers := tuple(row for row in rows if relation[::2][row] == node_type))
    )
    by_edge = _by_edge(trace, step, edges[0].place, features) if node_type is None else ()
    return Entry(step.method, features, edges, output, "", by_edge)


def _by_edge(trace: Trace, step: Step, edges: Place, features: Place) -> tuple[Place, ...]:
    """By their length in the trace. One that the call left out is known by its name."""
    (store,), (given,) = trace.data.edge_stores, edges_by_relation(trace.data).values()
    count = len(ends_of(given)[0])
    others = {id(store[name]) for name in set(store) - set(names_by_edge(store, count))}
    found = [
        place
        for place, leaf in step.arguments
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) and id(leaf) not in others
        if place != features and leaf is not given
        if not (edges.path[-1:] in (("edge_index",), ("adj_t",)) and place[:2] == edges[:2])
    ]
    passed = {place.name for place, leaf in step.arguments if leaf is not None}
    left_out = (name for name in step.names if name in EDGE_DATA and name not in passed)
    return (*found, *(Place(step.names.index(name), name, ()) for name in left_out))


def layers_within(step: Step) -> tuple[str, ...]:
    """What runs the model: its graph layers, or in one written without PyG, all its submodules."""
    inside = [inner for inner in step.inside if inner.name != step.name]
    return tuple(dict.fromkeys(s.name for s in [s for s in inside if s.is_layer] or inside))


def expects_normalised_weights(module: nn.Module, step: Step) -> bool:
    """Whether a layer that could normalise the weights that it is given was told not to."""
    for inner in (inner for inner in (step, *step.inside) if inner.is_layer):
        layer = module.get_submodule(inner.name)
        takes_weights = any(p.name == "edge_weight" for p in parameters_of(layer.forward))
        has_weights = any(
            leaf is not None
            if place.name == "edge_weight"
            else _is_edges(leaf) and ends_of(leaf)[2] is not None
            for place, leaf in inner.arguments
        )
        if getattr(layer, "normalize", True) is False and takes_weights and has_weights:
            return True
    return False


def filler_sites(
    trace: Trace, step: Step, rows: Sequence[int], features: Tensor
) -> tuple[list[TorchSite], list[str]]:
    """Of a graph with one type of nodes; and for each other layer, why it is none."""
    (edges,) = edges_by_relation(trace.data).values()
    runs = collections.Counter(inner.name for inner in trace.steps if inner.is_layer)
    layers = {inner.name: inner for inner in (step, *step.inside) if inner.is_layer}
    sites, notes, degree = [], [], count_links(edges, rows)
    for name, layer in layers.items():
        site = "it runs more than once" if runs[name] > 1 else _site(layer, features, degree, rows)
        if isinstance(site, str):
            notes.append(f"FILLER leaves the layer {name!r} alone: {site}.")
        else:
            sites.append(site)
    return sites, notes


def _site(layer: Step, x: Tensor, degree: Tensor, rows: Sequence[int]) -> TorchSite | str:
    """The site, or why the layer is none. Whatever loops it gets, its links must be the graph's."""

    def is_states(value: Any) -> bool:
        return _is_table(value, len(x)) and value.layout == torch.strided

    if not (states := layer.find(is_states)) or not is_states(layer.returned):
        return "it does not take and give a dense row for each node"
    (place, h), edges = states, layer.find(_is_edges)
    for receivers in (tuple(rows), tuple(1 - row for row in rows)) if edges else ():
        if edges and count_links(edges[1], receivers).equal(degree):
            repair = LayerRepair(place, Edges(edges[0], receivers, True))
            is_x = h.shape == x.shape and h.to(x).equal(x)
            return TorchSite(layer.name, repair, (h.shape[1], layer.returned.shape[1]), is_x)
    return "it is not given the graph's edges"


def _is_table(value: Any, *counts: int) -> bool:
    is_matrix = isinstance(value, Tensor) and value.ndim == 2
    return is_matrix and value.is_floating_point() and len(value) in counts


def _is_edges(value: Any) -> bool:
    if not isinstance(value, Tensor):
        return hasattr(value, "coo")
    if value.layout != torch.strided:
        return value.shape[0] == value.shape[1]
    return value.ndim == 2 and len(value) == 2 and value.dtype in (torch.int32, torch.int64)
