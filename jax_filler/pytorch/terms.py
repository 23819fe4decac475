"""The corrections' equations in torch, as `methods` has them in JAX.

All of it must pass TorchScript and both ONNX exporters, with no size taken for a constant. That
rules out module constants, `len`, `logaddexp` and `diff`.
"""

import torch
from torch import Tensor

from jax_filler.pytorch.products import affine, is_eager


def add_degree(degree: Tensor, edges: Tensor, receivers: list[int], looped: bool) -> Tensor:
    """`degree [nodes]` plus the links of an `edge_index`, or of a transposed sparse adjacency."""
    if edges.layout != torch.strided:
        edges = edges.to_sparse()._indices().flip(0)  # uncoalesced: a repeated edge counts again
    is_link = edges[0] != edges[1] if looped else torch.ones_like(edges[0])
    for row in receivers:
        degree = degree.scatter_add(0, edges[row].long(), is_link.to(degree.dtype))
    return degree


def no_degree(rows: Tensor) -> Tensor:
    return torch.zeros(rows.size(0), dtype=torch.float32, device=rows.device)


def _precise(values: Tensor) -> Tensor:
    values = values if values.layout == torch.strided else values.to_dense()
    return values if values.dtype in [torch.float32, torch.float64] else values.float()


def _like(arrays: dict[str, Tensor], values: Tensor) -> dict[str, Tensor]:
    return {name: array.to(values.dtype) for name, array in arrays.items()}


def filler_term(arrays: dict[str, Tensor], h: Tensor) -> Tensor:
    h = _precise(h)
    return affine(h, arrays["kernel"].to(h.dtype), None, False)


def with_filler(arrays: dict[str, Tensor], z: Tensor, term: Tensor, degree: Tensor) -> Tensor:
    """A layer that is given a batch may give rows for the first of its nodes only."""
    degree = degree[: z.size(0), None]
    load = arrays["mean_degree"] if "mean_degree" in arrays else degree.mean()
    if "degree_weight" in arrays:
        load = arrays["degree_weight"] * load * degree
    scale = (1 + load) ** -arrays["exponent"]
    return torch.addcmul(_precise(z), term[: z.size(0)], scale.to(term.dtype)).to(z.dtype)


def student(arrays: dict[str, Tensor], x: Tensor, degree: Tensor) -> tuple[Tensor, Tensor]:
    """Backfill's predictions from the features, and the share `[nodes, 1]` that they get."""
    x = _precise(x)
    arrays = _like(arrays, x)
    share = arrays["strength"] / (arrays["strength"] + degree[:, None]).clamp(min=1e-30)
    if "low" in arrays:  # it fades out beyond the range of features that it was fitted on
        span = arrays["high"] - arrays["low"]
        units = torch.where(span > 0, 4 / span, torch.zeros_like(span))
        excess = (x.clamp(arrays["low"], arrays["high"]) - x) * units
        share = share / (1 + torch.linalg.vector_norm(excess, dim=1, keepdim=True) ** 2)
    if "mean" not in arrays:
        x = x * arrays["scales"] if "scales" in arrays else x
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=1e-30)
        return affine(x, arrays["kernel"], None, False) / lengths + arrays["bias"], share
    if not torch.jit.is_scripting() and not is_eager():  # a loop would fix the number of nodes
        return _dense_student(arrays, x), share
    return torch.cat([_dense_student(arrays, rows) for rows in x.split(2048)]), share


def _dense_student(arrays: dict[str, Tensor], x: Tensor, farthest: float = 30.0) -> Tensor:
    if "word_scales" in arrays:
        x = torch.nn.functional.normalize(x * arrays["word_scales"])
    z = ((x - arrays["mean"]) * arrays["scales"]).clamp(-farthest, farthest)
    kernel = arrays["kernel"]
    if "landmarks" in arrays:
        height = torch.zeros_like(z[:, :1]) + arrays["height"]
        point = torch.nn.functional.normalize(torch.cat([z, height], 1))
        hidden = (affine(point, arrays["landmarks"], None, False) + arrays["shift"]).exp()
        direct = kernel.size(0) - arrays["landmarks"].size(1)
    elif "mixing" in arrays:  # as a state dict of version 1 has it
        hidden = affine(z, arrays["mixing"], arrays["shift"], True)
        direct = arrays["mean"].size(0)
    else:
        return affine(z, kernel, arrays["bias"], False)
    predictions = affine(hidden, kernel[direct:], arrays["bias"], False)
    return predictions + affine(z, kernel[:direct], None, False) if direct > 0 else predictions


