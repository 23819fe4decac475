"""Decides from a `CallTrace` where a repair goes, and what it reads there.

The corrections at the output wrap one method, which must be given the data's edges and return the
outputs. FILLER's corrections wrap the message-passing layers inside that method.

A *step* is one traced call of a method of a submodule. An *entry* is a method whose result is
repaired, and a *site* is a layer that can take FILLER. A `Place` says where a tensor lies among a
call's arguments, and a `Path` where it lies in a result. A *table* is a float matrix with a row for
each node.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.fit.data import (
    NodeType,
    Relation,
    count_links,
    edges_by_relation,
    node_stores,
)
from jax_filler.pytorch.fit.tracing import CallTrace, ModuleStep
from jax_filler.pytorch.repaired.arguments import Path, Place, fetch, leaves
from jax_filler.pytorch.repaired.edges import edge_list, names_by_edge
from jax_filler.pytorch.repaired.record import EdgeArgument, Entry, LayerRepair
from jax_filler.support.pyg_modules import EDGE_DATA, EdgeInput, ends_of, parameters_of


class TorchSite(NamedTuple):
    """A message-passing layer that can take FILLER's correction.

    Attributes:
        name: the layer's name in the model.
        repair: where it gets its node states and its edges.
        widths: the widths of its input and of its output.
        reads_features: whether its input is the nodes' features themselves.
    """

    name: str
    repair: LayerRepair
    widths: tuple[int, int]
    reads_features: bool


def predicting_step(trace: CallTrace) -> ModuleStep:
    """Returns the outermost call that is given the edges and returns the model's result."""
    results = {id(leaf) for _, leaf in leaves(trace.result) if isinstance(leaf, Tensor)}
    for step in _given_edges(trace):
        if results and results <= {id(leaf) for _, leaf in leaves(step.returned)}:
            return step
    raise InputError("`call` must return one of the module's outputs unchanged.")


def encoding_step(trace: CallTrace) -> ModuleStep:
    """Returns a link model's encoder: the innermost call with edges that runs all graph layers."""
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


def _given_edges(trace: CallTrace) -> list[ModuleStep]:
    """Returns the calls that are given the data's own edges, and raises if there is none."""
    if not (steps := [step for step in trace.steps if step.has_edges]):
        raise InputError(
            "The module must be given the data's edges unchanged, since the repair reads them from "
            "its arguments. Transform the data beforehand."
        )
    return steps


def receiving_rows(module: nn.Module, trace: CallTrace, step: ModuleStep) -> tuple[int, ...]:
    """Returns the rows of the data's `edge_index` at which the layers inside `step` aggregate.

    That is row 1 by default. It is row 0 for a layer with `flow="target_to_source"`, or one that is
    given the edges flipped. A model may have layers of both kinds.
    """
    rows, (edges, *others) = set(), edges_by_relation(trace.data).values()
    for layer in (inner for inner in (step, *step.inside) if inner.is_layer):
        row = int(getattr(module.get_submodule(layer.name), "flow", "") != "target_to_source")
        if not others and (found := layer.find(_is_edges)) and found[1] is not edges:
            given, counts = edge_list(found[1]), count_links(found[1], [row])
            is_flip = given.flip(0).equal(edge_list(edges))
            matches = [counts.equal(count_links(edges, [r])) for r in (row, 1 - row)]
            row = 1 - row if is_flip or matches == [False, True] else row
        rows.add(row)
    return tuple(sorted(rows)) or (1,)


def relations_read(trace: CallTrace, step: ModuleStep) -> dict[Relation, Place]:
    """Returns where each relation's edges are among the arguments of `step`, if they are there."""
    places = {id(leaf): place for place, leaf in reversed(step.arguments)}
    return {
        key: places[id(e)] for key, e in edges_by_relation(trace.data).items() if id(e) in places
    }


def features_place(trace: CallTrace, step: ModuleStep, node_type: NodeType) -> Place | None:
    """Returns where `step` gets the features of this type of nodes, or None if it gets none.

    They are the data's `x`, or else a table that it is given instead, such as a projection of `x`.
    """
    store = node_stores(trace.data)[node_type]
    x = store.get("x")
    if x is not None and x.ndim == 2 and (places := [p for p, leaf in step.arguments if leaf is x]):
        return places[0]
    for place, leaf in step.arguments:
        if _is_table(leaf, store.num_nodes) and (node_type is None or node_type in place.path):
            return None if _is_edges(leaf) else place
    return None


