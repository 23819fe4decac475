"""Thin wrappers around every JAX interface that the package uses and that is not stable.

They cover custom primitives, the types that `shard_map` gives to arrays, jaxprs, and calls of
kernels and of the host. No other module may use such an interface, so a new release of JAX should
break this file alone.
"""

# ruff: noqa: E402
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

from jax_filler.startup import check_version

# All code that needs JAX imports this file, and an old JAX would fail on the imports below.
check_version("jax")

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn, Literal, Primitive, Var
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh
from jax.typing import ArrayLike, DTypeLike

Equation = JaxprEqn
# An input of an equation: a variable of the jaxpr, or a constant that is written into it.
Atom: TypeAlias = Var | Literal
# What is known of an array while it is traced, such as its shape and dtype.
ArrayType: TypeAlias = jax.core.ShapedArray
# The shape and dtype of each result of a primitive.
ResultTypes: TypeAlias = Sequence[tuple[tuple[int, ...], DTypeLike]]
# A tangent or cotangent. JAX passes a symbol in place of one that it knows to be zero.
Tangent: TypeAlias = jax.Array | ad.Zero
# What a JVP rule returns: the results, and their tangents.
JvpResults: TypeAlias = tuple[Sequence[jax.Array], Sequence[jax.Array]]
# What a transpose rule returns: a cotangent for each linear operand, and None for the others.
Cotangents: TypeAlias = Sequence[jax.Array | None]
# The axis that `vmap` maps in each array, or None for an array that the whole batch shares.
BatchAxes: TypeAlias = Sequence[int | None]
# What a batching rule returns: the results, and the batch axis of each.
BatchedResults: TypeAlias = tuple[Sequence[jax.Array], BatchAxes]
Rule = Callable[..., Any]
Tree = TypeVar("Tree")

# These calls give the same results when they are inlined, though that loses rematerialisation.
_CALLS = frozenset({"jit", "closed_call", "checkpoint", "remat2"})
# Compiler options for a small program that runs once. They skip the optimisation of its machine
# code, which takes most of the time to compile it.
QUICK_COMPILATION = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}


def is_traced(value: object) -> bool:
    """Whether `value` is a tracer of `jit`, `grad` or another transformation."""
    return isinstance(value, jax.core.Tracer)


def setting(name: str) -> Any:
    """Returns the value of JAX's configuration option `name` in the current context."""
    return jax.config.values[name]


# Primitives


class Operation:
    """A custom JAX primitive that returns a list of results.

    Every rule gets the operands as one sequence in its first argument, and the primitive's static
    parameters as keywords. Outside a trace, a call compiles the lowering and runs it.

    Args:
        name: The name of the primitive, as it appears in a jaxpr.
        results: A function of the operands' types that returns each result's `(shape, dtype)`.
    """

    def __init__(self, name: str, results: Callable[..., ResultTypes]) -> None:
        def abstract_eval(*avals: ArrayType, **params: object) -> list[ArrayType]:
            # Updating an operand's type keeps its mesh, and the axes over which it varies.
            like = avals[-1]
            whole = like.sharding.update(spec=jax.sharding.PartitionSpec())
            return [
                like.update(shape=shape, dtype=np.dtype(dtype), weak_type=False, sharding=whole)
                for shape, dtype in results(avals, **params)
            ]

        @jax.jit(static_argnums=0)
        def compiled(
            params: tuple[tuple[str, Hashable], ...], *operands: jax.Array
        ) -> Sequence[jax.Array]:
            return primitive.bind(*operands, **dict(params))

        def run_eagerly(*operands: jax.Array, **params: Hashable) -> Sequence[jax.Array]:
            with jax.disable_jit(False):
                return compiled(tuple(params.items()), *operands)

        primitive = self._primitive = Primitive(name)
        primitive.multiple_results = True
        primitive.def_abstract_eval(abstract_eval)
        primitive.def_impl(run_eagerly)

    def __call__(self, *operands: ArrayLike, **params: object) -> Sequence[jax.Array]:
        """Applies the primitive to the operands, and returns its results.

        Under `shard_map`, every operand is first cast to vary over all the mesh axes that any of
        them varies over. The transpose of that cast is the sum over devices that the gradient of a
        replicated operand needs.
        """
        return self._primitive.bind(*varying_over(varying_axes(operands), operands), **params)

    def def_jvp(self, rule: Rule) -> None:
        """Registers `rule(operands, tangents) -> (results, their tangents)` as the derivative.

        Any of the tangents may be a symbolic zero, which `is_zero` detects.
        """
        ad.primitive_jvps[self._primitive] = rule

    def def_transpose(self, rule: Rule) -> None:
        """Registers `rule(operands, cotangents)` as the transpose, for reverse-mode derivatives.

        The rule returns a cotangent for each operand that `is_linear`, and None for the others. The
        cotangents that it gets are arrays, never symbolic zeros.
        """

        def transpose(
            cotangents: Sequence[Tangent], *operands: object, **params: object
        ) -> Cotangents:
            if all(map(is_zero, cotangents)):
                return [None] * len(operands)
            return rule(operands, list(map(as_array, cotangents)), **params)

        ad.primitive_transposes[self._primitive] = transpose

    def def_batching(self, rule: Rule) -> None:
        """Registers `rule(operands, axes) -> (results, their axes)` as the rule for `vmap`."""
        batching.primitive_batchers[self._primitive] = rule

    def def_lowering(self, platforms: Iterable[str | None], rule: Rule) -> None:
        """Registers `rule(operands, platform, is_for_export)`, which computes the results.

        The rule is written in plain JAX, and is traced when a program is lowered for one of the
        `platforms`. Among those, None stands for every platform that is not named.
        """

        # Derivatives are settled by now, so the rule need not know of `shard_map`.
        def plain(avals: Sequence[ArrayType]) -> list[ArrayType]:
            return [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]

        def lowering_for(platform: str | None) -> Rule:
            def lower(ctx: Any, *values: object, **params: object) -> object:
                where = platform, ctx.module_context.lowering_parameters.for_export
                ctx = ctx.replace(avals_in=plain(ctx.avals_in), avals_out=plain(ctx.avals_out))
                return mlir.lower_fun(lambda *given: rule(given, *where, **params))(ctx, *values)

            return lower

        for platform in platforms:
            mlir.register_lowering(self._primitive, lowering_for(platform), platform)


