"""Running the user's module up to the point where a repair applies, and on from there."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jax_filler.errors import InputError
from jax_filler.pytorch import reading
from jax_filler.pytorch.argument_paths import Path, argument, fetch, leaves, replaced
from jax_filler.pytorch.call_trace import Call, intercepted, trace
from jax_filler.pytorch.data import NodeType, PygData, Source, node_stores, with_pairs
from jax_filler.pytorch.layout import Entry

_PROBE_PAIRS = 3


class ReachedError(Exception):
    """Ends a pass as soon as it has computed what was asked for."""


class Runner:
    """A private module, and how it is called.

    Attributes:
        decodes: whether the call scores pairs, so that the repair belongs to an encoder inside.
        step: the method whose result is repaired.
        relations: those that it is given.
        receivers: the rows of `edge_index` at which its messages arrive.
    """

    def __init__(self, module: nn.Module, source: Source, call: Call) -> None:
        self.module, self.source, self.call = module, source, call
        self.device = next(itertools.chain(module.parameters(), [torch.zeros(())])).device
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
        has_labels = any("y" in store for store in node_stores(self.source.data).values())
        has_pairs = self.source.paired is not None
        return self.decodes or (has_pairs and (self.source.is_link or not has_labels))

    def entry(self, node_type: NodeType) -> Entry:
        return reading.entry_of(self.trace, self.step, node_type, self.receivers, self.decodes)

    def paired_outputs(self) -> dict[NodeType, Path]:
        """Where a link model's embeddings of both ends are."""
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
        """On the host: the first type's features if an entry is given, and each type's outputs."""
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
                        wholes[what, name] = torch.zeros(len(seen[name]), *rows.shape[1:])
                    wholes[what, name][ids[name]] = rows[seeds[name]].float().cpu()
                    seen[name][ids[name]] = True
        for name in (name for name, mask in seen.items() if not mask.all()):
            raise InputError(
                f"The loader must cover every node{f' of the type {name!r}' * bool(name)}. Make it "
                "from the data that it is given: without a subset as input_nodes, and for links "
                "with that data's edge_label_index."
            )
        return wholes.get(("features", first), torch.zeros(0)), {
            n: wholes["outputs", n] for n in paths
        }

    def reach(self, module: nn.Module, data: PygData, entry: Entry | None) -> tuple[Any, Any]:
        """The entry's features, if one is given, and what the repaired method returns."""
        reached: list[Any] = []

        def stop(original: Any, /, *args: Any, **kwargs: Any) -> None:
            x = entry and argument(entry.features, args, kwargs).to_dense().clone()
            reached.extend([x, original(*args, **kwargs)])
            raise ReachedError

        with intercepted(module.get_submodule(self.step.name), self.step.method, stop):
            try:
                self.call(module, data)
            except ReachedError:
                if not reached:  # it is meant for the caller
                    raise
        return reached[0], reached[1]

    @torch.no_grad()
    def decode(self, embeddings: Mapping[NodeType, Tensor], pairs: Tensor) -> Tensor:
        """The model's scores for `pairs [2, count]`, if its encoder had given these embeddings."""
        assert self.source.paired is not None
        ends, data = self.source.paired[::2], self.source.shifted({})
        if not self.decodes:
            return (embeddings[ends[0]][pairs[0]] * embeddings[ends[1]][pairs[1]]).sum(dim=1)
        if self.source.loader is not None:  # the whole graph may not fit on the device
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
        """With a number of pairs that shows whether a result has a row for each."""
        if self.source.paired is None:
            return data
        pairs = torch.zeros(2, _PROBE_PAIRS, dtype=torch.long, device=self.device)
        return with_pairs(data, self.source.paired, pairs)


def _ids(batch: PygData, seeds: Mapping[NodeType, Tensor]) -> dict[NodeType, Tensor]:
    return {name: node_stores(batch)[name].n_id.cpu()[rows] for name, rows in seeds.items()}
