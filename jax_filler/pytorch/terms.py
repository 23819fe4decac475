"""The corrections' equations in torch, as `methods` has them in JAX.

All of it must pass TorchScript and both ONNX exporters, with no size taken for a constant. That
rules out module constants, a tensor's `len`, `logaddexp` and `diff`.
"""

import torch
from torch import Tensor

from jax_filler.pytorch.products import affine, is_eager


def add_degree(degree: Tensor, edges: Tensor, receivers: list[int], looped: bool) -> Tensor:
    """`degree [nodes]` plus the links of an `edge_index`, or of a transposed sparse adjacency."""
    edges = _as_list(edges)
    is_link = edges[0] != edges[1] if looped else torch.ones_like(edges[0])
    for row in receivers:
        degree = degree.scatter_add(0, edges[row].long(), is_link.to(degree.dtype))
    return degree


def links_of(edges: Tensor, receivers: list[int]) -> list[Tensor]:
    """For each way that messages cross these edges, `[2, edges]` with the senders first."""
    edges = _as_list(edges).long()
    return [edges if row == 1 else edges.flip(0) for row in receivers]


def _as_list(edges: Tensor) -> Tensor:
    if edges.layout == torch.strided:
        return edges
    return edges.to_sparse()._indices().flip(0)  # uncoalesced: a repeated edge counts again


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
    share = arrays["strength"] / (arrays["strength"] + degree[:, None]).clamp(min=1e-30)
    return student_predictions(arrays, x), share * within_range(arrays, x)


def within_range(arrays: dict[str, Tensor], x: Tensor) -> Tensor:
    """`[nodes, 1]`: 1, or less beyond the range of features that a student was fitted on."""
    if "low" not in arrays:
        return no_degree(x)[:, None] + 1
    x = _precise(x)
    low, high = arrays["low"].to(x.dtype), arrays["high"].to(x.dtype)
    units = torch.where(high > low, 4 / (high - low), torch.zeros_like(low))
    excess = (x.clamp(low, high) - x) * units
    return 1 / (1 + torch.linalg.vector_norm(excess, dim=1, keepdim=True) ** 2)


def student_predictions(arrays: dict[str, Tensor], x: Tensor) -> Tensor:
    """`[nodes, width]`, from the features alone."""
    x = _precise(x)
    arrays = _like(arrays, x)
    if "mean" not in arrays:
        x = x * arrays["scales"] if "scales" in arrays else x
        if "rarity" in arrays:
            x = x.abs().clamp(min=1e-30).rsqrt() * x * arrays["rarity"]
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=1e-30)
        return affine(x, arrays["kernel"], None, False) / lengths + arrays["bias"]
    if not torch.jit.is_scripting() and not is_eager():  # a loop would fix the number of nodes
        return _dense_student(arrays, x)
    return torch.cat([_dense_student(arrays, rows) for rows in x.split(2048)])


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
    if "gap_widths" in arrays:
        gaps = ((x - arrays["mean"]).abs() < arrays["gap_widths"]).to(x.dtype).sum(1, keepdim=True)
        z = z * (gaps <= arrays["most_gaps"]).to(z.dtype)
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
    if "is_judged" in arrays:
        is_dropped = is_dropped & (arrays["is_judged"] > 0)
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


def _positive(shares: Tensor, bend: float = 0.02) -> Tensor:
    """As `positive_shares`, for the classes along the last axis."""
    squared = (bend / shares.size(-1)) ** 2
    larger = (shares.abs() + (shares * shares + 4 * squared).sqrt()) / 2
    return torch.where(shares > 0, larger, squared / larger)


