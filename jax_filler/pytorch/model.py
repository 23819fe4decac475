"""A torch module as a `Model`. Compiled fits call back into torch for each layer."""

import contextlib
import functools
import threading
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from jax_filler import unstable
from jax_filler.core import Hook, Params, Site, corrected
from jax_filler.core.kinds.blend import MOST_HOPS
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import dense
from jax_filler.pytorch import reading
from jax_filler.pytorch.argument_paths import argument, with_argument
from jax_filler.pytorch.call_trace import intercepted
from jax_filler.pytorch.data import NodeType, PygData
from jax_filler.pytorch.numbering import Numbering
from jax_filler.pytorch.runner import ReachedError, Runner
from jax_filler.pytorch.terms import as_outputs


class TorchModel:
    """The module's outputs for one type of nodes. Its params hold corrections only.

    Attributes:
        graph: in which the nodes of other types are padding that sends and receives.
        entry: where the module gives these outputs.
        intact: the outputs on the data as it is.
        num_graph_layers: how many hops its batches must cover, as far as its layers show that.
        deployed: the module with the earlier repairs that a fit replaces, if it had any.
        notes: which layers are no sites for FILLER, and why.
    """

    def __init__(self, runner: Runner, node_type: NodeType) -> None:
        self.runner, self.node_type, self._lock = runner, node_type, threading.Lock()
        self.entry = runner.entry(node_type)
        # A decoder also needs the other end of each pair.
        self._outputs = {node_type: self.entry.output} | runner.paired_outputs()
        features, outputs = runner.rows(runner.source.shifted({}), self._outputs, self.entry)
        self.intact = outputs[node_type]
        self.widths = {name: as_outputs(rows, "").shape[1] for name, rows in outputs.items()}
        self.num_classes = max(self.widths.values())
        self.numbering = Numbering(runner.source, node_type, runner.relations, runner.receivers)
        self.graph = self.numbering.graph(features)
        self.sites, self.notes = self._find_sites(features)
        layers = [step for step in (runner.step, *runner.step.inside) if step.is_layer]
        self.num_graph_layers = len(layers) or MOST_HOPS
        self.deployed: nn.Module | None = None
        if runner.source.loader is None:  # an error here is clearer than one out of a program
            edgeless = self.numbering.kept(
                torch.zeros(len(self.graph.whole.slots), dtype=torch.bool)
            )
            alone, _ = runner.rows(runner.source.shifted(edgeless), self._outputs, self.entry)
            if not alone.allclose(features, rtol=1e-2, atol=1e-6):
                raise InputError(
                    "The features that the module is given change with the edges, or at random. "
                    "Compute them inside the module, or beforehand."
                )

    def _find_sites(self, features: Tensor) -> tuple[list[reading.TorchSite], list[str]]:
        if self.runner.source.loader is not None:
            return [], ["FILLER needs the whole graph in one pass, so a loader rules it out."]
        if self.node_type is not None:
            return [], ["FILLER needs one type of nodes."]
        runner = self.runner
        return reading.filler_sites(runner.trace, runner.step, runner.receivers, features)

    def close(self) -> None:
        """JAX's caches keep this object, but need not keep the module and the data."""
        vars(self).clear()

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        return corrected(self, params, prepare(graph))

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        inputs: tuple[Features, ...] = ()
        done: tuple[jax.Array, ...] = ()
        for site in self.sites:
            width = site.widths[0]
            h = graph.nodes if site.reads_features else self._ask("input", width, graph, done)
            inputs += (h,)
            aggregate = functools.partial(self._aggregate, done, h)
            done += (hook(Site(site.name, aggregate, graph, inputs)),)
        return self._ask("outputs", self.num_classes, graph, done)

    def _aggregate(self, done: Sequence[Any], given: Features, graph: Graph, h: Features) -> Any:
        site = self.sites[len(done)]
        is_known = site.reads_features and h is given
        return self._ask("result", site.widths[1], graph, done, None if is_known else dense(h))

    def _ask(self, what: str, width: int, graph: Graph, done: Sequence[Any], h: Any = None) -> Any:
        shape, edges = (
            jax.ShapeDtypeStruct((graph.num_nodes, width), jnp.float32),
            self.edges(graph),
        )
        return unstable.call_host(functools.partial(self._answer, what), shape, edges, done, h)

    def edges(self, graph: Graph) -> tuple[jax.Array, jax.Array]:
        """Which of a shifted graph's edges are present, and the ends of those that it gained."""
        slots = graph.whole.slots
        ends = jnp.stack([graph.index.cols[slots], graph.index.rows[slots]])
        return graph.links[slots] | (ends[0] == ends[1]), ends[:, len(self.graph.whole.slots) :]

    def data_with(self, present: Tensor, ends: Tensor) -> PygData:
        """The data with these `edges`."""
        present, numbering = present.cpu(), self.numbering
        return self.runner.source.shifted(
            numbering.kept(present), numbering.added(present, ends.cpu())
        )

    def data_on(self, graph: Graph) -> PygData:
        """The data with the edges of this shifted graph."""
        return self.data_with(*(torch.tensor(np.asarray(array)) for array in self.edges(graph)))

    def deployed_outputs(self, graph: Graph) -> np.ndarray:
        """Those of the `deployed` module."""
        assert self.deployed is not None
        return self.outputs(self.deployed, self.data_on(graph)).numpy()

    @torch.no_grad()
    def _answer(self, what: str, *arrays: Any) -> np.ndarray:
        """The first sites give `done` without running. The next one ends the pass."""
        edges, done, h = jax.tree.map(torch.from_dlpack, arrays)

        def steer(position: int, original: Any, /, *args: Any, **kwargs: Any) -> Tensor:
            place = self.sites[position].repair.input
            states = argument(place, args, kwargs)
            if position < len(done):
                return done[position].to(states, copy=True)  # what follows may work in place
            if what == "input":
                raise ReachedError(states)
            if h is not None:
                args, kwargs = with_argument(place, args, kwargs, h.to(states, copy=True))
            raise ReachedError(original(*args, **kwargs))

        with self._lock, contextlib.ExitStack() as stack:
            for position, site in enumerate(self.sites[: len(done) + 1]):
                layer = self.runner.module.get_submodule(site.name)
                stack.enter_context(
                    intercepted(layer, "forward", functools.partial(steer, position))
                )
            data = self.data_with(*edges)
            try:
                return self.outputs(self.runner.module, data).numpy()
            except ReachedError as reached:
                return reached.args[0].float().cpu().numpy()

    def outputs(self, module: nn.Module, data: Any) -> Tensor:
        """`[graph's nodes, width]`, of the module or of a hardened copy."""
        whole = torch.zeros(self.graph.num_nodes, self.num_classes)
        for name, rows in self.runner.rows(data, self._outputs, None, module)[1].items():
            whole[self.numbering.rows[name], : self.widths[name]] = as_outputs(
                rows, self.entry.squash
            )
        return whole
