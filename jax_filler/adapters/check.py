"""The checks that every adapter of a JAX model runs before it returns.

Each fault that they find, such as dropout left on or a cached adjacency, would otherwise give wrong
logits without any error. The last check compares the attached model with the user's own call, on
the given graph and again with half of its edges.

If the weights are traced, the checks of values become part of the caller's program, and raise
their error when it runs.

A *site* is a layer that aggregates over neighbours. The *own call* is the user's model as they
wrote it, run on a plain `GraphsTuple`, and the *attached* model is the traced program that stands
in for it. A *real* row of the outputs is one that is not padding.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import jraph
import numpy as np

from jax_filler import unstable
from jax_filler.adapters.attached import AttachedModel, Run
from jax_filler.adapters.marks import Result, culprit, marks_inside, node_array
from jax_filler.adapters.program import Variable
from jax_filler.adapters.selection import Selection
from jax_filler.adapters.tracing import Keys, Trace
from jax_filler.core import Params, Site, list_sites, uncorrected
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare, thin_edges
from jax_filler.graph.features import EXACT_INTEGERS, are_exact_integers, dense
from jax_filler.graph.padding import Array
from jax_filler.ops.host import array_module

# Computes the logits of the user's own call, from the params and the graph as the user has it.
OwnCall = Callable[[Params, jraph.GraphsTuple, Keys], jax.Array]

_TURN_DROPOUT_OFF = (
    "Turn dropout off in what you attach (deterministic=True, model.eval() in NNX, "
    "eqx.nn.inference_mode in Equinox); `train_apply` is the place for it. If the model is "
    "meant to draw random numbers, pass its `rngs`."
)
_FIXED_SIZE = (
    "fails when the number of nodes or edges changes. It must take both from the graph that it is "
    "given, and so can keep no cached adjacency and no weights per node or edge."
)
# Linen, Haiku and Equinox share no exception for dropout without a key, so this matches the text.
_LACKS_KEY = re.compile("needs PRNG|non-None PRNGKey|requires a key")
# Errors that do not come from the weights' shapes.
_IS_PAST_THE_SHAPES = re.compile(f"{_LACKS_KEY.pattern}|stacked models differ")


def checked(
    model: AttachedModel, params: Params, graph: GraphLike, reference: Run, selection: Selection
) -> tuple[AttachedModel, Params]:
    """Checks an attached model, fills in its sites and width, and returns it with its params.

    Args:
        model: the model as the adapter built it.
        params: its params, from `nest`. If they stack several seeds' weights along a leading axis,
            only the first seed is checked.
        graph: the graph to run the checks on.
        reference: the user's own call, whose logits the attached model must reproduce.
        selection: the sites that the user asked for, all of which must run.
    """
    marked = model._run

    def observed(weights: object, graph: jraph.GraphsTuple, keys: Keys) -> object:
        with selection.observing_functions():
            return marked(weights, graph, keys)

    model, prepared = dataclasses.replace(model, _run=observed), prepare(graph)
    is_traced = _is_traced(prepared)
    if is_traced and isinstance(graph, Graph):
        raise InputError(
            "A traced `Graph` cannot be given to your own model for comparison. Attach on the "
            "GraphsTuple, or on any graph with the same features that is not traced."
        )
    plain = graph if is_traced else prepared.to_graphs_tuple()
    own_call = jax.jit(functools.partial(_own_logits, model, reference))

    def check(model: AttachedModel) -> tuple[AttachedModel, Params]:
        first = _one_seed(
            own_call,
            jax.lax.stop_gradient(params) if _is_traced(params) else params,
            plain,
            model._keys,
        )
        return _checked(model, first, prepared, plain, own_call, selection), params

    if prepared.feature_type is None:
        return check(model)
    # Integer features are tried as floats first, which stay sparse and can be a site's input.
    # That fails for a model that looks them up in a table, which then gets them as integers.
    with contextlib.suppress(Exception):  # an unrelated error comes again in the second try
        return check(model)
    if not is_traced and not are_exact_integers(dense(jax.device_get(prepared.nodes))):
        raise InputError(
            f"Integer features that a model looks up must be below {EXACT_INTEGERS:,}, since they "
            "are kept as float32. Number them from 0."
        )
    return check(dataclasses.replace(model, _feature_type=prepared.feature_type))


def _is_traced(tree: object) -> bool:
    return any(map(unstable.is_traced, jax.tree.leaves(tree)))


def _one_seed(own_call: OwnCall, params: Params, plain: jraph.GraphsTuple, keys: Keys) -> Params:
    """Returns `params`, or the first entry of each array if they are a stack of several models.

    They are a stack if all arrays share a leading axis, and the model runs only without it.
    """

    def runs_on(params: Params) -> bool:
        try:
            jax.eval_shape(own_call, params, plain, keys)
        except Exception as error:  # The frameworks share no class of error for a wrong shape.
            return bool(_IS_PAST_THE_SHAPES.search(str(error)))
        return True

    leading = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(params)}
    if len(leading) != 1 or leading & {(), (0,)} or runs_on(params):
        return params
    first = jax.tree.map(lambda leaf: leaf[0], params)
    return first if runs_on(first) else params


def _checked(
    model: AttachedModel,
    params: Params,
    graph: Graph,
    plain: jraph.GraphsTuple,
    own_call: OwnCall,
    selection: Selection,
) -> AttachedModel:
    """Runs all checks, with the features in the type that `model` asks for.

    `plain` is `graph` in the form that the user's own code takes.
    """
    keys = model._keys
    # The user's own call runs first, so that an error in it reaches them unchanged.
    try:
        expected = _known(own_call(params, plain, keys))
    except Exception as error:
        if _LACKS_KEY.search(str(error)):
            _explained(model._trace, params, graph, keys)  # This fails too, but can name the site.
        raise
    predicts_graphs = len(expected) != graph.num_nodes
    model = dataclasses.replace(
        model, num_classes=expected.shape[1], predicts_graphs=predicts_graphs
    )
    real = _known(graph).graph_mask() if predicts_graphs else _known(graph.node_mask)
    _check_outputs(expected, real)

    # Under this default, only products that ask for a lower precision show one in the trace.
    with jax.default_matmul_precision("highest"):
        trace = _explained(model._trace, params, graph, keys)
    for step in trace.program.steps:
        for name in marks_inside(step.equation):
            raise InputError(
                f"Site {name!r} never fires, because it lies inside JAX's "
                f"`{step.equation.primitive.name}`. Move it out of that branch, loop or rule."
            )
    if trace.computes_globals:
        raise InputError(
            "The model returns a GraphsTuple whose `globals` it has computed, so it is unclear "
            "which are its logits. Attach a function that returns the `.globals` of a model for "
            "whole graphs, or the `.nodes` of a model for nodes."
        )
    selection.check_fired([site.name for site in trace.sites])
    _check_program(trace, model._trace(params, graph, keys))
    sites = list_sites(model, params, graph) if trace.sites else ()
    model = dataclasses.replace(model, sites=sites, _rounding=_rounding(trace))

    tolerance = max(1e-4, 8 * model._rounding)  # relative to the largest logit
    logits, findings = _known(_probe(model, params, graph))
    has_links = _known(graph.links).any()
    for site in sites:
        _raise_when_known(
            functools.partial(_check_site, site.name), has_links, *findings[site.name]
        )
    _compare(logits, expected, real, tolerance, "this graph")

    if not _is_traced(graph):  # The user's own call needs to know how many edges are left.
        with jax.ensure_compile_time_eval():
            thinned = thin_edges(graph, 0.5, jax.random.key(0))
        expected = _known(_explained(own_call, params, thinned.to_graphs_tuple(), keys))
        logits = _known(_probe(model, params, thinned)[0])
        _compare(logits, expected, real, tolerance, "this graph with half of its edges")
    return model


def _known(tree: Result) -> Result:
    """Returns the arrays in NumPy, where checking them compiles nothing, unless they are traced."""
    return tree if _is_traced(tree) else jax.device_get(tree)


def _raise_when_known(check: Callable[..., None], *scalars: object) -> None:
    """Calls `check(*scalars)` now or, if they are traced, when the caller's program has them."""
    if _is_traced(scalars):
        jax.debug.callback(check, *scalars)
    else:
        check(*scalars)


