"""Groups of nodes by degree and by homophily, which show where a model loses its accuracy.

Both traits are measured on the intact graph, so a group is the same at every level of a shift.
"""

from typing import NamedTuple, Self

import numpy as np

from jax_filler.graph import Graph

GROUPS = ("all", "head", "tail", "homophilous", "heterophilous")


class NodeTraits(NamedTuple):
    """The two traits by which nodes are grouped.

    Attributes:
        degree: `[nodes]`, the number of links into each node.
        homophily: `[nodes]`, the share of a node's labelled neighbours that have its label, with
            the node counted as its own neighbour. It is None if no classes were given.
    """

    degree: np.ndarray
    homophily: np.ndarray | None = None

    @classmethod
    def of(cls, graph: Graph, classes: np.ndarray | None) -> Self:
        if classes is None:
            return cls(np.asarray(graph.degree))
        labels, index = classes.astype(np.int32), graph.index
        senders = labels[np.asarray(index.cols)]
        counted = (np.asarray(graph.links) | np.asarray(graph.loops)) & (senders >= 0)
        agreeing = counted & (senders == labels[np.asarray(index.rows)])
        same, total = (
            np.add.reduceat(slots, np.asarray(index.indptr)[:-1], dtype=np.int32)
            for slots in (agreeing, counted)
        )
        return cls(np.asarray(graph.degree), same / np.maximum(total, 1))

    def groups(self, scored: np.ndarray, owners: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Returns the positions of each group's rows, by the names in `GROUPS`.

        The groups are all rows of the mask `scored`, and their top and bottom third by each trait.
        A row has the traits of the node `owners[row]`, or by default of the node `row`.
        """
        rows = np.flatnonzero(scored)
        third, members = max(len(rows) // 3, 1), [rows]
        for trait in self:
            if trait is not None:
                ranked = rows[
                    np.argsort(trait[rows if owners is None else owners[rows]], kind="stable")
                ]
                members += [ranked[-third:], ranked[:third]]
        return dict(zip(GROUPS, members, strict=False))
