"""A model that stands for a table of another system's outputs.

It has no weights to train. Giving the table the interface of a model lets `harden` and the other
functions work on predictions whose source cannot be run.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_filler import core
from jax_filler.core import Hook, Layer, Model, Params
from jax_filler.errors import InputError
from jax_filler.graph import Features, Graph, GraphLike, prepare, takes_graphs
from jax_filler.heads import head_named
from jax_filler.params import StoredTable, check_only_weights
from jax_filler.params.staleness import check_not_stale

Bounds = tuple[float | None, ...]


@dataclasses.dataclass(frozen=True)
class StoredOutputs:
    """The model that `adapters.from_outputs` returns. The table itself is in its params.

    A node that the table knows keeps its row. Any other node gets the mean prediction of its known
    neighbours, or the mean prediction of the whole table if it has no known neighbour.

    Attributes:
        task: what the outputs are for, as in `TaskOptions`.
        num_classes: the width of the table.
        has_probabilities: whether the table holds probabilities instead of logits.
        gives_probabilities: whether `apply` returns probabilities, as the table has them, instead
            of logits.
        floors: for each column of a regression, the least value that a new node may get, or None.
        ceilings: likewise the greatest.
    """

    task: str
    num_classes: int
    has_probabilities: bool = False
    gives_probabilities: bool = False
    floors: Bounds | None = None
    ceilings: Bounds | None = None

    def __post_init__(self) -> None:
        for name in ("floors", "ceilings"):  # a file gives lists, which cannot be hashed
            if (bounds := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(bounds))

    @property
    def uses_weights(self) -> bool:
        """Whether the edges' weights count, which they do for embeddings, as ratings."""
        return self.task == "link"

    def in_logits(self) -> Self:
        """Returns a version of this model whose `apply` gives logits, as fitting needs."""
        return dataclasses.replace(self, gives_probabilities=False)

    def layers(self, params: Params, key: jax.Array | None = None) -> Sequence[Layer]:
        """Returns the model's one layer, which looks up known nodes and fills in the others."""
        check_only_weights(params)
        head, table = head_named(self.task), self.table_in(params)

        def aggregate(graph: Graph, h: Features) -> jax.Array:
            is_known, outputs = table.knows(graph), table.rows(graph)
            if self.has_probabilities:
                outputs = head.unlink(head.as_predictions(outputs), self.num_classes)
            predictions = jnp.where(is_known[:, None], head.link(outputs), 0)
            links = graph.link_weights(weighted=False)
            count = graph.propagate(links, is_known[:, None].astype(jnp.float32))
            mean = graph.propagate(links, predictions) / jnp.maximum(count, 1)
            mean = jnp.where(count > 0, mean, table.mean)
            guessed = head.unlink(mean, self.num_classes)
            return jnp.where(graph.own(is_known)[:, None], graph.own(outputs), guessed)

        # The layer is no site: there is no hidden aggregation that a correction could restore.
        return [Layer("neighbours", aggregate, lambda z, h: z, reads_graph=False)]

    def forward(
        self, params: Params, graph: Graph, hook: Hook, key: jax.Array | None = None
    ) -> jax.Array:
        return core.run_layers(self.layers(core.base_weights(params)), graph, hook)

    def apply(self, params: Params, graph: GraphLike, /) -> jax.Array:
        """Returns the outputs `[nodes, width]`, in the same form as the table has them.

        Nodes past the table's end count as new.
        """
        check_not_stale(params)
        return _apply(self, params, prepared_for(self, graph))

    def table_in(self, params: Params) -> StoredTable:
        """Returns the table in `params`, after checking that it belongs to this model."""
        table = StoredTable.of(params)
        if table is None or table.outputs.shape[1:] != (self.num_classes,):
            raise InputError("These are not the params that `from_outputs` gave with this model.")
        return table


def prepared_for(model: Model, graph: GraphLike) -> Graph:
    """Prepares a graph. A table of embeddings takes a number on each edge for its rating."""
    takes_ratings = isinstance(model, StoredOutputs) and model.uses_weights
    has_numbers = getattr(getattr(graph, "edges", None), "ndim", 0) == 1
    return prepare(graph, weights=True if takes_ratings and has_numbers else None)


def has_fixed_outputs(params: Params) -> bool:
    """Returns whether the params are a table, whose outputs only change for nodes that it lacks."""
    return StoredTable.of(params) is not None


def without_unknown(params: Params, graph: Graph) -> Graph:
    """Hides the nodes that the model has no output of its own for, which only a table can have."""
    if (table := StoredTable.of(params)) is None:
        return graph
    return graph.without_nodes(~table.knows_on_host(graph))


@takes_graphs(returns="nodes")
@jax.jit(static_argnums=0, inline=True)
def _apply(model: StoredOutputs, params: Params, graph: Graph) -> jax.Array:
    outputs = core.corrected(model, params, graph)
    if model.floors is not None:
        outputs = jnp.maximum(outputs, _bounds(model.floors, -np.inf))
    if model.ceilings is not None:
        outputs = jnp.minimum(outputs, _bounds(model.ceilings, np.inf))
    if not model.gives_probabilities:
        return outputs
    table = model.table_in(params)
    probabilities = head_named(model.task).link(outputs)[:, -model.num_classes :]
    is_known, rows = graph.own(table.knows(graph)), graph.own(table.rows(graph))
    return jnp.where(is_known[:, None], rows, probabilities)


def _bounds(by_column: Bounds, unbounded: float) -> np.ndarray:
    return np.array([unbounded if bound is None else bound for bound in by_column], np.float32)
