"""One weighted sparse product."""

from typing import Any

import numpy as np

from benchmarks.speed.peers import settings
from benchmarks.speed.peers.settings import Setting
from benchmarks.speed.peers.tensors import Product, difference, tensor, timed


def product(
    library: str, graph: str, reference: str, budget: float, setting: Setting | None
) -> dict[str, Any]:
    """PyG multiplies with PyTorch's kernels. Without a `setting`, finds the fastest."""
    edges, arrays = tensor(np.load(graph)["edge_index"]).long(), np.load(reference)
    values, x = tensor(arrays["values"]), tensor(arrays["x"])

    def measure(setting: Setting) -> dict[str, Any]:
        if library == "DGL":
            import dgl

            from benchmarks.speed.peers.dgl_models import graph_of

            function, operands = dgl.ops.u_mul_e_sum, (graph_of(edges, len(x)), x, values[:, None])
        else:
            function = Product.of(edges[1], edges[0], values, (len(x), len(x)), setting)
            operands = (x,)
        seconds = timed(lambda: function(*operands), budget)
        return {"seconds": seconds, "difference": difference(function(*operands), arrays["output"])}

    if setting is not None:
        return measure(setting)
    options = [] if library == "DGL" else [settings.REDUCING_KERNEL]
    return settings.search(options, measure)
