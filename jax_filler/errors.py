"""The errors that a user can act on, and the checks of arguments that raise them.

The commands print these errors without a traceback. A host that only serves a hardened PyTorch
module imports this file without having JAX or NumPy, so those are imported inside the functions.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jax.typing import ArrayLike


class InputError(ValueError):
    """Raised for a graph, file or setting that cannot be used. The message names the cause."""


class FitError(RuntimeError):
    """Raised when training or fitting does not give finite weights."""


def check_choice(
    name: str, value: object, choices: Collection[str], error: type[InputError] = InputError
) -> None:
    """Raises unless `value` is one of `choices`, and suggests the nearest one."""
    if value not in choices:
        nearest = get_close_matches(str(value).lower(), list(choices), n=1)
        hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
        raise error(f"Unknown {name} {value!r}.{hint} Choose from: {', '.join(choices)}.")


def check_rate(name: str, rate: "ArrayLike", *, below_one: bool = False) -> None:
    """Raises unless `rate` lies between 0 and 1. A traced rate has no value yet, so it passes."""
    import numpy as np

    from jax_filler.unstable import is_traced

    if is_traced(rate):
        return
    value = np.asarray(rate)
    if not np.all((value >= 0) & (value < 1 if below_one else value <= 1)):
        bounds = "at least 0 and below 1" if below_one else "between 0 and 1"
        raise InputError(f"{name} must be {bounds}, but is {rate}.")


def check_positive(name: str, value: float, *, or_zero: bool = False) -> None:
    """Raises unless `value` is finite and above zero. With `or_zero`, zero passes too."""
    if not (math.isfinite(value) and (value >= 0 if or_zero else value > 0)):
        raise InputError(f"{name} must be {'0 or more' if or_zero else 'above 0'}, but is {value}.")


def check_not_traced(function: str, instead: str, *arguments: object) -> None:
    """Raises under `jit`, and under any other transformation that traces the `arguments`.

    The message names the calling `function`, and recommends the pure function `instead`.
    """
    import jax

    from jax_filler.unstable import is_traced

    def is_stream(node: object) -> bool:
        return isinstance(node, Iterable) and not isinstance(node, Mapping | list | tuple)

    if any(map(is_traced, jax.tree.leaves((jax.device_put(0), arguments), is_leaf=is_stream))):
        raise InputError(
            f"{function} reads values on the host, so it cannot run under jit, vmap or grad. It "
            f"compiles its own work, so call it outside; inside, use the pure {instead}."
        )
