"""A traced model as a flat list of steps, of which any part can be run again.

Working on the trace, not inside the framework, lets a site be run on another graph together with
all that the model derives from the edges: added self loops, normalisation, edge states.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_filler import unstable
from jax_filler.adapters.marks import read_mark
from jax_filler.adapters.padding import PaddedFeatures

_MATRIX_PRODUCT = (((1,), (0,)), ((), ()))


@dataclasses.dataclass(frozen=True, eq=False)
class Variable:
    """Unlike a jaxpr's, it is not shared between two calls of one function."""

    shape: tuple[int, ...]
    dtype: Any


Values = dict[Variable, Any]


class Step(NamedTuple):
    equation: unstable.Equation
    inputs: list[Variable]
    outputs: list[Variable]


class Program:
    """The steps of a closed jaxpr, in order, with the bodies of its calls written out."""

    def __init__(self, traced: Any) -> None:
        self.steps: list[Step] = []
        self.constants: Values = {}
        self.inputs = [_variable(var) for var in traced.jaxpr.invars]
        self.outputs = self._add(traced, self.inputs)

    def steps_for(self, target: Variable, known: Iterable[Variable] = ()) -> list[Step]:
        """What it takes to compute `target` from the `known` variables and the inputs."""
        known, wanted, steps = set(known), {target}, []
        for step in reversed(self.steps):
            if any(output in wanted and output not in known for output in step.outputs):
                steps.append(step)
                wanted.update(step.inputs)
        return steps[::-1]

    def reached_from(self, sources: Iterable[Variable]) -> set[Variable]:
        """The `sources` and every variable that depends on one."""
        reached = set(sources)
        for step in self.steps:
            if not reached.isdisjoint(step.inputs):
                reached.update(step.outputs)
        return reached

    def evaluate(self, target: Variable, values: Values) -> Any:
        """Computes `target`, and adds to `values` what it computes on the way."""
        for step in self.steps_for(target, values):
            results = _run(step.equation, [values[variable] for variable in step.inputs])
            values.update(zip(step.outputs, results, strict=True))
        return _array(values[target])

    def _add(self, traced: Any, inputs: Sequence[Variable]) -> list[Variable]:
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

    def _constant(self, var: Any, value: Any) -> Variable:
        variable = _variable(var)
        self.constants[variable] = value
        return variable


def _variable(var: Any) -> Variable:
    return Variable(getattr(var.aval, "shape", ()), getattr(var.aval, "dtype", np.dtype(object)))


def _changes_nothing(equation: unstable.Equation) -> bool:
    """Such a step would hide that a site reads the features themselves."""
    return (
        equation.primitive.name in ("convert_element_type", "copy")
        and equation.invars[0].aval == equation.outvars[0].aval
    )


def _run(equation: unstable.Equation, operands: list[Any]) -> Sequence[Any]:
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


def _array(value: Any) -> Any:
    return value.todense() if isinstance(value, PaddedFeatures) else value
