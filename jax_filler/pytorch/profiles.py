"""The profile of the graph that a module was hardened on, in the form that `drift` compares."""

import json
from collections.abc import Mapping
from typing import Any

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
from jax_filler.pytorch.data import NodeType, PygData, Source, node_stores
from jax_filler.pytorch.hardened import Repairs
from jax_filler.pytorch.layout import BUFFER, PROFILES, Layout, as_text, from_json
from jax_filler.pytorch.model import TorchModel
from jax_filler.pytorch.numbering import Numbering

# Of one type of nodes, as JSON holds it. See docs/reference/file-formats.md.
Record = dict[str, Any]


def with_training_profile(repairs: Repairs, model: TorchModel) -> Repairs:
    """It is of the data's own `x`, which `drift` is given too, even if the repair reads another."""
    runner, node_type = model.runner, model.node_type
    features = _features(runner.source.data, node_type)
    rows = np.asarray(dense(model.graph.nodes))[: model.numbering.count]
    record: Record = {
        "node_type": node_type,
        "relations": runner.relations,
        "receivers": runner.receivers,
        "repairs_x": np.array_equal(to_numpy(features), rows),
    }
    screen = _screen(
        record, repairs.layout, {".".join(k).lstrip("."): v for k, v in repairs.buffers.items()}
    )
    arrays = graph_profile(screen, model.numbering.graph(features))
    record["arrays"] = {name: array.tolist() for name, array in arrays.items()}
    others = [r for r in json.loads(repairs.profiles or "[]") if r["node_type"] != node_type]
    return repairs._replace(profiles=json.dumps([*others, record]))


def as_params_and_graph(
    hardened: nn.Module | Mapping[str, Tensor], given: PygData | GraphLike, node_type: str | None
) -> tuple[Params, Graph]:
    """The module's profile and screen as params, and the graph as its repair counts the edges."""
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
    profile = {name: np.float32(values) for name, values in record["arrays"].items()}
    return {**screen, PROFILE: profile}, _graph(record, given)


def _record_for(records: list[Record], node_type: str | None) -> Record:
    found = [record for record in records if node_type in (None, record["node_type"])]
    if len(found) == 1:
        return found[0]
    if records[0]["node_type"] is None:
        raise InputError("node_type is for a PyTorch module that was hardened on a HeteroData.")
    names = ", ".join(record["node_type"] for record in records)
    raise InputError(f"Pass a node_type that the PyTorch module was hardened for: {names}.")


def _graph(record: Record, given: Any) -> Graph:
    node_type, is_pyg = record["node_type"], hasattr(given, "edge_stores")
    if not is_pyg and node_type is None and record["receivers"] == [1]:
        return prepare(given)
    if not is_pyg or node_type not in node_stores(given):
        wanted = "Data" if node_type is None else f"HeteroData with {node_type!r} nodes"
        raise InputError(f"For this PyTorch module, pass the graph as a PyG {wanted}.")
    source = Source(given, None, None, False)
    if not (relations := [r for r in source.edges if list(r) in record["relations"]]):
        raise InputError("The data has none of the relations that the PyTorch module reads.")
    numbering = Numbering(source, node_type, relations, record["receivers"])
    return numbering.graph(_features(given, node_type))


def _features(data: PygData, node_type: NodeType) -> Tensor:
    """One constant column for nodes without features, such as those with learnt embeddings."""
    store = node_stores(data)[node_type]
    x = store.get("x")
    if x is None or x.ndim != 2:
        return torch.zeros(store.num_nodes, 1)
    return x.detach().to_dense().float().cpu()


def _screen(record: Record, layout: Layout, buffers: Mapping[str, Tensor]) -> Params:
    """Params with the module's screen alone, if it has one that reads the data's `x`."""
    for output in layout.outputs if record["repairs_x"] else ():
        if names := output.buffers.get("screen"):
            keys = {name: f"{output.owner}.{buffer}".lstrip(".") for name, buffer in names.items()}
            arrays = {name: to_numpy(buffers[key].float()) for name, key in keys.items()}
            return {"corrections": {GRAPH: {"screen": arrays}}}
    return {}