def is_zero(tangent: object) -> bool:
    """Whether a tangent or cotangent is JAX's symbolic zero, and not an array."""
    return isinstance(tangent, ad.Zero)


def as_array(tangent: Tangent) -> jax.Array:
    """Returns the tangent as an array, with a symbolic zero turned into an array of zeros."""
    return ad.instantiate_zeros(tangent)


def is_linear(operand: object) -> bool:
    """Whether a transpose rule must give this operand's cotangent. Its value is then unknown."""
    return ad.is_undefined_primal(operand)


# Meshes


def varying_axes(tree: object) -> frozenset[Any]:
    """Returns the mesh axes of a `shard_map` over which any array of the pytree varies."""
    traced = filter(is_traced, jax.tree.leaves(tree))
    return frozenset().union(*(jax.typeof(array).manual_axis_type.varying for array in traced))


def varying_over(axes: frozenset[Any], tree: Tree) -> Tree:
    """Returns the same values, with each array marked as varying over these `shard_map` axes."""

    def cast(array: ArrayLike) -> ArrayLike:
        lacking = tuple(sorted(axes - varying_axes(array)))
        return jax.lax.pcast(array, lacking, to="varying") if lacking else array

    return jax.tree.map(cast, tree) if axes else tree


def mesh_of(array: ArrayLike) -> AbstractMesh:
    """Returns the abstract mesh that the array lies on, which is empty if it lies on none."""
    return jax.typeof(array).sharding.mesh


# Traced programs


def is_literal(variable: object) -> TypeGuard[Literal]:
    """Whether an input of an equation is a constant, whose value is then its `val`."""
    return isinstance(variable, Literal)


def evaluate(equation: Equation, operands: Iterable[object]) -> Sequence[Any]:
    """Applies one equation of a jaxpr to `operands`, and returns a sequence of its results."""
    primitive = equation.primitive
    with equation.ctx.manager:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return results if primitive.multiple_results else [results]


def rounds_factors(equation: Equation) -> bool:
    """Whether the equation is a product that asks for less than the highest precision."""
    precision = equation.params.get("precision")
    return precision is not None and precision != (jax.lax.Precision.HIGHEST,) * 2


def called_body(equation: Equation) -> Any:
    """Returns the jaxpr that the equation calls, or None unless that call can be inlined."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr", equation.params.get("call_jaxpr"))


# Kernels


def csr_product(
    values: jax.Array, cols: jax.Array, indptr: jax.Array, shape: tuple[int, int], x: jax.Array
) -> jax.Array:
    """Multiplies a CSR matrix by `x` with jaxlib's threaded kernel, which checks no index."""
    from jax.experimental import sparse  # slow to import, and seldom needed

    return sparse.BCSR((values, cols, indptr), shape=shape) @ x


def launch_ptx(
    name: str,
    ptx: str,
    blocks: int,
    threads: int,
    result: jax.ShapeDtypeStruct,
    *operands: ArrayLike,
) -> jax.Array:
    """Runs the GPU kernel `name` of the text `ptx`, in `blocks` blocks of `threads` threads.

    It goes through XLA's own custom call for PTX, so no launcher has to be compiled. `result` gives
    the shape and dtype of the array that the kernel writes.
    """
    grid = {"grid_x": blocks, "grid_y": 1, "grid_z": 1}
    sizes = {**grid, "block_x": threads, "block_y": 1, "block_z": 1, "shared_mem_bytes": 0}
    attributes = {size: np.int32(value) for size, value in sizes.items()}
    call = jax.ffi.ffi_call("__gpu$xla.gpu.ptx", result)
    return call(*operands, name=name, kernel_type="ptx", kernel_data=ptx, **attributes)


def call_host(
    function: Callable[..., object], result: jax.ShapeDtypeStruct, *arguments: object
) -> jax.Array:
    """Calls a Python function from a compiled program, as `jax.pure_callback` does.

    `function` gets arrays that NumPy or DLPack can read, and must read them before it returns.

    On a CPU, `jax.pure_callback` itself is avoided. It copies large arguments on XLA's threads, and
    so deadlocks once all of those threads are in callbacks, as on a machine with one core.
    """
    if jax.default_backend() != "cpu":
        return jax.pure_callback(function, result, *arguments, vmap_method="sequential")

    def write(stream: None, out: object, *buffers: object) -> None:
        np.asarray(out)[...] = function(*buffers)

    return call_in_place(write, result, *arguments)


def call_in_place(
    function: Callable[..., None], result: jax.ShapeDtypeStruct, *arguments: object
) -> jax.Array:
    """Calls `function(stream, out, *arguments)` from a compiled program, on a CPU or a GPU.

    Nothing is copied: `out` and the arguments are the device's own buffers, which DLPack can read,
    and the function must fill `out`. On a GPU it must do all its work in the CUDA `stream`, which
    is a pointer. On a CPU the stream is None.
    """
    has_stream = jax.default_backend() == "gpu"

    def call(context: Any, *buffers: object) -> None:
        function(context.stream if has_stream else None, *buffers)

    return buffer_callback(call, result, vmap_method="sequential")(*arguments)
