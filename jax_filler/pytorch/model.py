"""A torch module as a `Model`. Compiled fits call back into torch for each layer."""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor, nn

from jax_filler import unstable
from jax_filler.core import Hook, Params, Site, corrected
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, GraphLike, prepare
from jax_filler.graph.features import dense
from jax_filler.pyg_modules import call_by_signature
from jax_filler.pytorch.data import PygGraph
from jax_filler.pytorch.hardened import as_outputs, plain_copy
from jax_filler.pytorch.places import argument, fetch, replaced
from jax_filler.pytorch.survey import Call, survey

Loader = Callable[[Any], Iterable[Any]]


class _ReachedError(Exception):
    """Ends a pass as soon as it has computed what was asked for."""


class TorchModel:
    """Its params hold corrections only. `squash` is as `as_outputs` takes it."""

    @torch.no_grad()
    def __init__(
        self, module: nn.Module, source: PygGraph, call: Call | None, loader: Loader | None
    ) -> None:
        self.module, self.source, self._loader = plain_copy(module), source, loader
        self._call, self._lock = call or call_by_signature, threading.Lock()
        self.squash: str | None = None
        self.is_batched = loader is not None
        first, why_not = source.data, "FILLER needs one type of nodes." * bool(source.node_type)
        if loader is not None:
            first = next(self._batches(source.data))
            why_not = "FILLER needs the whole graph in one pass, so a loader rules it out."
        self.layout, self.sites, self.notes = survey(
            self.module, source, first, self._call, why_not
        )
        self.intact = self.outputs(self.module, source.data)
        self.num_classes = self.intact.shape[1]
        if loader is None:  # so that an error comes from here, and not out of a compiled program
            none = torch.zeros(len(source.graph.whole.slots), dtype=torch.bool)
            self.outputs(self.module, source.with_edges(none))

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
            h = (
                graph.nodes
                if site.reads_features
                else self._ask("input", site.widths[0], graph, done)
            )
            inputs += (h,)
            aggregate = functools.partial(self._aggregate, done, h)
            done += (hook(Site(site.name, aggregate, graph, inputs)),)
        return self._ask("outputs", self.num_classes, graph, done)

    def _aggregate(self, done: Sequence[Any], own: Features, graph: Graph, h: Features) -> Any:
        site = self.sites[len(done)]
        is_given = site.reads_features and h is own
        return self._ask("result", site.widths[1], graph, done, None if is_given else dense(h))

    def _ask(self, what: str, width: int, graph: Graph, done: Sequence[Any], h: Any = None) -> Any:
        slots = graph.whole.slots
        present = graph.links[slots] | (graph.index.rows[slots] == graph.index.cols[slots])
        shape = jax.ShapeDtypeStruct((graph.num_nodes, width), jnp.float32)
        return unstable.call_host(functools.partial(self._answer, what), shape, present, done, h)

    @torch.no_grad()
    def _answer(self, what: str, *arrays: Any) -> np.ndarray:
        present, done, h = jax.tree.map(torch.from_dlpack, arrays)
        with self._lock, self._steered(what, done, h):
            try:
                found = self.outputs(self.module, self.source.with_edges(present))
            except _ReachedError as reached:
                (found,) = reached.args
        others = self.source.graph.num_nodes - len(found)
        return np.from_dlpack(
            nn.functional.pad(found.float().cpu(), (0, 0, 0, others)).contiguous()
        )

    @contextlib.contextmanager
    def _steered(self, what: str, done: Sequence[Tensor], h: Tensor | None) -> Iterator[None]:
        """The first sites give `done` without running. The next one ends the pass."""

        def forward(position: int, own: Any, /, *args: Any, **kwargs: Any) -> Tensor:
            place = self.sites[position].places["input"]
            states = argument(place, args, kwargs)
            if position < len(done):
                return done[position].to(states, copy=True)  # what follows may work in place
            if what == "input":
                raise _ReachedError(states)
            if h is not None:
                key = place[0] if place[0] is not None and place[0] < len(args) else place[1]
                path, new = [int(isinstance(key, str)), key, *place[2]], h.to(states, copy=True)
                args, kwargs = replaced((args, kwargs), path, new)
            raise _ReachedError(own(*args, **kwargs))

        layers = [self.module.get_submodule(site.name) for site in self.sites[: len(done) + 1]]
        before = [layer.forward for layer in layers]
        for position, layer in enumerate(layers):
            layer.forward = functools.partial(forward, position, before[position])
        try:
            yield
        finally:
            for layer, own in zip(layers, before, strict=True):
                layer.forward = own

    @torch.no_grad()
    def outputs(self, module: nn.Module, data: Any) -> Tensor:
        """`[predicted nodes, width]`, of the module or of a hardened copy."""

        def of(part: Any) -> Tensor:
            returned: list[Any] = []
            with module.register_forward_hook(lambda *call: returned.append(call[-1])):
                self._call(module, part)
            return as_outputs(fetch(returned[0], self.layout["output"]).float().cpu(), self.squash)

        if self._loader is None:
            return of(data)
        ids, parts = [], []
        for batch in self._batches(data):
            nodes = self.source.nodes(batch)
            ids.append(nodes.n_id[: nodes.get("batch_size")].cpu())
            parts.append(of(batch)[: len(ids[-1])])
        if len(torch.cat(ids).unique()) != self.source.count:
            raise InputError("The loader must cover every node. Leave out its input_nodes.")
        whole = parts[0].new_empty(self.source.count, parts[0].shape[1])
        return whole.index_copy_(0, torch.cat(ids), torch.cat(parts))

    def _batches(self, data: Any) -> Iterator[Any]:
        data, device = copy.copy(data), next(self.module.parameters()).device
        self.source.nodes(data).n_id = torch.arange(self.source.count)
        return (batch.to(device) for batch in self._loader(data))  # type: ignore[misc]
