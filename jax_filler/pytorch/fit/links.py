"""Scores a link model's embeddings on the data's labelled pairs, through the model's decoder.

The repair changes the embeddings, but what counts is the decoder's scores. `DecodedPairs` is the
`Head`, or task, through which `harden` judges embeddings by the scores that they give.
"""

import dataclasses

import numpy as np
import torch
from torch_geometric.data.storage import EdgeStorage

from jax_filler.adapters.tensors import to_numpy
from jax_filler.errors import InputError
from jax_filler.graph import Graph, Split
from jax_filler.graph.pairs import are_among
from jax_filler.heads import Head, choose_head
from jax_filler.heads.choice import MetricOption
from jax_filler.heads.metrics import RIVALS
from jax_filler.ops.host import Array
from jax_filler.pytorch.fit.data import edge_stores
from jax_filler.pytorch.fit.model import TorchModel
from jax_filler.pytorch.fit.supervision import squash_of
from jax_filler.pytorch.repaired.equations import as_outputs
from jax_filler.support import sets
from jax_filler.support.pyg_modules import ends_of

# How often a drawn pair that turns out to be a link is drawn again.
_REDRAWS = 50


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodedPairs(Head):
    """The task of scoring fixed pairs of nodes with a torch decoder.

    Attributes:
        scorer: the head that compares the decoder's outputs with `values`.
        model: the model whose decoder is run.
        squash: `"softmax"` or `"sigmoid"` if the decoder gives probabilities, or another of the
            forms in `Entry.squash`.
        pairs: `[pairs, 2]`, ids in the graph, with the end that is being repaired first.
        rivals: `[pairs, count]`, drawn nodes that each pair's first end has no link with. The true
            second end is ranked among them. `count` is 0 if the pairs have different labels.
        values: the pairs' labels, as `scorer` takes them.
    """

    name = "link"
    is_by_node = False

    scorer: Head
    model: TorchModel
    squash: str
    pairs: np.ndarray = dataclasses.field(compare=False)
    rivals: np.ndarray = dataclasses.field(compare=False)
    values: np.ndarray = dataclasses.field(compare=False)
    # Arrays cannot be compared, and equal models may hold other modules, so no two heads are equal.
    _identity: object = dataclasses.field(default_factory=object)

    @property
    def judged_as(self) -> Head:
        return self.scorer

    def checked(self, labels: object, num_nodes: int) -> np.ndarray:
        return self.pairs

    def check_width(self, labels: np.ndarray, width: int) -> None:
        """Accepts embeddings of any width."""

    def known(self, labels: np.ndarray) -> np.ndarray:
        return self.scorer.known(self.values)

    def nodes_of(self, labels: np.ndarray) -> np.ndarray:
        return labels[:, :1]

    def nodes_read(self, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return sets.distinct(self.pairs[rows], self.rivals[rows])

    def targets(self, labels: np.ndarray, visible: np.ndarray, graph: Graph) -> np.ndarray:
        return self.values

    def messages(self, graph: Graph, labels: np.ndarray, held_out: object) -> Graph:
        return graph.without_links(labels)

    def sameness(self, targets: np.ndarray) -> str | None:
        return self.scorer.sameness(targets)

    def picked(self, outputs: object, targets: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Decodes the pairs in `rows` from the embeddings `outputs`, for `score`."""
        others = np.c_[self.pairs[rows, 1], self.rivals[rows]]
        pairs = np.stack([self.pairs[rows, 0].repeat(others.shape[1]), others.ravel()])
        scores = _decoded(self.model, np.asarray(outputs), pairs)
        return as_outputs(scores, self.squash).numpy().reshape(len(rows), -1)

    def score(self, outputs: Array, targets: Array, mask: Array) -> Array:
        return self.scorer.score(outputs, targets, mask)


def pair_labels(
    model: TorchModel, task: str | None, metric: MetricOption
) -> tuple[DecodedPairs, np.ndarray, Split] | None:
    """Returns the head, the labels and the split for the data's pairs, or None if it has none."""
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
        model, model.outputs(model.runner.module, source.shifted({})).cpu().numpy(), pairs.T
    )
    if len(sets.distinct(values)) == 1:  # True links alone are ranked among drawn pairs.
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
    head = DecodedPairs(
        scorer.metric,
        scorer=scorer,
        model=model,
        squash=squash,
        pairs=pairs,
        rivals=rivals,
        values=values,
    )
    nothing = np.zeros(len(pairs), bool)
    return head, pairs, Split(nothing, ~nothing, nothing)


def _labelled(store: EdgeStorage) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns pairs and labels from `edge_label_index` or its `pos_` and `neg_` forms, or None."""
    if "edge_label_index" in store:
        pairs = to_numpy(store.edge_label_index)
        return pairs, to_numpy(store.get("edge_label", np.ones(pairs.shape[1])))
    if "pos_edge_label_index" not in store:
        return None
    true = to_numpy(store.pos_edge_label_index)
    pairs = np.c_[true, to_numpy(store.get("neg_edge_label_index", true[:, :0]))]
    return pairs, (np.arange(pairs.shape[1]) < true.shape[1]).astype(int)


def _non_links(nodes: np.ndarray, among: slice, links: np.ndarray, count: int) -> np.ndarray:
    """Draws for each of the `nodes` `count` others that it has no link with, as `[nodes, count]`.

    They are drawn from the range of ids `among`, and `links` is `[links, 2]`. A node that is linked
    to nearly all of that range may keep a draw that is a link.
    """
    rng, firsts = np.random.default_rng(0), nodes.repeat(count)
    drawn, open_rows = np.zeros_like(firsts), np.arange(len(firsts))
    for _ in range(_REDRAWS):
        drawn[open_rows] = rng.integers(among.start, among.stop, len(open_rows))
        first, second = firsts[open_rows], drawn[open_rows]
        if not len(open_rows := open_rows[(first == second) | are_among(first, second, links)]):
            break
    return drawn.reshape(len(nodes), count)


def _is_first(model: TorchModel) -> bool:
    """Whether the repaired type of nodes is the first end of the scored relation."""
    paired = model.runner.source.paired
    return paired is not None and paired[0] == model.node_type


def _decoded(model: TorchModel, outputs: np.ndarray, pairs: np.ndarray) -> torch.Tensor:
    """Returns the decoder's scores for `pairs [2, count]`, whose first row is the repaired end."""
    rows, paired = model.numbering.rows, model.runner.source.paired
    assert paired is not None
    embeddings = {
        end: torch.tensor(outputs[rows[end], :width]) for end, width in model.widths.items()
    }
    starts = np.array([[rows[end].start] for end in paired[::2]])
    local = (pairs if _is_first(model) else pairs[::-1]) - starts
    return model.runner.decode(embeddings, torch.tensor(local).long()).double()
