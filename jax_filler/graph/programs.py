"""`takes_graphs`, through which a computation receives any graph and returns its results.

A partitioned graph is held in one form and computed on in another. Its holder sees the nodes in
their original order. Compiled code sees arrays that are reordered, padded and sharded over devices.
This decorator converts arguments and results between the two, so that neither the function nor its
callers need to know which kind of graph they have. With any other graph it does nothing.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jax_filler import unstable
from jax_filler.graph.sharding import to_host

Function = TypeVar("Function", bound=Callable[..., object])
Returns = Literal["summary", "nodes", "slots", "graph", "intermediate"]


class Divided:
    """The conversions that `takes_graphs` needs of a graph that is divided among devices."""

    @property
    def parts(self) -> object:
        """The graph that compiled code computes on."""
        raise NotImplementedError

    def with_parts(self, parts: object) -> object:
        """Returns the divided graph that has these `parts`."""
        raise NotImplementedError

    def distribute(self, rows: jax.Array | np.ndarray) -> jax.Array:
        """Converts an array over this graph's nodes to one over the nodes of `parts`."""
        raise NotImplementedError

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        """Returns the row that each of these nodes has in `parts`. It runs on the host."""
        raise NotImplementedError

    def collect(self, rows: jax.Array) -> ArrayLike:
        """Converts an array over the nodes of `parts` to one over this graph's nodes."""
        raise NotImplementedError

    def collect_slots(self, values: jax.Array) -> np.ndarray:
        """Converts an array over the slots of `parts` to one over this graph's slots."""
        raise NotImplementedError


def takes_graphs(
    *,
    by_node: Sequence[str] = (),
    node_ids: Sequence[str] = (),
    returns: Returns | tuple[Returns, ...] = "summary",
) -> Callable[[Function], Function]:
    """Decorates a pure function, jitted or not, whose arguments include graphs or lists of them.

    A jitted function keeps its `trace` method.

    Args:
        by_node: the names of the arguments that have a row for each node, or are None.
        node_ids: the names of those that list nodes by their ids, in NumPy, or are None.
        returns: what the result is, or each entry of a tuple of results. `"nodes"` and `"slots"`
            have a row for each of those, and come back in the caller's order. `"graph"` is a
            changed graph. A `"summary"` is a pytree of small arrays, such as weights, and comes
            back fit for use with any graph. An `"intermediate"` stays where and as it is, and
            serves only as an argument of another such function on the same nodes.
    """

    def decorate(function: Function) -> Function:
        def converting(
            call: Callable[..., object], returned: Returns | tuple[Returns, ...]
        ) -> Callable[..., object]:
            def run(*args: object, **kwargs: object) -> object:
                given = (*args, *kwargs.values())
                if (graph := next((x for x in given if isinstance(x, Divided)), None)) is None:
                    return call(*args, **kwargs)
                bound = inspect.signature(function).bind(*args, **kwargs)
                for name, value in bound.arguments.items():
                    if value is not None and name in by_node:
                        bound.arguments[name] = graph.distribute(value)
                    elif value is not None and name in node_ids:
                        bound.arguments[name] = graph.rows_of(value)
                args = tuple(map(_computed_on, bound.args))
                kwargs = {name: _computed_on(value) for name, value in bound.kwargs.items()}
                return _for_the_caller(graph, call(*args, **kwargs), returned)

            return run

        wrapped = functools.wraps(function, updated=())(converting(function, returns))
        if hasattr(function, "trace"):
            vars(wrapped)["trace"] = converting(function.trace, "intermediate")
        return cast(Function, wrapped)

    return decorate


def _computed_on(argument: object) -> object:
    if isinstance(argument, list):
        return list(map(_computed_on, argument))
    return argument.parts if isinstance(argument, Divided) else argument


def _for_the_caller(graph: Divided, result: Any, returns: Returns | tuple[Returns, ...]) -> object:
    match returns:
        case "nodes":
            return graph.collect(result)
        case "slots":
            return graph.collect_slots(result)
        case "graph":
            return graph.with_parts(result)
        case "summary" if not any(map(unstable.is_traced, jax.tree.leaves(result))):
            return jax.device_put(to_host(result))
        case tuple():
            return tuple(_for_the_caller(graph, *one) for one in zip(result, returns, strict=True))
    return result
