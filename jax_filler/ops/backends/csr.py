"""The CPU back end that needs no C++ compiler, because it uses jaxlib's threaded CSR kernel."""

import jax
import jax.numpy as jnp

from jax_filler import unstable
from jax_filler.ops.backends.segment import Segment, take
from jax_filler.ops.pattern import Pattern


class Csr(Segment):
    """Runs `spmm` on jaxlib's kernel, one head at a time, and inherits the rest from `Segment`."""

    name = "csr"
    is_portable = False

    @property
    def description(self) -> str:
        return "jaxlib's CSR kernel"

    def spmm(
        self, index: Pattern, values: jax.Array, x: jax.Array, *, transpose: bool
    ) -> jax.Array:
        indptr, cols, shape = index.indptr, index.cols, index.shape
        if transpose:
            if index.transposed is None:
                return super().spmm(index, values, x, transpose=True)
            indptr, cols, order = index.transposed
            values, shape = take(values, order), (shape[1], shape[0])
        # The kernel trusts its index, and one that was built under a trace was never checked.
        indptr, cols = jnp.clip(indptr, 0, index.nnz), jnp.clip(cols, 0, shape[1] - 1)

        def one_head(head: tuple[jax.Array, jax.Array]) -> jax.Array:
            product = unstable.csr_product(
                head[0], cols, indptr, shape, head[1].astype(values.dtype)
            )
            return product.astype(x.dtype)

        if x.shape[1] == 1:
            return one_head((values[:, 0], x[:, 0]))[:, None]
        return jax.lax.map(one_head, (values.T, x.swapaxes(0, 1))).swapaxes(0, 1)
