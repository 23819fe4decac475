"""Moves the work that is the same in every iteration out of a loop's body.

XLA leaves such work in the loop, and it is much of a GNN's epoch: edge normalisation, the
aggregation of fixed features, and every product of a frozen model. This module traces the body to a
jaxpr, and evaluates ahead of the loop each equation that does not depend on the body's arguments.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import numpy as np

from jax_filler import unstable

Result = TypeVar("Result")

# These primitives stay in the loop. Storing their results would turn an expression that fuses for
# free into an array that has to be read.
_FREE = frozenset({"broadcast_in_dim", "iota"})


def hoist_invariants(body: Callable[..., Result], *example: object) -> Callable[..., Result]:
    """Evaluates now every part of `body` that depends only on what it closes over.

    Args:
        body: The function that a loop will call.
        example: Arguments with the structure, shapes and dtypes of those in the loop.

    Returns:
        A function that gives the same results as `body`, and does only the remaining work.
    """
    traced, result_shape = jax.make_jaxpr(body, return_shape=True)(*example)
    jaxpr = traced.jaxpr
    known: dict[unstable.Atom, object] = dict(zip(jaxpr.constvars, traced.consts, strict=True))
    free: set[unstable.Atom] = set()
    evaluated: dict[Hashable, Sequence[object]] = {}
    remaining = []
    for equation in jaxpr.eqns:
        inputs = [var for var in equation.invars if not unstable.is_literal(var)]
        if equation.effects or not all(var in known for var in inputs):
            remaining.append(equation)
            continue
        # Two passes over the same inputs must get the same arrays, not equal ones: XLA cannot
        # see from inside the loop that they are equal, and would repeat all that follows.
        signature = _signature(equation, known)
        if signature not in evaluated:
            evaluated[signature] = _evaluate(equation, known)
        known.update(zip(equation.outvars, evaluated[signature], strict=True))
        if equation.primitive.name in _FREE or all(var in free for var in inputs):
            free.update(equation.outvars)
            remaining.append(equation)

    def rest(*arguments: object) -> Result:
        values = known | dict(zip(jaxpr.invars, jax.tree.leaves(arguments), strict=True))
        for equation in remaining:
            values.update(zip(equation.outvars, _evaluate(equation, values), strict=True))
        results = [_read(var, values) for var in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(result_shape), results)

    return rest


def _signature(equation: unstable.Equation, values: dict[unstable.Atom, object]) -> Hashable:
    """Returns a key that two equations share only if they give the same results."""
    operands = tuple(
        (var.aval, np.asarray(_read(var, values)).tobytes())
        if unstable.is_literal(var)
        else id(values[var])
        for var in equation.invars
    )
    signature = equation.primitive, operands, tuple(equation.params.items())
    try:
        hash(signature)
    except TypeError:
        return object()
    return signature


def _evaluate(equation: unstable.Equation, values: dict[unstable.Atom, object]) -> Sequence[object]:
    return unstable.evaluate(equation, [_read(var, values) for var in equation.invars])


def _read(var: unstable.Atom, values: dict[unstable.Atom, object]) -> object:
    return var.val if unstable.is_literal(var) else values[var]
