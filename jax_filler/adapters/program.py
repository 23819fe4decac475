"""A traced model as a flat list of steps, any part of which can be evaluated again.

A *step* is one equation of the model's jaxpr. An attached model works on this trace and not inside
the user's framework. An aggregating layer, or *site*, can then be run on another graph together
with all that the model derives from the edges, such as added self loops, normalisation and edge
states.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jax_filler import unstable
from jax_filler.adapters.marks import read_mark
from jax_filler.adapters.padding import PaddedFeatures

_MATRIX_PRODUCT = (((1,), (0,)), ((), ()))  # the `dimension_numbers` of a plain `a @ b`


class _JaxprVariable(Protocol):
    """A variable or a literal of a jaxpr, of which only the abstract value is read."""

    @property
    def aval(self) -> object: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """A value in a `Program`, compared by identity.

    Two calls of one function may share a jaxpr and so its variables, but each call gets its own
    `Variable`s.
    """

    shape: tuple[int, ...]
    dtype: np.dtype


# A constant of the trace may also be a NumPy array or a scalar, which JAX treats as an array.
Value = jax.Array | PaddedFeatures
Values = dict[Variable, Value]


class Step(NamedTuple):
    """One equation of a jaxpr, with the program's variables that it reads and writes."""

    equation: unstable.Equation
    inputs: list[Variable]
    outputs: list[Variable]


class Program:
    """The steps of a closed jaxpr in order, with the bodies of calls such as `jit` inlined.

    Attributes:
        steps: the equations, each after those whose results it reads.
        constants: the values of the jaxpr's constants and literals.
        inputs: a variable for each leaf of the traced function's arguments.
        outputs: a variable for each leaf of its result.
    """

    def __init__(self, traced: Any) -> None:
        self.steps: list[Step] = []
        self.constants: Values = {}
        self.inputs = [_variable(var) for var in traced.jaxpr.invars]
        self.outputs = self._add(traced, self.inputs)

    def steps_for(self, target: Variable, known: Iterable[Variable] = ()) -> list[Step]:
        """Returns, in order, the steps that are still needed to compute `target`.

        `known` lists variables whose values are at hand already.
        """
        known, wanted, steps = set(known), {target}, []
        for step in reversed(self.steps):
            if any(output in wanted and output not in known for output in step.outputs):
                steps.append(step)
                wanted.update(step.inputs)
        return steps[::-1]

    def reached_from(self, sources: Iterable[Variable]) -> set[Variable]:
        """Returns the `sources` and every variable that depends on one of them."""
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def evaluate(self, target: Variable, values: Values) -> jax.Array:
        """Computes `target` from `values`, and adds to `values` all intermediate results."""
        for step in self.steps_for(target, values):
            results = _run(step.equation, [values[variable] for variable in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
        return _array(values[target])

    def _add(self, traced: Any, inputs: Sequence[Variable]) -> list[Variable]:
        """Appends the steps of an open or closed jaxpr, called on `inputs`. Returns its outputs."""
        jaxpr = getattr(traced, "jaxpr", traced)
        scope = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
            scope[var] = self._constant(var, value)

        def read(var: Any) -> Variable:
            return self._constant(var, var.val) if unstable.is_literal(var) else scope[var]

        for equation in jaxpr.eqns:
            operands = [read(var) for var in equation.invars]
            if (body := unstable.called_body(equation)) is not None:
                outputs = self._add(body, operands)
            elif _changes_nothing(equation):
                outputs = operands
            else:
                outputs = [_variable(var) for var in equation.outvars]
                self.steps.append(Step(equation, operands, outputs))
            scope.update(zip(equation.outvars, outputs, strict=True))
        return [read(var) for var in jaxpr.outvars]

    def _constant(self, var: _JaxprVariable, value: Value) -> Variable:
        variable = _variable(var)
        self.constants[variable] = value
        return variable


def _variable(var: _JaxprVariable) -> Variable:
    return Variable(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", np.dtype(object)))


def _changes_nothing(equation: unstable.Equation) -> bool:
    """Whether the equation is a copy, or a conversion to the type that its input already has.

    Such steps are left out, since they would hide that a site reads the node features themselves.
    """
    return (
        equation.primitive.name in ("convert_element_type", "copy")
        and equation.invars[0].aval == equation.outvars[0].aval
    )


def _run(equation: unstable.Equation, operands: list[Any]) -> Sequence[Value]:
    """Evaluates one equation. Marks and float32 products with a kernel keep the features sparse."""
    if read_mark(equation):
        return operands
    primitive, params = equation.primitive, equation.params
    if (
        primitive.name == "dot_general"
        and isinstance(operands[0], PaddedFeatures)
        and params["dimension_numbers"] == _MATRIX_PRODUCT
        and operands[1].ndim == 2
        and all(_variable(v).dtype == np.float32 for v in (*equation.invars, *equation.outvars))
    ):
        return [operands[0].times(operands[1], params["precision"])]
    return unstable.evaluate(equation, map(_array, operands))


def _array(value: Value) -> jax.Array:
    return value.todense() if isinstance(value, PaddedFeatures) else value
