"""Runs the caller's module up to the method that is repaired, or on from there.

For a node model that method's result is the output. For a link model it is the embeddings, and the
rest of the call, the decoder, can be run on other embeddings to score them.
"""

import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch.fit import reading
from jax_filler.pytorch.fit.data import GivenData, NodeType, PygData, node_stores, with_pairs
from jax_filler.pytorch.fit.tracing import Call, intercepted, trace
from jax_filler.pytorch.repaired.arguments import Path, argument, fetch, leaves, replaced
from jax_filler.pytorch.repaired.record import Entry

# A result with this many rows, after as many pairs were passed in, is taken to score those pairs.
_PROBE_PAIRS = 3


class ReachedError(Exception):
    """Raised inside a forward pass to end it, as soon as it has computed what was asked for."""


class Runner:
    """A private copy of the module, with the way to call it and what one traced call has shown.

    Attributes:
        home: the device on which a row for each node is kept. It is the module's, unless the graph
            is so large that it needs a loader.
        sample: the data or its first batch, on which the call was traced.
        trace: the record of that call.
        decodes: whether the call scores pairs, so that the repair belongs to an encoder inside it.
        step: the traced call of the method whose result is repaired.
        relations: the types of edges that this method is given.
        receivers: the rows of `edge_index` at which its messages arrive.
    """

    def __init__(self, module: nn.Module, source: GivenData, call: Call) -> None:
        self.module, self.source, self.call = module, source, call
        self.device = next(itertools.chain(module.parameters(), [torch.zeros(())])).device
        self.home = self.device if source.loader is None else torch.device("cpu")
        self.sample = self._with_probe(next(source.parts(source.shifted({}), self.device)))
        self.trace = trace(module, self.sample.clone(), call)
        results = [leaf for _, leaf in leaves(self.trace.result) if isinstance(leaf, Tensor)]
        is_by_pair = any(result.shape[:1] == (_PROBE_PAIRS,) for result in results)
        self.decodes = source.paired is not None and is_by_pair
        self.step = (reading.encoding_step if self.decodes else reading.predicting_step)(self.trace)
        self.relations = [
            r for r in reading.relations_read(self.trace, self.step) if r in source.edges
        ]
        self.receivers = reading.receiving_rows(module, self.trace, self.step)
        if source.unexplained_weights and reading.expects_normalised_weights(module, self.step):
            raise InputError(
                "A layer has normalize=False, so its edge weights were made beforehand, and it is "
                "not known how they change when edges go. Pass the raw data and the `transform` "
                "that makes the weights; for fixed ones, transform=lambda data: data."
            )

    @property
    def is_link_model(self) -> bool:
        """Whether the module scores pairs, or gives embeddings for the data's pairs."""
        has_labels = any("y" in store for store in node_stores(self.source.data).values())
        has_pairs = self.source.paired is not None
        return self.decodes or (has_pairs and (self.source.is_link or not has_labels))

    def entry(self, node_type: NodeType) -> Entry:
        """Describes the repaired method as an entry for this type of nodes."""
        return reading.entry_of(self.trace, self.step, node_type, self.receivers, self.decodes)

    def paired_outputs(self) -> dict[NodeType, Path]:
        """Returns where a link model's embeddings are in the encoder's result, for each end."""
        ends = self.source.paired[::2] if self.source.paired and self.is_link_model else ()
        paths = {end: reading.output_path(self.trace, self.step, end, self.decodes) for end in ends}
        return {end: path for end, path in paths.items() if path is not None}

    @torch.no_grad()
    def rows(
        self,
        data: PygData,
        paths: Mapping[NodeType, Path],
        entry: Entry | None,
        module: nn.Module | None = None,
    ) -> tuple[Tensor, dict[NodeType, Tensor]]:
        """Runs the module on all of `data`, in one pass or batch by batch, and gathers at `home`.

        Args:
            data: the data to run on.
            paths: where each wanted type's outputs are in the repaired method's result.
            entry: says where the method gets the first of those types' features, if they are wanted
                too.
            module: a repaired copy to run in place of `self.module`.

        Returns:
            The features, which are empty without an `entry`, and each type's outputs, in float32.
        """
        module, first = self.module if module is None else module, next(iter(paths))
        stores, wholes = node_stores(data), {}
        seen = {name: torch.zeros(stores[name].num_nodes, dtype=torch.bool) for name in paths}
        for part in self.source.parts(data, self.device):
            seeds = {name: self.source.seeds(part, name) for name in paths}
            ids = seeds if self.source.loader is None else _ids(part, seeds)
            x, returned = self.reach(module, self._with_probe(part), entry)
            found = {("outputs", name): fetch(returned, path) for name, path in paths.items()}
            for (what, name), rows in (found | {("features", first): x}).items():
                if rows is not None and len(seeds[name]):
                    if (what, name) not in wholes:
                        shape = len(seen[name]), *rows.shape[1:]
                        wholes[what, name] = torch.zeros(shape, device=self.home)
                    wholes[what, name][ids[name]] = rows[seeds[name]].to(self.home, torch.float32)
                    seen[name][ids[name]] = True
        for name in (name for name, mask in seen.items() if not mask.all()):
            raise InputError(
                f"The loader must cover every node{f' of the type {name!r}' * bool(name)}. Make it "
                "from the data that it is given: without a subset as input_nodes, and for links "
                "with that data's edge_label_index."
            )
        outputs = {name: wholes["outputs", name] for name in paths}
        return wholes.get(("features", first), torch.zeros(0)), outputs

    def reach(
        self, module: nn.Module, data: PygData, entry: Entry | None
    ) -> tuple[Tensor | None, object]:
        """Runs the call until the repaired method returns, and skips the rest.

        It returns the features that the method was given, or None without an `entry`, and its
        result.
        """
        reached: list[tuple[Tensor | None, object]] = []

        def stop(original: Callable[..., object], /, *args: object, **kwargs: object) -> None:
            x = argument(entry.features, args, kwargs).to_dense().clone() if entry else None
            reached.append((x, original(*args, **kwargs)))
            raise ReachedError

        with intercepted(module.get_submodule(self.step.name), self.step.method, stop):
            try:
                self.call(module, data)
            except ReachedError:
                if not reached:  # A layer raised it, for `TorchModel` to catch.
                    raise
        return reached[0]

    @torch.no_grad()
    def decode(self, embeddings: Mapping[NodeType, Tensor], pairs: Tensor) -> Tensor:
        """Returns the model's scores for `pairs [2, count]`, had its encoder given `embeddings`.

        A model without a decoder scores a pair by the dot product.
        """
        assert self.source.paired is not None
        ends, data = self.source.paired[::2], self.source.shifted({})
        if not self.decodes:
            return (embeddings[ends[0]][pairs[0]] * embeddings[ends[1]][pairs[1]]).sum(dim=1)
        if self.source.loader is not None:  # The whole graph may not fit on the device.
            ids = {end: pairs[[e == end for e in ends]].unique() for end in ends}
            none = dict.fromkeys(node_stores(data), torch.zeros(0, dtype=torch.long))
            data = data.subgraph(ids[None] if None in ids else none | ids)
            embeddings = {end: rows[ids[end]] for end, rows in embeddings.items()}
            pairs = torch.stack(
                [torch.searchsorted(ids[e], p) for e, p in zip(ends, pairs, strict=True)]
            )
        encoded = self.step.returned
        for end, path in self.paired_outputs().items():
            encoded = replaced(encoded, path, embeddings[end].to(fetch(encoded, path), copy=True))
        data = with_pairs(data, self.source.paired, pairs).clone().to(self.device)
        encoder = self.module.get_submodule(self.step.name)
        with intercepted(encoder, self.step.method, lambda *_, **__: encoded):
            results = (leaf for _, leaf in leaves(self.call(self.module, data)))
            is_scores = (
                r for r in results if isinstance(r, Tensor) and r.shape[:1] == pairs.shape[1:]
            )
            return next(is_scores).float().cpu()

    def _with_probe(self, data: PygData) -> PygData:
        """Gives a link model's data a few pairs, whose number shows which result scores them."""
        if self.source.paired is None:
            return data
        pairs = torch.zeros(2, _PROBE_PAIRS, dtype=torch.long, device=self.device)
        return with_pairs(data, self.source.paired, pairs)


def _ids(batch: PygData, seeds: Mapping[NodeType, Tensor]) -> dict[NodeType, Tensor]:
    """Returns the ids in the whole graph of these rows of a batch."""
    return {name: node_stores(batch)[name].n_id.cpu()[rows] for name, rows in seeds.items()}
