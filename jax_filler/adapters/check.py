"""The checks that every adapter of a JAX model runs before it returns.

Each fault that they find, such as dropout left on or a cached adjacency, would otherwise give wrong
logits without any error. The last check compares the attached model with the user's own call, on
the given graph and again with half of its edges.
"""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import jraph
import numpy as np

from jax_filler import unstable
from jax_filler.adapters.attached import AttachedModel
from jax_filler.adapters.marks import Result, culprit, marks_inside, node_array
from jax_filler.adapters.program import Variable
from jax_filler.adapters.tracing import Trace
from jax_filler.core import Params, Site, list_sites, uncorrected
from jax_filler.errors import InputError
from jax_filler.graph import Graph, GraphLike, prepare, thin_edges
from jax_filler.graph.features import EXACT_INTEGERS, are_exact_integers, dense

# The user's own call. It takes the weights in their original form, and a graph without padding.
Reference = Callable[[Any, jraph.GraphsTuple], object]

_TURN_DROPOUT_OFF = (
    "Turn dropout off in what you attach (deterministic=True, model.eval() in NNX, "
    "eqx.nn.inference_mode in Equinox); `train_apply` is the place for it."
)
_FIXED_SIZE = (
    "fails when the number of nodes or edges changes. It must take both from the graph that it is "
    "given, and so can keep no cached adjacency and no weights per node or edge."
)
# Linen, Haiku and Equinox share no exception for dropout without a key, so this matches the text.
_LACKS_KEY = re.compile("needs PRNG|non-None PRNGKey|requires a key")


def checked(
    model: AttachedModel,
    params: Params,
    graph: GraphLike,
    reference: Reference,
    check_fired: Callable[[list[str]], None] = lambda names: None,
) -> tuple[AttachedModel, Params]:
    """Checks an attached model, and returns it with its sites and width filled in, and its params.

    Args:
        model: the model as the adapter built it.
        params: its params, from `nest`.
        graph: the graph to run the checks on.
        reference: the user's own call, whose logits the attached model must reproduce.
        check_fired: gets the names of the sites that ran, and raises if one that the user asked for
            is missing.
    """
    graph = prepare(graph)
    if graph.feature_type is None:
        return _checked(model, params, graph, reference, check_fired)
    # Integer features are tried as floats first, which stay sparse and can be a site's input.
    # That fails for a model that looks them up in a table, which then gets them as integers.
    with contextlib.suppress(Exception):  # an unrelated error comes again in the second try
        return _checked(model, params, graph, reference, check_fired)
    if not are_exact_integers(dense(jax.device_get(graph.nodes))):
        raise InputError(
            f"Integer features that a model looks up must be below {EXACT_INTEGERS:,}, since they "
            "are kept as float32. Number them from 0."
        )
    model = dataclasses.replace(model, _feature_type=graph.feature_type)
    return _checked(model, params, graph, reference, check_fired)


def _checked(
    model: AttachedModel,
    params: Params,
    graph: Graph,
    reference: Reference,
    check_fired: Callable[[list[str]], None],
) -> tuple[AttachedModel, Params]:
    """Runs all checks, with the features in the type that `model` asks for."""
    original = jax.jit(functools.partial(_original_logits, model, reference))
    # The user's own call runs first, so that an error in it reaches them unchanged.
    try:
        expected = np.asarray(original(params, graph.to_graphs_tuple()))
    except Exception as error:
        if _LACKS_KEY.search(str(error)):
            _explained(model._trace, params, graph)  # This fails too, but can name the site.
        raise
    _check_outputs(expected[np.asarray(graph.node_mask)[: len(expected)]])

    # Under this default, only products that ask for a lower precision show one in the trace.
    with jax.default_matmul_precision("highest"):
        trace = _explained(model._trace, params, graph)
    for step in trace.program.steps:
        for name in marks_inside(step.equation):
            raise InputError(
                f"Site {name!r} never fires, because it lies inside JAX's "
                f"`{step.equation.primitive.name}`. Move it out of that branch, loop or rule."
            )
    check_fired([site.name for site in trace.sites])
    _check_program(trace, model._trace(params, graph))
    sites = list_sites(model, params, graph) if trace.sites else ()
    found: dict[str, Any] = {"sites": sites, "num_classes": expected.shape[1]}
    model = dataclasses.replace(model, **found, _rounding=_rounding(trace))

    tolerance = max(1e-4, 8 * model._rounding)  # relative to the largest logit
    logits, findings = jax.device_get(_probe(model, params, graph))
    has_links = bool(np.asarray(graph.links).any())
    for site in sites:
        _check_site(site.name, has_links, *findings[site.name])
    _compare(logits, expected, graph, tolerance, "this graph")

    thinned = thin_edges(graph, 0.5, jax.random.key(0))
    expected = np.asarray(_explained(original, params, thinned.to_graphs_tuple()))
    logits = np.asarray(_probe(model, params, thinned)[0])
    _compare(logits, expected, graph, tolerance, "this graph with half of its edges")
    return model, params


def _original_logits(
    model: AttachedModel, reference: Reference, params: Params, graph: jraph.GraphsTuple
) -> jax.Array:
    """Returns the logits of the user's own call, computed at the highest matmul precision."""
    with jax.default_matmul_precision("highest"):
        logits = node_array(reference(model.original(params), graph), "The model")
    if logits.ndim != 2 or len(logits) != np.shape(graph.nodes)[0]:
        raise InputError(
            f"The model must give logits [nodes, classes], but gives {list(logits.shape)} for "
            f"{np.shape(graph.nodes)[0]} nodes."
        )
    return logits.astype(jnp.promote_types(logits.dtype, jnp.float32))


def _check_outputs(outputs: np.ndarray) -> None:
    """Refuses outputs that are not finite, or that are probabilities instead of logits."""
    if not np.isfinite(outputs).all():
        raise InputError("The model's own logits on this graph are not finite. Check its weights.")
    if outputs.shape[1] > 1 and outputs.min() >= 0 and np.allclose(outputs.sum(axis=1), 1, 0, 0.01):
        raise InputError(
            "The model gives probabilities: each node's outputs add up to 1. Attach it without its "
            "final softmax, and apply that to the repaired model's logits."
        )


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

    `again` is a second trace of the same model, which reveals random draws made outside JAX.
    """
    program, ends = trace.program, (trace.graph.senders, trace.graph.receivers)
    differing = _differing_constants(trace, again)

    def reads(target: Variable, known: Iterable[Variable] = ()) -> set[Variable]:
        steps = program.steps_for(target, known)
        return {target, *(variable for step in steps for variable in step.inputs)}

    def check_fixed(what: str, variables: set[Variable]) -> None:
        has_key = any(jnp.issubdtype(v.dtype, jax.dtypes.prng_key) for v in variables)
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


def _compare(
    logits: np.ndarray, expected: np.ndarray, graph: Graph, tolerance: float, where: str
) -> None:
    """Raises if a real node's logit is off by more than `tolerance` times the largest logit."""
    real = np.asarray(graph.node_mask)
    difference = np.abs(logits[real] - expected[real]).max()
    if not difference <= tolerance * np.abs(expected[real]).max():
        raise InputError(
            f"With a zero correction, the logits on {where} differ from the model's own by up to "
            f"{difference:.3g}. Dropped edges point at one padding node, which a statistic over "
            "all nodes or edges takes in. Let batch normalisation use its running statistics, "
            "pool by `n_node` and `n_edge`, or do this in an `update` of `from_layers`."
        )
