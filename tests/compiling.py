import functools

import jax

# For tiny arrays, optimising the machine code takes far longer than running it.
quick_jit = functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