def _own_logits(
    model: AttachedModel, reference: Run, params: Params, graph: jraph.GraphsTuple, keys: Keys
) -> jax.Array:
    """Returns the logits of the user's own call, computed at the highest matmul precision."""
    with jax.default_matmul_precision("highest"):
        logits = node_array(reference(model.original(params), graph, keys), "The model")
    nodes, graphs = np.shape(graph.nodes)[0], len(graph.n_node)
    if logits.ndim != 2 or len(logits) not in (nodes, graphs):
        raise InputError(
            "The model must give logits [nodes, classes] or [graphs, classes], but gives "
            f"{list(logits.shape)} for {nodes} nodes in {graphs} graphs."
        )
    if nodes == graphs:
        raise InputError(
            "This batch has as many graphs as nodes, so it does not show which of them the model "
            "predicts for. Attach on another one."
        )
    return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))


def _check_outputs(outputs: Array, real: Array) -> None:
    """Refuses outputs that are not finite, or are probabilities, in the rows that are `real`."""

    def check(are_finite: bool, are_probabilities: bool) -> None:
        if not are_finite:
            raise InputError(
                "The model's own logits on this graph are not finite. Check its weights."
            )
        if are_probabilities and outputs.shape[1] > 1:
            raise InputError(
                "The model gives probabilities: each row of its outputs adds up to 1. Attach it "
                "without its final softmax, and apply that to the repaired model's logits."
            )

    xp = array_module(outputs, real)
    rows = xp.where(real[:, None], outputs, 1 / outputs.shape[1])
    is_distribution = (rows.min(axis=1) >= 0) & (abs(rows.sum(axis=1) - 1) <= 0.01)
    _raise_when_known(check, xp.isfinite(rows).all(), is_distribution.all())


