"""What a peer can do to run faster. Adam is always fused, and normalisations are always cached."""

from collections.abc import Callable, Sequence

Setting = Sequence[str]

# The first layer's linear maps read the features as CSR, with a stored transpose.
SPARSE_FEATURES = "sparse features"
# `torch.sparse.mm(..., "sum")`, in place of the vendor library's product.
REDUCING_KERNEL = "reducing kernel"
# `torch.compile` cannot trace a sparse tensor: it gets either what lies between the layers, or
# all of a model that gathers and scatters over a list of edges.
COMPILED_ACTIVATIONS = "compiled activations"
COMPILED_MODEL = "compiled edge list"


def search(
    options: Sequence[str], seconds_at: Callable[[Setting], float]
) -> tuple[list[str], dict[str, float | str]]:
    """Adds each option in turn, and keeps it if it helps. Also returns all that was tried."""
    best: list[str] = []
    least = seconds_at(best)
    tried: dict[str, float | str] = {"none": least}
    for option in options:
        setting = [*best, option]
        try:
            seconds = tried[", ".join(setting)] = seconds_at(setting)
        except RuntimeError as error:  # no compiler, no such kernel on this device, or no memory
            tried[", ".join(setting)] = str(error).strip().partition("\n")[0]
            continue
        if seconds < least:
            best, least = setting, seconds
    return best, tried
