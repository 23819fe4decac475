"""Traces a user's model into a `Program`, and finds its sites from the marks in that trace.

A *program* is the model's jaxpr as a flat list of equations, called *steps*. A *site* is one call
of a layer that aggregates over neighbours. A *mark* is an identity equation with a name, which
shows where a site's arguments enter or its result leaves. The *node states* are the argument with a
row for each node that the layer aggregates.

The program is then cut at each site: no step leads from what the layer returns to what the rest of
the model reads. `AttachedModel` supplies that value itself, as the layer's result with any
correction added.
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jraph
import numpy as np

from jax_filler import unstable
from jax_filler.adapters.arrays import Tree
from jax_filler.adapters.marks import INPUT, node_array, read_mark
from jax_filler.adapters.padding import PaddedFeatures, padded_tuple
from jax_filler.adapters.program import Program, Step, Values, Variable
from jax_filler.errors import InputError
from jax_filler.graph import Graph
from jax_filler.models.base import Rngs


class Keys(NamedTuple):
    """The random keys of one forward pass. Either may be None.

    Attributes:
        dropout: the key for the user's `train_apply`.
        rngs: what the user's `apply` takes as its last argument.
    """

    dropout: jax.Array | None = None
    rngs: Rngs | None = None


# A graph's pytree structure, and the shape and type of each of its leaves.
GraphShapes = tuple[jax.tree_util.PyTreeDef, list[tuple[tuple[int, ...], np.dtype]]]


class TracedSite(NamedTuple):
    """The variables of the program at which one call of a site begins and ends.

    Attributes:
        name: the site's name, with `#2`, `#3` and so on for later calls of the same layer.
        source: the node states as the model passes them to the layer.
        entries: the same states as the layer receives them, once for each argument that holds them.
        result: what the layer returns.
        output: what the rest of the model reads. No step computes it: the hook supplies it.
    """

    name: str
    source: Variable
    entries: list[Variable]
    result: Variable
    output: Variable


@dataclasses.dataclass(frozen=True)
class Trace:
    """A model's program for graphs of one shape.

    Attributes:
        program: the steps, cut at each site.
        sites: the sites, in the order in which they run.
        graph: the padded `GraphsTuple`, with the program's input variables in place of its arrays.
        others: the remaining input variables, for the leaves of the weights and then the keys.
        keys: the variables among `others` that hold random keys.
        shapes: the structure, shapes and types of the graph that was traced.
        axes: the axes of an enclosing `shard_map`. Every input counts as varying over all of them.
    """

    program: Program
    sites: list[TracedSite]
    graph: jraph.GraphsTuple
    others: list[Variable]
    keys: list[Variable]
    shapes: GraphShapes
    axes: frozenset[Hashable]

    @property
    def features(self) -> Variable:
        return self.graph.nodes

    @property
    def logits(self) -> Variable:
        return self.program.outputs[0]

    @property
    def computes_globals(self) -> bool:
        """Whether the model returns a `GraphsTuple` with `globals` that depend on the nodes."""
        states = [self.features, *(site.output for site in self.sites)]
        return not self.program.reached_from(states).isdisjoint(self.program.outputs[1:])

    def fits(self, graph: Graph) -> bool:
        """Whether this trace is valid for `graph`, which it is if the shapes and types agree."""
        return _shapes(graph) == self.shapes

    def varying(self, tree: Tree) -> Tree:
        """Returns the same arrays, marked as varying over the `shard_map` axes of this trace."""
        return unstable.varying_over(self.axes, tree)

    def inputs(self, weights: object, graph: Graph, keys: Keys) -> Values:
        """Returns the values that an evaluation starts from: the program's inputs and constants."""
        weights, graph, keys = self.varying((weights, graph, keys))
        padded = padded_tuple(graph)._replace(nodes=PaddedFeatures(graph.nodes))
        variables = [*jax.tree.leaves(self.graph), *self.others]
        given = zip(variables, jax.tree.leaves((padded, weights, keys)), strict=True)
        return self.program.constants | dict(given)


def trace_model(
    run: Callable[[Tree, jraph.GraphsTuple, Keys], object],
    weights: Tree,
    graph: Graph,
    keys: Keys,
    axes: frozenset[Hashable],
) -> Trace:
    """Traces `run` on the padded form of `graph`, and finds its sites.

    Only the shapes and types of `weights`, `graph` and `keys` matter. `axes` are those of an
    enclosing `shard_map` over which any of them varies.
    """

    def inputs(weights: Tree, graph: Graph, keys: Keys) -> tuple[jraph.GraphsTuple, Tree, Keys]:
        weights, graph, keys = unstable.varying_over(axes, (weights, graph, keys))
        nodes = PaddedFeatures(graph.nodes).todense()
        return padded_tuple(graph)._replace(nodes=nodes), weights, keys

    def outputs(padded: jraph.GraphsTuple, weights: Tree, keys: Keys) -> tuple[jax.Array, object]:
        # A jitted function would answer from its cache, without marks. This also unrolls scans.
        with jax.disable_jit():
            result = run(weights, padded, keys)
        return node_array(result, "The model"), _globals_in(result)

    padded, weights, keys = jax.eval_shape(inputs, weights, graph, keys)
    program = Program(jax.make_jaxpr(outputs)(padded, weights, keys))
    leaves, structure = jax.tree.flatten(padded)
    variables = jax.tree.unflatten(structure, program.inputs[: len(leaves)])
    others = program.inputs[len(leaves) :]
    key_variables = others[len(jax.tree.leaves(weights)) :]
    sites = _cut_at_sites(program, variables.nodes)
    return Trace(program, sites, variables, others, key_variables, _shapes(graph), axes)