def kept_edges(arrays: dict[str, Tensor], x: Tensor, edges: Tensor, directions: int) -> Tensor:
    """The positions of those that pass the screen. Messages cross each in so many `directions`."""
    x, edges = _precise(x), edges.long()
    arrays = _like(arrays, x)
    z = affine(x - arrays["mean"], arrays["kernel"], arrays["bias"], False)
    z = z / torch.linalg.vector_norm(z, dim=1, keepdim=True).clamp(min=1e-15)
    signed, ratios = z * arrays["signs"], arrays["ratios"]
    if not torch.jit.is_scripting() and not is_eager():  # a loop would fix the number of edges
        likeness = _dots(signed, z, edges)
    else:
        likeness = torch.cat([_dots(signed, z, part) for part in edges.split(8192, 1)])
    bins = ((1 - likeness).clamp(min=0).sqrt() - arrays["nearest"]) * arrays["grades_per_unit"]
    grades = (1 + bins.nan_to_num().clamp(0, 62).long()) * (likeness != 0).long()
    is_link = edges[0] != edges[1]
    counts = torch.zeros_like(ratios).long().scatter_add(0, grades, directions * is_link.long())
    share = _share_of_wrong_edges(ratios, counts.to(x.dtype), arrays["edges_seen"])
    is_dropped = arrays["strength"] * ratios * share / (1 - share) > 1
    return (~(is_dropped[grades] & is_link)).nonzero()[:, 0]


def _dots(first: Tensor, second: Tensor, edges: Tensor) -> Tensor:
    return (first.index_select(0, edges[1]) * second.index_select(0, edges[0])).sum(1)


def _share_of_wrong_edges(ratios: Tensor, counts: Tensor, seen: Tensor) -> Tensor:
    shares = torch.arange(380, dtype=ratios.dtype, device=ratios.device)[:, None] / 400
    slopes = (ratios - 1) / (1 + shares * (ratios - 1))
    variances = (counts * slopes * slopes).sum(1) * (1 + counts.sum() / seen)
    return ((counts * slopes).sum(1) > 2 * variances.sqrt()).to(ratios.dtype).sum() / 400


def as_outputs(given: Tensor, squash: str) -> Tensor:
    """`[nodes, width]`, and logits where the module ends in a softmax or a sigmoid."""
    outputs = _precise(given[:, None] if given.dim() == 1 else given)
    if squash == "softmax":
        return outputs.clamp(min=1e-30).log()
    if squash == "sigmoid":
        outputs = outputs.clamp(1e-7, 1 - 1e-7)
        return (outputs / (1 - outputs)).log()
    return outputs


def as_given(outputs: Tensor, given: Tensor, squash: str) -> Tensor:
    """The inverse of `as_outputs`, in the range that the module's own outputs have."""
    if squash == "softmax":
        # A sigmoid for each class may sum to more than 1, and a repair may move all that to one.
        outputs = (outputs - outputs.max(1, keepdim=True)[0].clamp(min=0.0)).exp()
    elif squash == "sigmoid":
        outputs = outputs.sigmoid()
    elif squash != "":
        # Where the module itself leaves the range, its values only happened to lie in it.
        own = as_outputs(given, "").to(outputs.dtype)
        outputs = torch.min(torch.max(outputs, own.clamp(max=0.0)), own.clamp(min=1.0))
        if squash == "shares":
            outputs = outputs / outputs.sum(1, keepdim=True).clamp(min=1e-30)
    return (outputs[:, 0] if given.dim() == 1 else outputs).to(given.dtype)


def blend(task: str, outputs: Tensor, predictions: Tensor, share: Tensor) -> Tensor:
    """As `Head.blend`."""
    predictions = predictions[: outputs.size(0)].to(outputs.dtype)
    share = share[: outputs.size(0)].to(outputs.dtype)
    if task in ["regression", "link"]:
        return outputs + share * (predictions - outputs)
    if task == "multilabel":
        predictions = torch.stack([1 - predictions, predictions], 2)
    elif outputs.size(1) > 1:
        return _blend_logits(outputs, predictions, share)
    else:
        predictions = predictions[:, None]
    coins = torch.stack([torch.zeros_like(outputs), outputs], 2)
    blended = _blend_logits(coins, predictions, share[:, :, None])
    return blended[:, :, 1] - blended[:, :, 0]


def _blend_logits(logits: Tensor, shares: Tensor, weight: Tensor, bend: float = 0.02) -> Tensor:
    squared = (bend / shares.size(-1)) ** 2
    larger = (shares.abs() + (shares * shares + 4 * squared).sqrt()) / 2
    positive = torch.where(shares > 0, larger, squared / larger)
    level = logits.logsumexp(-1, keepdim=True)
    mixed = (1 - weight) * (logits - level).exp() + weight / positive.sum(-1, True) * positive
    return torch.where(weight > 0, mixed.clamp(min=1e-37).log() + level, logits)


def calibrated(arrays: dict[str, Tensor], outputs: Tensor, degree: Tensor) -> Tensor:
    """A temperature and a bias for each class, both of which depend on the node's degree."""
    arrays = _like(arrays, outputs)
    half, scale, bias = arrays["half_degree"], arrays["log_scale"], arrays["bias"]
    weight = (half / (half + degree[: outputs.size(0), None])).to(outputs.dtype)
    scaled = outputs * (scale[0] + weight * scale[1]).exp() + bias[0] + weight * bias[1]
    level = outputs.logsumexp(1, keepdim=True) - scaled.logsumexp(1, keepdim=True)
    return scaled + arrays["keeps_level"] * level
