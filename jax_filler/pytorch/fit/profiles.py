"""Records the graph that a module was hardened on, and reads that record for `drift`.

A profile summarises the degrees and the features of one type of nodes. `drift` compares a later
graph with it.
"""

import json
from collections.abc import Mapping
from typing import TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from jax_filler.adapters.tensors import to_numpy
from jax_filler.core import Params
from jax_filler.core.contract import GRAPH
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare
from jax_filler.graph.features import dense
from jax_filler.methods.profile import graph_profile
from jax_filler.params.layout import PROFILE
from jax_filler.pytorch.fit.data import GivenData, NodeType, PygData, node_stores
from jax_filler.pytorch.fit.model import Numbering, TorchModel
from jax_filler.pytorch.repaired.assembly import Repairs
from jax_filler.pytorch.repaired.record import (
    BUFFER,
    PROFILES,
    RepairPlan,
    as_text,
    from_json,
    state_key,
)


class TypeProfile(TypedDict):
    """The profile of one type of nodes, as the state dict's JSON holds it.

    Attributes:
        relations: the relations that count towards a degree.
        receivers: the rows of their `edge_index` at which messages arrive.
        repairs_x: whether the repair reads the data's own `x`, and not a projection of it.
        arrays: the profile itself, as lists: the number of nodes, the degrees' mean and
            distribution, each feature's range, and the share of edges that a screen doubts.
    """

    node_type: NodeType
    relations: list[list[str | None]]
    receivers: list[int]
    repairs_x: bool
    arrays: dict[str, list[float]]


def with_training_profile(repairs: Repairs, model: TorchModel) -> Repairs:
    """Returns the repairs with a profile of the model's type of nodes in its training graph.

    The profile is of the data's own `x`, which `drift` will be given too, even if the repair reads
    a projection of it.
    """
    runner, node_type = model.runner, model.node_type
    features = _features(runner.source.data, node_type)
    rows = np.asarray(dense(model.graph.nodes))[: model.numbering.count]
    record = TypeProfile(
        node_type=node_type,
        relations=[list(relation) for relation in runner.relations],
        receivers=list(runner.receivers),
        repairs_x=np.array_equal(to_numpy(features), rows),
        arrays={},
    )
    buffers = {state_key(*key): values for key, values in repairs.buffers.items()}
    screen = _screen(record, repairs.plan, buffers)
    arrays = graph_profile(screen, model.numbering.graph(features))
    record["arrays"] = {name: array.tolist() for name, array in arrays.items()}
    others = [r for r in json.loads(repairs.profiles or "[]") if r["node_type"] != node_type]
    return repairs._replace(profiles=json.dumps([*others, record]))


def as_params_and_graph(
    hardened: nn.Module | Mapping[str, Tensor], given: PygData | GraphLike, node_type: str | None
) -> tuple[Params, Graph]:
    """Converts a hardened module or its state dict, and a graph, to what `drift` takes in JAX.

    The params hold the module's profile and its screen. The graph has the edges that the repair
    counts.
    """
    if isinstance(hardened, nn.Module):
        hardened = getattr(hardened, "_orig_mod", hardened).state_dict()
    assert isinstance(hardened, Mapping)
    if PROFILES not in hardened:
        raise InputError(
            "This PyTorch module has no profile of its training graph to compare with. "
            "`jax_filler.pytorch.harden` records one, also with `methods=()`. Pass the module "
            "that it returns or its state dict, and not a scripted or exported form."
        )
    record = _record_for(json.loads(as_text(hardened[PROFILES])), node_type)
    screen = _screen(record, from_json(as_text(hardened[BUFFER])), hardened)
    profile = {name: np.asarray(values, np.float32) for name, values in record["arrays"].items()}
    return {**screen, PROFILE: profile}, _graph(record, given)


def _record_for(records: list[TypeProfile], node_type: str | None) -> TypeProfile:
    """Returns the profile of this type of nodes, or the only one if no type is named."""
    found = [record for record in records if node_type in (None, record["node_type"])]
    if len(found) == 1:
        return found[0]
    if records[0]["node_type"] is None:
        raise InputError("node_type is for a PyTorch module that was hardened on a HeteroData.")
    names = ", ".join(str(record["node_type"]) for record in records)
    raise InputError(f"Pass a node_type that the PyTorch module was hardened for: {names}.")


def _graph(record: TypeProfile, given: PygData | GraphLike) -> Graph:
    """Returns the `given` graph with the relations and directions that the profile counted."""
    node_type, is_pyg = record["node_type"], hasattr(given, "edge_stores")
    if not is_pyg and node_type is None and record["receivers"] == [1]:
        return prepare(given)
    if not is_pyg or node_type not in node_stores(given):
        wanted = "Data" if node_type is None else f"HeteroData with {node_type!r} nodes"
        raise InputError(f"For this PyTorch module, pass the graph as a PyG {wanted}.")
    source = GivenData(given, None, None, False)
    if not (relations := [r for r in source.edges if list(r) in record["relations"]]):
        raise InputError("The data has none of the relations that the PyTorch module reads.")
    numbering = Numbering(source, node_type, relations, record["receivers"])
    return numbering.graph(_features(given, node_type))


def _features(data: PygData, node_type: NodeType) -> Tensor:
    """Returns the nodes' `x` on the CPU, or one constant column for nodes without features."""
    store = node_stores(data)[node_type]
    x = store.get("x")
    if x is None or x.ndim != 2:
        return torch.zeros(store.num_nodes, 1)
    return x.detach().to_dense().float().cpu()


def _screen(record: TypeProfile, plan: RepairPlan, buffers: Mapping[str, Tensor]) -> Params:
    """Returns params with only the module's screen, if it has one that reads the data's `x`."""
    for output in plan.outputs if record["repairs_x"] else ():
        if names := output.buffers.get("screen"):
            keys = {name: state_key(output.owner, buffer) for name, buffer in names.items()}
            arrays = {name: to_numpy(buffers[key].float()) for name, key in keys.items()}
            return {"corrections": {GRAPH: {"screen": arrays}}}
    return {}