def _blend_logits(logits: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
    positive = _positive(shares)
    level = logits.logsumexp(-1, keepdim=True)
    mixed = (1 - weight) * (logits - level).exp() + weight / positive.sum(-1, True) * positive
    return torch.where(weight > 0, mixed.clamp(min=1e-37).log() + level, logits)


def estimates(arrays: dict[str, Tensor], x: Tensor, links: list[Tensor]) -> list[Tensor]:
    """The predictions of each of a blend's students, and the first one's means over neighbours."""
    if "kernel" not in arrays:
        return torch.jit.annotate(list[Tensor], [])
    width = int(arrays["centre"].size(0))
    found = list(student_predictions(arrays, x).split(width, 1))
    means = found[0]
    for _ in range(int(arrays["weights"].size(1)) - 2 - int(arrays["kernel"].size(1)) // width):
        sums = _sum_over_links(torch.cat([means, torch.ones_like(means[:, :1])], 1), links)
        means = torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:].clamp(min=1.0), found[0])
        found.append(means)
    return found


def _sum_over_links(values: Tensor, links: list[Tensor]) -> Tensor:
    sums = torch.zeros_like(values)
    for edges in links:
        if not torch.jit.is_scripting() and not is_eager():  # a loop would fix the number of edges
            messages = _messages(values, edges)
            sums = sums.scatter_add(0, edges[1][:, None].expand_as(messages), messages)
        else:
            for part in edges.split(65536, 1):
                sums.index_add_(0, part[1], _messages(values, part))
    return sums


def _messages(values: Tensor, edges: Tensor) -> Tensor:
    return values.index_select(0, edges[0]) * (edges[0] != edges[1]).to(values.dtype)[:, None]


def blended(
    task: str,
    arrays: dict[str, Tensor],
    given: Tensor,
    opinions: list[Tensor],
    degree: Tensor,
    in_range: Tensor,
) -> Tensor:
    """As `methods.blend`, from the `estimates`. A model may give rows for its first nodes only."""
    count, is_softmax = given.size(0), task in ["multiclass", "binary"]
    arrays, degree = _like(arrays, given), degree[:count, None].to(given.dtype)
    opinions = [rows[:count].to(given.dtype) for rows in opinions]
    is_coin = is_softmax and int(given.size(1)) == 1
    outputs = torch.cat([torch.zeros_like(given), given], 1) if is_coin else given
    few, contradiction, in_units = 3 / (3 + degree), torch.zeros_like(degree), [outputs]
    if "kernel" in arrays:
        students = int(arrays["kernel"].size(1)) // int(arrays["centre"].size(0))
        in_units.append(blend(task, outputs, opinions[students - 1], few))
        if is_softmax and len(opinions) > students:
            contradiction = (opinions[0] * (opinions[0] - opinions[students])).sum(1, True)
    if is_softmax:
        sources = [(z - z.max(1, keepdim=True)[0]) / 4 for z in in_units] + opinions
    else:
        others = in_units[1:] + [_log_odds(p) if task == "multilabel" else p for p in opinions]
        sources = [outputs - arrays["centre"]] + [rows - outputs for rows in others]
    gates = torch.cat([few, 1 - few, (degree == 0).to(few.dtype), contradiction], 1)
    factors = (gates[:, :, None] * arrays["weights"]).sum(1)
    change = (factors[:, :, None] * torch.stack(sources, 1)).sum(1) + arrays["class_bias"]
    share = torch.where(degree == 0, arrays["edgeless_share"], arrays["linked_share"])
    moved = outputs + share * in_range[:count].to(given.dtype) * change
    if is_coin:
        return moved[:, 1:] - moved[:, :1]
    return moved + given.logsumexp(1, True) - moved.logsumexp(1, True) if is_softmax else moved


def _log_odds(shares: Tensor) -> Tensor:
    coins = _positive(torch.stack([1 - shares, shares], 2))
    return (coins[:, :, 1] / coins[:, :, 0]).log()


def calibrated(arrays: dict[str, Tensor], outputs: Tensor, degree: Tensor) -> Tensor:
    """As `methods.calibration`, for state dicts of version 2."""
    arrays = _like(arrays, outputs)
    half, scale, bias = arrays["half_degree"], arrays["log_scale"], arrays["bias"]
    weight = (half / (half + degree[: outputs.size(0), None])).to(outputs.dtype)
    scaled = outputs * (scale[0] + weight * scale[1]).exp() + bias[0] + weight * bias[1]
    level = outputs.logsumexp(1, keepdim=True) - scaled.logsumexp(1, keepdim=True)
    return scaled + arrays["keeps_level"] * level
