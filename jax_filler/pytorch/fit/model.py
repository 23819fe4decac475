"""Presents a torch module and its data to the JAX fits, as a `Model` and a `Graph`.

The fits are compiled by JAX, and call back into torch whenever they need a layer's input, its
result or the model's outputs. They change the `Graph`'s edges, and each callback makes the same
change to a copy of the caller's data.

A *site* is a message-passing layer that can take FILLER's correction. A *shifted* graph is the
training graph with edges removed or added. The JAX side walks through the sites in order, and
`done` holds the corrected results of those that it has passed. Each callback runs the module from
its start, with those layers' results replaced by `done`.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from jax_filler import unstable
from jax_filler.adapters.tensors import to_numpy
from jax_filler.core import Hook, Params, Site, corrected
from jax_filler.core.kinds.blend import MOST_HOPS
from jax_filler.datasets.dataset import single_graph
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import dense
from jax_filler.ops import backends
from jax_filler.pytorch.fit import reading
from jax_filler.pytorch.fit.data import GivenData, NodeType, PygData, Relation, node_stores
from jax_filler.pytorch.fit.runner import ReachedError, Runner
from jax_filler.pytorch.fit.tracing import intercepted
from jax_filler.pytorch.repaired.arguments import argument, with_argument
from jax_filler.pytorch.repaired.equations import as_outputs
from jax_filler.support.pyg_modules import ends_of

# What a compiled fit asks of the module: the next site's input, that site's result, or the outputs.
Question = Literal["input", "result", "outputs"]

# The model that answers the callbacks of compiled programs. So fits run one at a time.
_answering: list["TorchModel"] = []
_ONE_FIT_AT_A_TIME = threading.Lock()


class Numbering:
    """Numbers the nodes of all types and the edges of all relations as those of one `Graph`.

    The nodes of the predicted type come first. Each edge points the way that messages go, and is
    listed in both directions if they go both ways.

    Attributes:
        rows: for each type of nodes, the range of the graph's node ids that it has.
        count: the number of nodes of the predicted type.
    """

    def __init__(
        self,
        source: GivenData,
        node_type: NodeType,
        relations: Sequence[Relation],
        receivers: Sequence[int],
    ) -> None:
        stores, self._total = node_stores(source.data), 0
        self.rows: dict[NodeType, slice] = {}
        for name in dict.fromkeys([node_type, *stores]):
            self.rows[name] = slice(self._total, self._total + stores[name].num_nodes)
            self._total = self.rows[name].stop
        self.count = self.rows[node_type].stop
        ends = {key: self.ids(key, ends_of(source.edges[key])[:2]) for key in relations}
        self._sizes = {relation: pairs.shape[1] for relation, pairs in ends.items()}
        joined = np.concatenate(list(ends.values()), axis=1)
        self._copies = len(receivers)
        self._ends = np.concatenate([joined[[1 - row, row]] for row in receivers], axis=1)

    def ids(self, relation: Relation, pairs: Sequence[Tensor] | np.ndarray) -> np.ndarray:
        """Converts `pairs [2, count]` of this relation's nodes to the graph's ids."""
        starts = [self.rows[node_type].start for node_type in relation[::2]]
        return np.stack([to_numpy(end) + start for end, start in zip(pairs, starts, strict=True)])

    def graph(self, features: Tensor) -> Graph:
        """Returns the graph. Nodes of other types have no features, and are not in `node_mask`."""
        graph = prepare(single_graph(self.padded(to_numpy(features)), *self._ends))
        mask = jax.device_put(np.arange(self._total) < self.count)
        return dataclasses.replace(graph, node_mask=mask)

    def padded(self, rows: np.ndarray) -> np.ndarray:
        """Extends an array over the predicted nodes with zeros for the nodes of other types."""
        return np.pad(rows, [(0, self._total - self.count)] + [(0, 0)] * (rows.ndim - 1))

    def kept(self, present: Tensor) -> dict[Relation, Tensor]:
        """Converts a mask over the graph's edges to one for each relation of the data.

        A shift treats an edge's two directions alike, so only the first is read.
        """
        sizes = list(self._sizes.values())
        return dict(zip(self._sizes, present[: sum(sizes)].split(sizes), strict=True))

    def added(self, present: Tensor, ends: Tensor) -> Tensor:
        """Returns the edges that the data gains, from those that `add_edges` has appended.

        `present` is a mask over all of the graph's edges, and `ends [2, count]` lists the appended
        ones. Where messages go both ways, one edge of the data stands for both directions.
        """
        count = ends.shape[1] // self._copies
        return ends[:, :count][:, present[self._ends.shape[1] :][:count]]


class TorchModel:
    """A `Model` that gives a torch module's outputs for one type of nodes.

    Its params hold only corrections, since the weights stay in the module. It runs only inside its
    context `answering()`.

    A compiled program holds nothing of the module but its widths. Two models with the same widths
    are therefore equal, so that hardening a retrained module compiles nothing anew.

    Attributes:
        entry: the module's method that gives these outputs, with where its arguments and results
            are.
        graph: the data as one graph, in which nodes of other types only send and receive messages.
        intact: the module's outputs on the data with all its edges.
        widths: the width of the outputs of each type that is read. A link model has two.
        sites: the layers that can take FILLER.
        notes: for each other layer, a sentence that says why it cannot.
        num_graph_layers: how many hops a prediction reads, as far as the module's layers show that.
        deployed: the module with the earlier repairs that this fit replaces, if there are any.
    """

    def __init__(self, runner: Runner, node_type: NodeType) -> None:
        self.runner, self.node_type, self._lock = runner, node_type, threading.Lock()
        self.entry = runner.entry(node_type)
        # A decoder also needs the other end of each pair.
        self._outputs = {node_type: self.entry.output} | runner.paired_outputs()
        features, outputs = runner.rows(runner.source.shifted({}), self._outputs, self.entry)
        self.intact = outputs[node_type].cpu()
        self.widths = {name: as_outputs(rows, "").shape[1] for name, rows in outputs.items()}
        self.num_classes = max(self.widths.values())
        self.numbering = Numbering(runner.source, node_type, runner.relations, runner.receivers)
        self.graph = self.numbering.graph(features)
        self.sites, self.notes = self._find_sites(features.cpu())
        layers = [step for step in (runner.step, *runner.step.inside) if step.is_layer]
        self.num_graph_layers = len(layers) or MOST_HOPS
        self.deployed: nn.Module | None = None
        sites = tuple((site.name, site.widths, site.reads_features) for site in self.sites)
        self._shapes = sites, self.num_classes, len(self.graph.whole.slots), self._shares_memory()
        if runner.source.loader is None:  # An error is clearer here than from a compiled program.
            edgeless = self.numbering.kept(
                torch.zeros(len(self.graph.whole.slots), dtype=torch.bool)
            )
            alone, _ = runner.rows(runner.source.shifted(edgeless), self._outputs, self.entry)
            if not alone.allclose(features, rtol=1e-2, atol=1e-6):
                raise InputError(
                    "The features that the module is given change with the edges, or at random. "
                    "Compute them inside the module, or beforehand."
                )

    def _shares_memory(self) -> bool:
        """Whether torch can read and write JAX's arrays where they are."""
        platform = backends.default_platform()
        return platform == "cpu" or platform == self.runner.device.type == "cuda"

    def _find_sites(self, features: Tensor) -> tuple[list[reading.TorchSite], list[str]]:
        if self.runner.source.loader is not None:
            return [], ["FILLER needs the whole graph in one pass, so a loader rules it out."]
        if self.node_type is not None:
            return [], ["FILLER needs one type of nodes."]
        runner = self.runner
        return reading.filler_sites(runner.trace, runner.step, runner.receivers, features)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchModel) and self._shapes == other._shapes

    def __hash__(self) -> int:
        return hash(self._shapes)

    @contextlib.contextmanager
    def answering(self) -> Iterator[Self]:
        """Makes compiled programs call back into this model's module, inside the context.

        Afterwards it releases the module and the data, since JAX's caches keep this object alive.
        """
        with _ONE_FIT_AT_A_TIME:
            _answering.append(self)
            try:
                yield self
            finally:
                _answering.pop()
                self.__dict__ = {"_shapes": self._shapes}

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        """Returns the outputs `[nodes, width]`, with the corrections in `params`."""
        return corrected(self, params, prepare(graph))

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        """Returns the outputs with `hook(site)` in place of each site's result."""
        inputs: tuple[Features, ...] = ()
        done: tuple[jax.Array, ...] = ()
        for site in self.sites:
            width = site.widths[0]
            h = graph.nodes if site.reads_features else self._ask("input", width, graph, done)
            inputs += (h,)
            aggregate = functools.partial(self._aggregate, done, h)
            done += (hook(Site(site.name, aggregate, graph, inputs)),)
        return self._ask("outputs", self.num_classes, graph, done)

    def _aggregate(
        self, done: Sequence[jax.Array], given: Features, graph: Graph, h: Features
    ) -> jax.Array:
        """Returns the next site's result for the input `h`. `given` is its input in this pass."""
        site = self.sites[len(done)]
        is_known = site.reads_features and h is given
        return self._ask("result", site.widths[1], graph, done, None if is_known else dense(h))

    def _ask(
        self,
        what: Question,
        width: int,
        graph: Graph,
        done: Sequence[jax.Array],
        h: jax.Array | None = None,
    ) -> jax.Array:
        """Calls `_answer` from a compiled program, for a result of shape `[nodes, width]`."""
        shape = jax.ShapeDtypeStruct((graph.num_nodes, width), jnp.float32)
        arrays = self.edges(graph), done, h
        if self._shares_memory():
            return unstable.call_in_place(functools.partial(_write_answer, what), shape, *arrays)
        return unstable.call_host(functools.partial(_answer_on_host, what), shape, *arrays)

    def edges(self, graph: Graph) -> tuple[jax.Array, jax.Array]:
        """Describes a shifted graph's edges as two arrays, which a callback can take.

        The first is the mask `[edges]` of the edges that are present, and the second is
        `[2, added]`, the senders and receivers of the edges that were appended to the training
        graph's.
        """
        slots = graph.whole.slots
        ends = jnp.stack([graph.index.cols[slots], graph.index.rows[slots]])
        return graph.links[slots] | (ends[0] == ends[1]), ends[:, len(self.graph.whole.slots) :]

    def data_with(self, present: Tensor, ends: Tensor) -> PygData:
        """Returns a copy of the caller's data with the edges that `self.edges` has described."""
        present, numbering = present.cpu(), self.numbering
        return self.runner.source.shifted(
            numbering.kept(present), numbering.added(present, ends.cpu())
        )

    def data_on(self, graph: Graph) -> PygData:
        """Returns a copy of the caller's data with the edges of this shifted graph."""
        return self.data_with(*(torch.tensor(np.asarray(array)) for array in self.edges(graph)))

    def deployed_outputs(self, graph: Graph) -> np.ndarray:
        """Returns the outputs of the `deployed` module on this shifted graph."""
        assert self.deployed is not None
        return self.outputs(self.deployed, self.data_on(graph)).cpu().numpy()

    @torch.no_grad()
    def _answer(self, what: Question, *arrays: object) -> Tensor:
        """Runs the module with the first sites' results replaced by `done`, and stops at the next.

        It returns that site's input or its result, as `what` asks. If no site is left, the module
        runs to its end, and its outputs are returned. `arrays` are the result of `self.edges`, the
        tuple `done`, and an input `h` to give the next site in place of its own, or None.
        """
        edges, done, h = jax.tree.map(torch.from_dlpack, arrays)

        def steer(
            position: int, original: Callable[..., object], /, *args: object, **kwargs: object
        ) -> Tensor:
            place = self.sites[position].repair.input
            states = argument(place, args, kwargs)
            if position < len(done):
                return done[position].to(states, copy=True)  # Later code may write to it.
            if what == "input":
                raise ReachedError(states)
            if h is not None:
                by_position, by_name = with_argument(place, args, kwargs, h.to(states, copy=True))
                raise ReachedError(original(*by_position, **by_name))
            raise ReachedError(original(*args, **kwargs))

        with self._lock, contextlib.ExitStack() as stack:
            for position, site in enumerate(self.sites[: len(done) + 1]):
                layer = self.runner.module.get_submodule(site.name)
                stack.enter_context(
                    intercepted(layer, "forward", functools.partial(steer, position))
                )
            data = self.data_with(*edges)
            try:
                return self.outputs(self.runner.module, data)
            except ReachedError as reached:
                return reached.args[0].float()

    def outputs(self, module: nn.Module, data: PygData) -> Tensor:
        """Returns `[nodes, width]` in the graph's order, from the module or a repaired copy."""
        whole = torch.zeros(self.graph.num_nodes, self.num_classes, device=self.runner.home)
        for name, rows in self.runner.rows(data, self._outputs, None, module)[1].items():
            whole[self.numbering.rows[name], : self.widths[name]] = as_outputs(
                rows, self.entry.squash
            )
        return whole


def _write_answer(what: Question, stream: int | None, out: object, *arrays: object) -> None:
    """The callback of every compiled program. It asks the model that is being fitted."""
    with contextlib.ExitStack() as stack:
        if stream is not None:
            stack.enter_context(torch.cuda.stream(torch.cuda.ExternalStream(stream)))
        torch.from_dlpack(out).copy_(_answering[-1]._answer(what, *arrays))


def _answer_on_host(what: Question, *arrays: object) -> np.ndarray:
    """The callback where JAX is on a device that the module is not on, such as a TPU."""
    return _answering[-1]._answer(what, *arrays).cpu().numpy()
