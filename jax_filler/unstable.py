"""Every use of a JAX interface that is not stable. A new jax should break no other file."""

# ruff: noqa: E402
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax_filler.startup import check_version

# All code that needs JAX imports this file, and an old one would fail on the lines below.
check_version("jax")

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir

Equation = JaxprEqn
Rule = Callable[..., Any]

# Calls that mean the same when their body is written out. Rematerialisation is lost by that.
_CALLS = frozenset({"jit", "closed_call", "checkpoint", "remat2"})
# For a small program that runs once: its machine code is not optimised, which is most of the wait.
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def is_traced(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def setting(name: str) -> Any:
    """One of JAX's, as the current context has it."""
    return jax.config.values[name]


# Primitives


class Operation:
    """A primitive with a list of results, whose rules all take `(operands, ..., **params)`.

    Args:
        name: the primitive's.
        results: gives each result's `(shape, dtype)` from the operands' types.
    """

    def __init__(self, name: str, results: Rule) -> None:
        def abstract_eval(*avals: Any, **params: Any) -> list[Any]:
            # Updating an operand's type keeps its mesh, and the axes over which it varies.
            like = avals[-1]
            whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
            return [
                like.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=whole)
                for shape, dtype in results(avals, **params)
            ]

        @jax.jit(static_argnums=0)
        def compiled(params: tuple[tuple[str, Any], ...], *operands: Any) -> Any:
            return primitive.bind(*operands, **dict(params))

        def run_eagerly(*operands: Any, **params: Any) -> Any:
            with jax.disable_jit(False):
                return compiled(tuple(params.items()), *operands)

        primitive = self._primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_abstract_eval(abstract_eval)
        primitive.def_impl(run_eagerly)

    def __call__(self, *operands: Any, **params: Any) -> Sequence[jax.Array]:
        """Under `shard_map`, every operand is marked as varying over the axes that any one does.

        The cast's transpose is the sum over devices that a replicated operand's gradient needs.
        """
        return self._primitive.bind(*varying_over(varying_axes(operands), operands), **params)

    def def_jvp(self, rule: Rule) -> None:
        """`rule(operands, tangents) -> (results, their tangents)`. A tangent may be `is_zero`."""
        ad.primitive_jvps[self._primitive] = rule

    def def_transpose(self, rule: Rule) -> None:
        """`rule(operands, cotangents) ->` the cotangent of each operand that `is_linear`."""

        def transpose(cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
            if all(map(is_zero, cotangents)):
                return [None] * len(operands)
            return rule(operands, list(map(as_array, cotangents)), **params)

        ad.primitive_transposes[self._primitive] = transpose

    def def_batching(self, rule: Rule) -> None:
        """`rule(operands, axes) -> (results, their axes)`."""
        batching.primitive_batchers[self._primitive] = rule

    def def_lowering(self, platforms: Iterable[str | None], rule: Rule) -> None:
        """`rule(operands, platform, is_for_export)` in plain JAX. None stands for all others."""

        # Derivatives are settled by now, so the rule need not know of `shard_map`.
        def plain(avals: Sequence[Any]) -> list[Any]:
            return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

        def lowering_for(platform: str | None) -> Rule:
            def lower(ctx: Any, *values: Any, **params: Any) -> Any:
                where = platform, ctx.module_context.lowering_parameters.for_export
                ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
                return mlir.lower_fun(lambda *given: rule(given, *where, **params))(ctx, *values)

            return lower

        for platform in platforms:
            mlir.register_lowering(self._primitive, lowering_for(platform), platform)


def is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero)


def as_array(tangent: Any) -> jax.Array:
    return ad.instantiate_zeros(tangent)


def is_linear(operand: Any) -> bool:
    return ad.is_undefined_primal(operand)


# Meshes


def varying_axes(tree: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which any of the arrays differs."""
    traced = filter(is_traced, jax.tree.leaves(tree))
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in traced))


def varying_over(axes: frozenset[Any], tree: Any) -> Any:
    """The same values, marked as differing over these axes."""

    def cast(array: Any) -> Any:
        lacking = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, lacking, to="varying") if lacking else array

    return jax.tree.map(cast, tree) if axes else tree


def mesh_of(array: Any) -> Any:
    """The abstract mesh that it lies on, which may be empty."""
    return jax.typeof(array).sharding.mesh


# Traced programs


def is_literal(variable: Any) -> bool:
    return isinstance(variable, Literal)


def evaluate(equation: Equation, operands: Iterable[Any]) -> Sequence[Any]:
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def rounds_factors(equation: Equation) -> bool:
    """Whether it is a product that asks for less than the highest precision."""
    precision = equation.params.get("precision")
    return precision is not None and precision != (jax.lax.Precision.HIGHEST,) * 2


def called_body(equation: Equation) -> Any:
    """The jaxpr of a plain call, or None."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


# Kernels


def csr_product(values: Any, cols: Any, indptr: Any, shape: Any, x: jax.Array) -> jax.Array:
    """By jaxlib's threaded kernel, which trusts its index."""
    from jax.experimental import sparse  # slow to import, and seldom needed

    return sparse.BCSR((values, cols, indptr), shape=shape) @ x


def launch_ptx(name: str, ptx: str, blocks: int, threads: int, result: Any, *operands: Any) -> Any:
    """By XLA's call of PTX, which needs no compiled launcher."""
    grid = {"grid_x": blocks, "grid_y": 1, "grid_z": 1}
    sizes = {**grid, "block_x": threads, "block_y": 1, "block_z": 1, "shared_mem_bytes": 0}
    attributes = {size: np.int32(value) for size, value in sizes.items()}
    call = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", result)
    return call(*operands, name=name, kernel_type="ptx", kernel_data=ptx, **attributes)


def call_host(function: Callable[..., Any], result: jax.ShapeDtypeStruct, *arguments: Any) -> Any:
    """`jax.pure_callback`, whose `function` gets arrays for NumPy or DLPack, to read at once.

    On a CPU that one copies large arguments on XLA's threads, and so waits for ever once all of
    those are in callbacks, as on a machine with one core.
    """
    if jax.default_backend() != "cpu":
        return jax.pure_callback(function, result, *arguments, vmap_method="sequential")

    def write(context: Any, out: Any, *buffers: Any) -> None:
        np.asarray(out)[...] = function(*buffers)

    return buffer_callback(write, result, vmap_method="sequential")(*arguments)