def _globals_in(result: object) -> object:
    """Returns the `globals` of the `GraphsTuple` that a model returned, or None without one."""
    if isinstance(result, jraph.GraphsTuple):
        return result.globals
    return _globals_in(result[0]) if isinstance(result, tuple | list) else None


def _shapes(graph: Graph) -> GraphShapes:
    leaves, structure = jax.tree.flatten(graph.whole)
    return structure, [(jax.typeof(leaf).shape, jax.typeof(leaf).dtype) for leaf in leaves]


def _cut_at_sites(program: Program, features: Variable) -> list[TracedSite]:
    """Returns the program's sites, and removes from it the step from each result to its output."""
    _connect_observed_marks(program)
    marks = [(step, mark) for step in program.steps if (mark := read_mark(step.equation))]
    ends = {id(step) for step, (kind, _) in marks if kind != INPUT}
    program.steps = [step for step in program.steps if id(step) not in ends]

    sites: list[TracedSite] = []
    calls: Counter[str] = Counter()
    arguments: list[Step] = []
    current = None
    for step, (kind, layer) in marks:
        if current not in (None, layer):
            raise InputError(f"Site {layer!r} lies inside site {current!r}. Choose one of the two.")
        if kind == INPUT:
            current = layer
            arguments.append(step)
            continue
        calls[layer] += 1
        name = layer if calls[layer] == 1 else f"{layer}#{calls[layer]}"
        result, output = step.inputs[0], step.outputs[0]
        if result.shape[0] != features.shape[0]:
            raise InputError(
                f"Site {name!r} must return a row for each node, but returns {list(result.shape)} "
                f"for {features.shape[0]} nodes, of which one is padding."
            )
        states = [features, *(site.output for site in sites)]
        source = _node_states(program, name, arguments, result, states)
        entries = [argument.outputs[0] for argument in arguments if argument.inputs[0] is source]
        sites.append(TracedSite(name, source, entries, result, output))
        current, arguments = None, []
    return sites


def _connect_observed_marks(program: Program) -> None:
    """Makes the program read the marks of calls that were only observed, as it reads other marks.

    The calls of a plain function are *observed* through `sys.settrace`, which can add marks but
    cannot hand their results to the function. So no step reads those marks at first.

    Afterwards, each step inside such a call reads the marked arguments. Every reader of the call's
    result reads its marked output, even inside the call, where a `GraphNetwork` pools it into the
    globals.
    """
    read = {variable for step in program.steps for variable in step.inputs} | {*program.outputs}
    arguments: dict[Variable, Variable] = {}
    start = 0
    for position, step in enumerate(program.steps):
        if not (mark := read_mark(step.equation)):
            continue
        (given,), (marked,) = step.inputs, step.outputs
        if mark[0] == INPUT:
            arguments.setdefault(given, marked)
            start = position + 1
            continue
        if marked not in read:
            _replace_inputs(program.steps[start : position + 1], arguments)
            output = {step.inputs[0]: marked}
            _replace_inputs((other for other in program.steps if other is not step), output)
            program.outputs = [output.get(variable, variable) for variable in program.outputs]
        arguments = {}


def _replace_inputs(steps: Iterable[Step], replacements: Mapping[Variable, Variable]) -> None:
    for step in steps:
        step.inputs[:] = [replacements.get(variable, variable) for variable in step.inputs]


def _node_states(
    program: Program,
    name: str,
    arguments: Sequence[Step],
    result: Variable,
    states: Sequence[Variable],
) -> Variable:
    """Decides which of a site's marked `arguments` holds the node states, and returns its source.

    The candidates are the arguments that the layer reads and that have a row for each node.
    `states` lists the features and then the outputs of the earlier sites. Going through `states`
    from last to first, the choice is the first candidate that depends on one. That rules out
    weights, a dense adjacency, the outdated `nodes` of a `GraphsTuple`, and an initial residual
    connection.
    """
    read = {id(step) for step in program.steps_for(result)}
    candidates = [
        step.inputs[0]
        for step in arguments
        if id(step) in read and step.inputs[0].shape[0] == result.shape[0]
    ]
    if not candidates:
        raise InputError(
            f"Site {name!r} reads no node states [nodes, width] from its arguments. Pass them as "
            "an array or as the nodes of a GraphsTuple."
        )
    if len(set(candidates)) > 1:
        for state in reversed(states):
            reached = program.reached_from([state])
            if later := [candidate for candidate in candidates if candidate in reached]:
                return later[0]
    return candidates[0]
