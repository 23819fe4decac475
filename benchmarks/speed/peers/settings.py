"""What a peer can do to run faster. Adam is always fused, and normalisations are always cached."""

from collections.abc import Callable, Sequence
from typing import Any

Setting = Sequence[str]

# The first layer's linear maps read the features as CSR, with a stored transpose.
SPARSE_FEATURES = "sparse features"
# `torch.sparse.mm(..., "sum")`, in place of the vendor library's product.
REDUCING_KERNEL = "reducing kernel"
# `torch.compile` cannot trace a sparse tensor: it gets either what lies between the layers, or
# all of a model that gathers and scatters over a list of edges.
COMPILED_ACTIVATIONS = "compiled activations"
COMPILED_MODEL = "compiled edge list"


def search(options: Sequence[str], measure: Callable[[Setting], dict[str, Any]]) -> dict[str, Any]:
    """Adds each option in turn, and keeps it if it lowers the `seconds` that `measure` returns.

    Returns that best result, with its `setting` and all that was `tried`.
    """
    best = {**measure([]), "setting": []}
    tried: dict[str, float | str] = {"none": best["seconds"]}
    for option in options:
        setting = [*best["setting"], option]
        try:
            found = {**measure(setting), "setting": setting}
        except RuntimeError as error:  # no compiler, no such kernel on this device, or no memory
            tried[", ".join(setting)] = str(error).strip().partition("\n")[0]
            continue
        tried[", ".join(setting)] = found["seconds"]
        best = min(best, found, key=lambda result: result["seconds"])
    return {**best, "tried": tried}
