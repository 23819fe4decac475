"""Scoring a link model's embeddings on the data's labelled pairs, through the model's decoder."""

import dataclasses
from typing import Any

import numpy as np
import torch

from jax_filler.adapters.tensors import to_numpy
from jax_filler.errors import InputError
from jax_filler.graph import Graph, Split
from jax_filler.graph.pairs import are_among
from jax_filler.heads import Head, choose_head
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.metrics import RIVALS, Array
from jax_filler.pytorch.data import edge_stores
from jax_filler.pytorch.model import TorchModel
from jax_filler.pytorch.supervision import squash_of
from jax_filler.pytorch.terms import as_outputs
from jax_filler.support.pyg_modules import ends_of

_REDRAWS = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodedPairs(Head):
    """Labels are pairs of the graph's nodes, each with the end that is being repaired first.

    Attributes:
        scorer: the head that scores the decoder's outputs against `values`.
        squash: how the decoder ends, as in `Entry`.
        rivals: `[pairs, count]`, nodes that each first end is scored with besides its second.
    """

    name = "link"
    is_by_node = False

    scorer: Head
    model: TorchModel
    squash: str
    pairs: np.ndarray = dataclasses.field(compare=False)
    rivals: np.ndarray = dataclasses.field(compare=False)
    values: np.ndarray = dataclasses.field(compare=False)

    @property
    def judged_as(self) -> Head:
        return self.scorer

    def checked(self, labels: Any, num_nodes: int) -> np.ndarray:
        return self.pairs

    def check_width(self, labels: np.ndarray, width: int) -> None:
        """Embeddings may have any."""

    def known(self, labels: np.ndarray) -> np.ndarray:
        return self.scorer.known(self.values)

    def nodes_of(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, :1]

    def nodes_read(self, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.union1d(self.pairs[rows], self.rivals[rows])

    def targets(self, labels: np.ndarray, visible: np.ndarray, graph: Graph) -> np.ndarray:
        return self.values

    def messages(self, graph: Graph, labels: np.ndarray, held_out: Any) -> Graph:
        return graph.without_links(labels)

    def sameness(self, targets: np.ndarray) -> str | None:
        return self.scorer.sameness(targets)

    def pick(self, outputs: Array, targets: Array, rows: Array) -> tuple[Array, Array, Array]:
        others = np.c_[self.pairs[rows, 1], self.rivals[rows]]
        pairs = np.stack([self.pairs[rows, 0].repeat(others.shape[1]), others.ravel()])
        scores = _decoded(self.model, np.asarray(outputs), pairs)
        logits = as_outputs(scores, self.squash).numpy().reshape(len(rows), -1)
        return logits, targets[rows], rows >= 0

    def score(self, outputs: Array, targets: Array, mask: Array) -> Array:
        return self.scorer.score(outputs, targets, mask)


def pair_labels(
    model: TorchModel, task: str | None, metric: MetricOption
) -> tuple[DecodedPairs, np.ndarray, Split] | None:
    """From `edge_label_index` and `edge_label`, or their `pos_` and `neg_` forms, if it has any."""
    source = model.runner.source
    if (
        source.paired is None
        or (found := _labelled(edge_stores(source.data)[source.paired])) is None
    ):
        return None
    pairs, values = model.numbering.ids(source.paired, found[0]).T, found[1]
    edges = pairs[:0]
    if source.paired in source.edges:
        edges = model.numbering.ids(source.paired, ends_of(source.edges[source.paired])[:2]).T
    if 2 * are_among(edges[:, 0], edges[:, 1], pairs).sum() > len(edges):
        raise InputError(
            "Most of the graph's edges are in `edge_label_index`, so these are training pairs. "
            "Pass the validation data, which is the second that `RandomLinkSplit` returns."
        )
    ends = source.paired[::2][:: 1 if _is_first(model) else -1]
    pairs, rivals = pairs if _is_first(model) else pairs[:, ::-1], pairs[:, :0]
    intact = _decoded(
        model, model.outputs(model.runner.module, source.shifted({})).numpy(), pairs.T
    )
    if len(np.unique(values)) == 1:  # true links alone, which are ranked among others
        scorer, _ = choose_head(np.array([[0, 1]]), 2, None, "link", metric)
        count = RIVALS if scorer.metric.name.startswith(("hits", "mrr")) else 1
        rivals = _non_links(pairs[:, 0], model.numbering.rows[ends[1]], np.r_[pairs, edges], count)
        values = pairs
    else:
        width = intact[0].numel()
        if task in (None, "link"):
            is_flags = np.isin(values, (0, 1)).all()
            task = None if width > 1 else "binary" if is_flags else "regression"
        scorer, values = choose_head(values, len(values), width, task, metric)
    squash = squash_of(intact, "binary" if scorer.name == "link" else scorer.name)
    arrays: dict[str, Any] = {"pairs": pairs, "rivals": rivals, "values": values}
    head = DecodedPairs(scorer.metric, scorer=scorer, model=model, squash=squash, **arrays)
    nothing = np.zeros(len(pairs), bool)
    return head, pairs, Split(nothing, ~nothing, nothing)


def _labelled(store: Any) -> tuple[np.ndarray, np.ndarray] | None:
    if "edge_label_index" in store:
        pairs = to_numpy(store.edge_label_index)
        return pairs, to_numpy(store.get("edge_label", np.ones(pairs.shape[1])))
    if "pos_edge_label_index" not in store:
        return None
    true = to_numpy(store.pos_edge_label_index)
    pairs = np.c_[true, to_numpy(store.get("neg_edge_label_index", true[:, :0]))]
    return pairs, (np.arange(pairs.shape[1]) < true.shape[1]).astype(int)


def _non_links(nodes: np.ndarray, among: slice, links: np.ndarray, count: int) -> np.ndarray:
    """A node that is linked to nearly all keeps what it drew last."""
    rng, firsts = np.random.default_rng(0), nodes.repeat(count)
    drawn, open_rows = np.zeros_like(firsts), np.arange(len(firsts))
    for _ in range(_REDRAWS):
        drawn[open_rows] = rng.integers(among.start, among.stop, len(open_rows))
        first, second = firsts[open_rows], drawn[open_rows]
        if not len(open_rows := open_rows[(first == second) | are_among(first, second, links)]):
            break
    return drawn.reshape(len(nodes), count)


def _is_first(model: TorchModel) -> bool:
    paired = model.runner.source.paired
    return paired is not None and paired[0] == model.node_type


def _decoded(model: TorchModel, outputs: np.ndarray, pairs: np.ndarray) -> torch.Tensor:
    """For `pairs [2, count]` of the graph's nodes, with the end that is being repaired first."""
    rows, paired = model.numbering.rows, model.runner.source.paired
    assert paired is not None
    embeddings = {
        end: torch.tensor(outputs[rows[end], :width]) for end, width in model.widths.items()
    }
    starts = np.array([[rows[end].start] for end in paired[::2]])
    local = (pairs if _is_first(model) else pairs[::-1]) - starts
    return model.runner.decode(embeddings, torch.tensor(local).long()).double()