def _explained(function: Callable[..., Result], *arguments: object) -> Result:
    """Calls `function`, and turns a failure into an `InputError` that names the likely cause.

    The caller has just seen the model work at another size, or fail for lack of a random key. So
    the cause is either a size that is fixed in the model, or dropout that is still on.
    """
    try:
        return function(*arguments)
    except InputError:
        raise
    except Exception as error:  # The frameworks share no class of error for a wrong shape.
        if _LACKS_KEY.search(str(error)):
            raise InputError(f"{culprit(error)} is still random. {_TURN_DROPOUT_OFF}") from error
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise InputError(f"{culprit(error)} {_FIXED_SIZE} ({cause})") from error


def _check_program(trace: Trace, again: Trace) -> None:
    """Refuses a random model, a site that reads no edges, and a site that the logits do not use.

    Draws from the `rngs` that the adapter was given are allowed. `again` is a second trace of the
    same model, which reveals random draws made outside JAX.
    """
    program, ends = trace.program, (trace.graph.senders, trace.graph.receivers)
    differing, given = _differing_constants(trace, again), program.reached_from(trace.keys)

    def reads(target: Variable, known: Iterable[Variable] = ()) -> set[Variable]:
        steps = program.steps_for(target, known)
        return {target, *(variable for step in steps for variable in step.inputs)}

    def check_fixed(what: str, variables: set[Variable]) -> None:
        has_key = any(jnp.issubdtype(v.dtype, jax.dtypes.prng_key) for v in variables - given)
        if has_key or variables & differing:
            raise InputError(f"{what} is still random. {_TURN_DROPOUT_OFF}")

    for site in trace.sites:
        inside = reads(site.result, site.entries)
        check_fixed(f"The input of site {site.name!r}", reads(site.source))
        check_fixed(f"Site {site.name!r}", inside)
        if inside.isdisjoint(ends):
            raise _ignores_graph(site.name)
    used = reads(trace.logits)
    after = f" after site {trace.sites[-1].name!r}" if trace.sites else ""
    check_fixed(f"The model{after}", used)
    for site in reversed(trace.sites):
        if site.output not in used:
            raise InputError(f"The logits do not depend on site {site.name!r}. Leave it out.")
        used |= reads(site.result)


