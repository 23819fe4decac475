"""`takes_graphs`, a decorator that lets one function take both ordinary and partitioned graphs.

`partition` divides a graph's nodes among several devices, and each device's share is a *part*. Such
a graph has two forms:

- The caller holds a `Partitioned`, which shows the nodes and edges in their original order.
- Compiled code computes on its attribute `parts`, a `Graph` of the class `Parts`. Each of its
  arrays holds the first part's rows, then the second's, and so on. The parts are padded to one
  size, and each lies on its own device. A node's row there is therefore not its id.

The decorator converts arguments to the second form and results back to the first, so that neither
the function nor its callers need to know whether their graph is partitioned. With an ordinary graph
it only calls the function.

A *slot* is one entry of a graph's sparse adjacency index. There is one for each edge, and one for
each node's self loop.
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
    """The conversions that `takes_graphs` needs of a graph that is divided among devices.

    `Partitioned` implements them. They are declared here because its module depends on this one.
    """

    @property
    def parts(self) -> object:
        """The graph that compiled code computes on: all parts, padded and sharded over devices."""
        raise NotImplementedError

    def with_parts(self, parts: object) -> object:
        """Returns the graph that a caller holds for these `parts`, such as after dropping edges."""
        raise NotImplementedError

    def distribute(self, rows: jax.Array | np.ndarray) -> jax.Array:
        """Reorders, pads and shards an array `[nodes, ...]`, so that its rows match `parts`."""
        raise NotImplementedError

    def rows_of(self, nodes: np.ndarray) -> np.ndarray:
        """Converts node ids to those nodes' rows in `parts`. It runs on the host."""
        raise NotImplementedError

    def collect(self, rows: jax.Array) -> ArrayLike:
        """Undoes `distribute`: returns `[nodes, ...]` in the order of the ids, without padding."""
        raise NotImplementedError

    def collect_slots(self, values: jax.Array) -> np.ndarray:
        """Puts an array with an entry for each slot of `parts` in the whole graph's order."""
        raise NotImplementedError


def takes_graphs(
    *,
    by_node: Sequence[str] = (),
    node_ids: Sequence[str] = (),
    returns: Returns | tuple[Returns, ...] = "summary",
) -> Callable[[Function], Function]:
    """Decorates a pure function, jitted or not, that takes a graph which may be partitioned.

    The conversion happens only if some argument is itself a partitioned graph, and the first such
    argument decides the order of the rows. Every partitioned graph among the arguments is then
    replaced by its `parts`, and so is any inside a list. Graphs in a tuple or a dict are not
    converted, and graphs in a list do not start the conversion by themselves.

    A jitted function keeps its `trace` method, which converts its arguments in the same way.

    Args:
        by_node: the names of the arguments that are arrays `[nodes, ...]`, such as labels. They are
            reordered to match the parts, unless they are None.
        node_ids: the names of the arguments that are NumPy arrays of node ids. Each id becomes that
            node's row in the parts, unless the argument is None.
        returns: what the result is, or a tuple that says so for each of several results. `"nodes"`
            is an array with a row for each node, and `"slots"` one with an entry for each slot;
            both come back in the caller's order. `"graph"` is the graph after some change. A
            `"summary"` is a pytree of small arrays that belong to no node, such as weights or a
            score, and comes back on the default device. An `"intermediate"` is not converted at
            all, so any rows of nodes in it serve only as an argument of another such function on
            the same graph.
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
    """Replaces a partitioned graph, or each one in a list, with its `parts`."""
    if isinstance(argument, list):
        return list(map(_computed_on, argument))
    return argument.parts if isinstance(argument, Divided) else argument


def _for_the_caller(graph: Divided, result: Any, returns: Returns | tuple[Returns, ...]) -> object:
    """Converts a result that was computed on `graph.parts` to the caller's form."""
    match returns:
        case "nodes":
            return graph.collect(result)
        case "slots":
            return graph.collect_slots(result)
        case "graph":
            return graph.with_parts(result)
        case "summary" if not any(map(unstable.is_traced, jax.tree.leaves(result))):
            # The result is committed to this graph's devices, so `jit` would refuse it beside a
            # graph on other devices. A round trip through the host frees it of that, and gives
            # every host all of it. A traced result cannot leave the program, and stays.
            return jax.device_put(to_host(result))
        case tuple():
            return tuple(_for_the_caller(graph, *one) for one in zip(result, returns, strict=True))
    return result
