"""Makes JAX's CPU compute as an accelerator does. It reaches into the internals of jax 0.10."""

import contextlib
import ctypes
import dataclasses
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax
from jax._src.array import ArrayImpl
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax._src.lax.lax import _dot_general_lower

from jax_filler.ops import backends, tall

# TF32 is the default on an A100, L4 or H100, and bfloat16 on a TPU.
MANTISSA_BITS = {"float32": 23, "tf32": 10, "bfloat16": 7}
# The offset of `tp_as_buffer` in CPython's type objects.
_AS_BUFFER = 20 * ctypes.sizeof(ctypes.c_void_p)


@contextlib.contextmanager
def rounded(to: str) -> Iterator[None]:
    """Float32 products round their factors, unless their precision is `highest`.

    At `high` a GPU still uses TF32. A TPU makes three passes, which leave nearly no error.
    """
    lossy = {lax.Precision.DEFAULT, *[lax.Precision.HIGH] * (to == "tf32")}

    def cut(*factors: jax.Array) -> list[jax.Array]:
        return [lax.reduce_precision(factor, 8, MANTISSA_BITS[to]) for factor in factors]

    def lower(context: Any, a: Any, b: Any, *, precision: Any, **rest: Any) -> Any:
        is_lossy = precision is None or lossy.issuperset(precision)
        if is_lossy and all(factor.dtype == jnp.float32 for factor in context.avals_in):
            factors = context.replace(avals_out=context.avals_in, primitive=None)
            a, b = mlir.lower_fun(cut)(factors, a, b)
        return _dot_general_lower(context, a, b, precision=precision, platform="cpu", **rest)

    # The native dense kernels would not round. The sparse ones do not on an accelerator either.
    with (
        mock.patch.object(tall, "_is_tall", return_value=False),
        _lowered(lax.dot_general_p, lower),
    ):
        yield


@contextlib.contextmanager
def tpu_linalg() -> Iterator[None]:
    """`eigh` and `svd` run by JAX's algorithms for a TPU, in place of LAPACK's.

    An `eigh` of over 1,500 columns stays LAPACK's, since a CPU takes minutes for the other.
    """
    from jax._src.tpu.linalg import eigh, svd

    usual = mlir._platform_specific_lowerings["cpu"][linalg.eigh_p].rule

    def by_size(context: Any, *args: Any, **options: Any) -> Any:
        is_wide = context.avals_in[0].shape[-1] > 1500
        return (usual if is_wide else eigh._eigh_tpu_lowering)(context, *args, **options)

    with (
        _lowered(linalg.eigh_p, by_size),
        _lowered(linalg.svd_p, svd._svd_tpu_lowering_rule),
    ):
        yield


@contextlib.contextmanager
def as_accelerator() -> Iterator[None]:
    """The package takes the CPU for an accelerator, and so keeps its work in compiled programs."""
    cpu = backends.PLATFORMS["cpu"]._replace(is_accelerator=True)
    with mock.patch.dict(backends.PLATFORMS, cpu=cpu):
        yield


@dataclasses.dataclass
class Traffic:
    """The size in bytes of each array that went `up` to the device, or came `down` from it."""

    up: list[int] = dataclasses.field(default_factory=list)
    down: list[int] = dataclasses.field(default_factory=list)

    @property
    def total(self) -> int:
        return sum(self.up) + sum(self.down)


@contextlib.contextmanager
def counting_the_bus() -> Iterator[Traffic]:
    """Does `as_accelerator`, and records what would cross the bus. `up` is filled in at the end."""
    traffic, read, fetched = Traffic(), ArrayImpl._value.fget, {}

    def value(array: Any) -> Any:
        if id(array) not in fetched:  # JAX keeps the copy of an array that it has fetched
            fetched[id(array)] = array
            traffic.down.append(array.nbytes)
        return read(array)

    jax.clear_caches()
    with (
        as_accelerator(),
        # The fast path of `jit` logs no size for the NumPy arrays that it sends.
        mock.patch("jax._src.pjit._get_fastpath_data", return_value=None),
        _without_buffers(),
        mock.patch.object(ArrayImpl, "_value", property(value)),
        _standard_error() as log,
        jax.transfer_guard_host_to_device("log_explicit"),
    ):
        yield traffic
    jax.clear_caches()
    for line in re.findall(r"host-to-device transfer: .*", log[0]):
        ((dtype, shape),) = re.findall(r"ShapedArray\((\w+)\[([\d,]*)", line)
        count = math.prod(int(size) for size in shape.split(",") if size)
        traffic.up.append(count * jnp.dtype(dtype).itemsize)


@contextlib.contextmanager
def _without_buffers() -> Iterator[None]:
    """Turns off the buffer protocol, by which NumPy reads a CPU's arrays behind JAX's back."""
    slots = ctypes.POINTER(ctypes.c_void_p).from_address(id(ArrayImpl) + _AS_BUFFER)
    get_buffer, slots[0] = slots[0], None
    try:
        yield
    finally:
        slots[0] = get_buffer


@contextlib.contextmanager
def _standard_error() -> Iterator[list[str]]:
    """Yields a list that at the end holds all that was written there, by XLA too."""
    written, kept = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield written
        finally:
            os.dup2(kept, 2)
            os.close(kept)
            file.seek(0)
            written.append(file.read())


@contextlib.contextmanager
def _lowered(primitive: Any, rule: Callable[..., Any]) -> Iterator[None]:
    # Only this entry is put back, since an import inside the context may register others.
    rules = mlir._platform_specific_lowerings["cpu"]
    before = rules.get(primitive)
    mlir.register_lowering(primitive, rule, platform="cpu")
    jax.clear_caches()
    try:
        yield
    finally:
        del rules[primitive]
        if before is not None:
            rules[primitive] = before
        jax.clear_caches()