def _differing_constants(first: Trace, second: Trace) -> set[Variable]:
    """Returns the constants of `first` that have other values in `second`.

    A draw from NumPy's or Python's generator enters a trace as a constant, which is a different one
    each time that the model is traced.
    """
    pairs = zip(first.program.constants.items(), second.program.constants.values(), strict=False)
    return {
        variable
        for (variable, one), other in pairs
        if one is not other
        and jnp.issubdtype(variable.dtype, jnp.number) | jnp.issubdtype(variable.dtype, jnp.bool_)
        and np.asarray(one).tobytes() != np.asarray(other).tobytes()
    }


def _ignores_graph(name: str) -> InputError:
    return InputError(
        f"Site {name!r} ignores the edges that it is given. Is it an aggregating layer, and does "
        "it keep no cached adjacency?"
    )


@functools.partial(jax.jit, static_argnums=0)
def _probe(
    model: AttachedModel, params: Params, graph: Graph
) -> tuple[jax.Array, dict[str, tuple[jax.Array, jax.Array]]]:
    """Runs the model with a zero correction at each site, and runs each site without edges too.

    Returns the logits and, for each site's name, two flags: whether removing the edges changes its
    output, and whether that output is still finite.
    """
    isolated, real, findings = graph.without_edges(), graph.node_mask[:, None], {}

    def hook(site: Site) -> jax.Array:
        z, alone = uncorrected(site), site.aggregate(isolated, site.h)
        findings[site.name] = (z != alone).any(where=real), jnp.isfinite(alone).all(where=real)
        return z + graph.receiver_linear(site.h, jnp.zeros((site.h.shape[1], z.shape[1]), z.dtype))

    with jax.default_matmul_precision("highest"):
        return model.forward(params, graph, hook), findings


def _check_site(name: str, has_links: bool, changes: bool, is_finite: bool) -> None:
    if not is_finite:
        raise InputError(
            f"Site {name!r} is not finite on a node without edges. If it divides by the degree, "
            "divide by jnp.maximum(degree, 1)."
        )
    if has_links and not changes:
        raise _ignores_graph(name)


def _rounding(trace: Trace) -> float:
    """Returns the machine epsilon of the least precise float type that the model computes in.

    A product that asks for less than the highest precision counts as bfloat16, since an accelerator
    may round its factors to that.
    """
    dtypes = {variable.dtype for step in trace.program.steps for variable in step.outputs}
    if any(unstable.rounds_factors(step.equation) for step in trace.program.steps):
        dtypes.add(jnp.bfloat16)
    return max(float(jnp.finfo(t).eps) for t in dtypes if jnp.issubdtype(t, jnp.floating))


def _compare(logits: Array, expected: Array, real: Array, tolerance: float, where: str) -> None:
    """Raises if a logit in a `real` row is off by more than `tolerance` times the largest one."""

    def check(difference: float, largest: float) -> None:
        if not float(difference) <= tolerance * float(largest):
            raise InputError(
                f"With a zero correction, the logits on {where} differ from the model's own by up "
                f"to {float(difference):.3g}. Dropped edges point at one padding node, which a "
                "statistic over all nodes or edges takes in. Let batch normalisation use its "
                "running statistics, pool by `n_node` and `n_edge`, or do this in an `update` of "
                "`from_layers`."
            )

    xp = array_module(logits, expected, real)
    logits, expected = (xp.where(real[:, None], each, 0) for each in (logits, expected))
    _raise_when_known(check, abs(logits - expected).max(), abs(expected).max())