def output_path(
    trace: CallTrace, step: ModuleStep, node_type: NodeType, is_encoder: bool
) -> Path | None:
    """Returns where this type's outputs are in the result of `step`, or None if it has none."""
    count = node_stores(trace.data)[node_type].num_nodes
    returned = [(path, leaf) for path, leaf in leaves(step.returned) if isinstance(leaf, Tensor)]
    if is_encoder:  # A variational encoder gives its means first.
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
    trace: CallTrace, step: ModuleStep, node_type: NodeType, rows: Sequence[int], is_encoder: bool
) -> Entry:
    """Describes `step` as the method to repair for this type of nodes, or raises if it cannot be.

    `rows` are the rows of the `edge_index` at which messages arrive. `is_encoder` says that the
    method gives a link model's embeddings, and not the model's result.
    """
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
        EdgeArgument(place, receivers, relation[0] == relation[2])
        for relation, place in relations_read(trace, step).items()
        if (receivers := tuple(row for row in rows if relation[::2][row] == node_type))
    )
    by_edge = _by_edge(trace, step, edges[0].place, features) if node_type is None else ()
    return Entry(step.method, features, edges, output, "", by_edge)


def _by_edge(
    trace: CallTrace, step: ModuleStep, edges: Place, features: Place
) -> tuple[Place, ...]:
    """Returns the places of the other arguments that have a row for each edge.

    They are known by their length. An optional one that the traced call left out, such as
    `edge_weight`, is known by its name.
    """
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


def layers_within(step: ModuleStep) -> tuple[str, ...]:
    """Returns the graph layers that `step` runs or, in a model without PyG's, its submodules."""
    inside = [inner for inner in step.inside if inner.name != step.name]
    return tuple(dict.fromkeys(s.name for s in [s for s in inside if s.is_layer] or inside))


def expects_normalised_weights(module: nn.Module, step: ModuleStep) -> bool:
    """Whether a layer is given edge weights, and was made with `normalize=False`."""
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
    trace: CallTrace, step: ModuleStep, rows: Sequence[int], features: Tensor
) -> tuple[list[TorchSite], list[str]]:
    """Returns the layers that can take FILLER, and a note on each one that cannot.

    The graph must have one type of nodes. `rows` are the rows of the `edge_index` at which
    messages arrive.
    """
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


def _site(layer: ModuleStep, x: Tensor, degree: Tensor, rows: Sequence[int]) -> TorchSite | str:
    """Returns the layer as a site, or the reason why it cannot be one.

    The layer's edges must give each node the `degree` that it has in the data, self loops aside.
    FILLER reads the degrees from those edges on every call.
    """

    def is_states(value: object) -> TypeGuard[Tensor]:
        return _is_table(value, len(x)) and value.layout == torch.strided

    if not (states := layer.find(is_states)) or not is_states(layer.returned):
        return "it does not take and give a dense row for each node"
    (place, h), edges = states, layer.find(_is_edges)
    for receivers in (tuple(rows), tuple(1 - row for row in rows)):
        if edges and count_links(edges[1], receivers).equal(degree):
            repair = LayerRepair(place, EdgeArgument(edges[0], receivers, True))
            is_x = h.shape == x.shape and h.to(x).equal(x)
            return TorchSite(layer.name, repair, (h.shape[1], layer.returned.shape[1]), is_x)
    return "it is not given the graph's edges"


def _is_table(value: object, *counts: int) -> TypeGuard[Tensor]:
    """Whether the value is a float matrix whose number of rows is among the `counts`."""
    if not isinstance(value, Tensor):
        return False
    return value.ndim == 2 and value.is_floating_point() and len(value) in counts


def _is_edges(value: object) -> TypeGuard[EdgeInput]:
    """Whether the value looks like an `edge_index` or a sparse adjacency."""
    if not isinstance(value, Tensor):
        return hasattr(value, "coo")
    if value.layout != torch.strided:
        return value.shape[0] == value.shape[1]
    return value.ndim == 2 and len(value) == 2 and value.dtype in (torch.int32, torch.int64)
