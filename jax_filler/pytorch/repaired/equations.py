"""The corrections' equations in torch. `jax_filler.core.kinds` has and explains them in JAX.

Each function takes a correction's `arrays` under the names that they have in JAX. A *student* is a
regression that predicts a node's outputs from its features alone. *Backfill* mixes one student into
the outputs of nodes with few edges, and the *blend* weighs several estimates by each node's degree.
The *screen* drops edges whose ends are too unlike. `x [nodes, features]` is always the features.

All of this must pass TorchScript and both ONNX exporters, with no size taken for a constant. That
rules out a tensor's `len`, `logaddexp`, `diff`, and global numbers other than a module's
attributes. Large inputs are processed in pieces to bound the memory, except while a tracer or an
exporter records, since it would unroll the loop for one size.
"""

import torch
from torch import Tensor

from jax_filler.support import constants

# The dense products are most of what a repair costs. This is the oneDNN kernel that `torch.compile`
# uses for a linear layer on a CPU. On AMD's processors it takes under half the time of `@`.
_ONEDNN_LINEAR = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
_FEWEST_ROWS = 64  # With fewer, setting it up costs more than it saves.


def add_degree(degree: Tensor, edges: Tensor, receivers: list[int], looped: bool) -> Tensor:
    """Returns `degree [nodes]` plus the number of these edges that arrive at each node.

    Args:
        degree: the count so far.
        edges: an `edge_index`, or a sparse transposed adjacency.
        receivers: the rows of the `edge_index` at which messages arrive.
        looped: whether both ends are of one node type, so that self loops exist and are left out.
    """
    edges = _as_list(edges)
    is_link = edges[0] != edges[1] if looped else torch.ones_like(edges[0])
    for row in receivers:
        degree = degree.scatter_add(0, edges[row].long(), is_link.to(degree.dtype))
    return degree


def links_of(edges: Tensor, receivers: list[int]) -> list[Tensor]:
    """Returns `[2, edges]`, senders first, for each direction in which messages cross the edges."""
    edges = _as_list(edges).long()
    return [edges if row == 1 else edges.flip(0) for row in receivers]


def _as_list(edges: Tensor) -> Tensor:
    """Returns an `edge_index` as it is, and converts a sparse transposed adjacency to one."""
    if edges.layout == torch.strided:
        return edges
    return edges.to_sparse()._indices().flip(0)  # Without coalescing, each repeat counts.


def no_degree(rows: Tensor) -> Tensor:
    """Returns a degree of zero for each row, on the rows' device."""
    return torch.zeros(rows.size(0), dtype=torch.float32, device=rows.device)


def _precise(values: Tensor) -> Tensor:
    """Returns the values as a dense tensor, in float32 at least."""
    values = values if values.layout == torch.strided else values.to_dense()
    return values if values.dtype in [torch.float32, torch.float64] else values.float()


def _like(arrays: dict[str, Tensor], values: Tensor) -> dict[str, Tensor]:
    """Returns the arrays in the dtype of `values`."""
    return {name: array.to(values.dtype) for name, array in arrays.items()}


def filler_term(arrays: dict[str, Tensor], h: Tensor) -> Tensor:
    """Returns FILLER's `h W`, of shape `[nodes, width]`, for a layer's input `h`."""
    h = _precise(h)
    return affine(h, arrays["kernel"].to(h.dtype), None, False)


def with_filler(arrays: dict[str, Tensor], z: Tensor, term: Tensor, degree: Tensor) -> Tensor:
    """Adds FILLER's `term`, which is `h W`, to a layer's output `z`.

        the paper's:  z + (1 + mean_degree)^-exponent h W
        local:        z + (1 + degree_weight mean_degree degree)^-exponent h W

    `mean_degree` is the mean of `degree [nodes]`, unless the arrays hold a *pinned* one, which is
    fixed whatever the graph. The local version is the one with a `degree_weight`. On a sampled
    batch, `z` may have rows for only the first nodes.
    """
    degree = degree[: z.size(0), None]
    load = arrays["mean_degree"] if "mean_degree" in arrays else degree.mean()
    if "degree_weight" in arrays:
        load = arrays["degree_weight"] * load * degree
    scale = (1 + load) ** -arrays["exponent"]
    return torch.addcmul(_precise(z), term[: z.size(0)], scale.to(term.dtype)).to(z.dtype)


def student(arrays: dict[str, Tensor], x: Tensor, degree: Tensor) -> tuple[Tensor, Tensor]:
    """Returns backfill's predictions `[nodes, width]`, and their weight `[nodes, 1]`.

    The weight is `strength / (strength + degree)`, and less for features outside the fitted range.
    """
    share = arrays["strength"] / (arrays["strength"] + degree[:, None]).clamp(min=1e-30)
    return student_predictions(arrays, x), share * within_range(arrays, x)


def within_range(arrays: dict[str, Tensor], x: Tensor) -> Tensor:
    """Returns the factor `[nodes, 1]` by which a student counts less outside its fitted range.

    It is `1 / (1 + excess^2)`, where `excess` is the distance of `x` from the box `low` to `high`,
    in units of `HALVING_EXCESS` times each feature's range. It is 1 if the arrays have no range.
    """
    if "low" not in arrays:
        return no_degree(x)[:, None] + 1
    x = _precise(x)
    low, high = arrays["low"].to(x.dtype), arrays["high"].to(x.dtype)
    units = torch.where(
        high > low, 1 / (constants.HALVING_EXCESS * (high - low)), torch.zeros_like(low)
    )
    excess = (x.clamp(low, high) - x) * units
    return 1 / (1 + torch.linalg.vector_norm(excess, dim=1, keepdim=True) ** 2)


def student_predictions(arrays: dict[str, Tensor], x: Tensor) -> Tensor:
    """Returns `phi(x) kernel + bias`, of shape `[nodes, width]`.

    For features that were sparse in the fit, `phi` scales each column, takes signed square roots
    and brings each row to unit length. The arrays of dense features have a `mean`.
    """
    x = _precise(x)
    arrays = _like(arrays, x)
    if "mean" not in arrays:
        x = x * arrays["scales"] if "scales" in arrays else x
        if "rarity" in arrays:
            x = x.abs().clamp(min=1e-30).rsqrt() * x * arrays["rarity"]
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True).clamp(min=1e-30)
        return affine(x, arrays["kernel"], None, False) / lengths + arrays["bias"]
    if not torch.jit.is_scripting() and not is_eager():
        return _dense_student(arrays, x)
    return torch.cat([_dense_student(arrays, rows) for rows in x.split(2048)])


def _dense_student(arrays: dict[str, Tensor], x: Tensor) -> Tensor:
    """Returns the predictions for dense features, which are compared with landmarks.

    The *landmarks* are typical rows of the training features, stored as the columns of
    `arrays["landmarks"]`. With `z` the standardised features, each landmark gives the regression an
    input `exp(sharpness (cosine - 1))`. Any rows of the kernel before the landmarks' rows multiply
    `z` directly.
    """
    if "word_scales" in arrays:
        x = torch.nn.functional.normalize(x * arrays["word_scales"])
    z = ((x - arrays["mean"]) * arrays["scales"]).clamp(-constants.FARTHEST, constants.FARTHEST)
    kernel = arrays["kernel"]
    if "landmarks" in arrays:
        height = torch.zeros_like(z[:, :1]) + arrays["height"]
        point = torch.nn.functional.normalize(torch.cat([z, height], 1))
        hidden = (affine(point, arrays["landmarks"], None, False) + arrays["shift"]).exp()
        direct = kernel.size(0) - arrays["landmarks"].size(1)
    elif "mixing" in arrays:  # Older state dicts have random ReLU features for landmarks.
        hidden = affine(z, arrays["mixing"], arrays["shift"], True)
        direct = arrays["mean"].size(0)
    else:
        return affine(z, kernel, arrays["bias"], False)
    predictions = affine(hidden, kernel[direct:], arrays["bias"], False)
    return predictions + affine(z, kernel[:direct], None, False) if direct > 0 else predictions


def kept_edges(arrays: dict[str, Tensor], x: Tensor, edges: Tensor, directions: int) -> Tensor:
    """Returns the positions of those `edges [2, count]` that pass the screen.

    Each edge gets a *grade*, which is a bin of the likeness of its two ends' features `x`. Grade 0
    is for edges whose likeness cannot be measured. `ratios [grades]` says how much more common each
    grade is among random pairs than among real edges. The `share` of wrong edges is estimated from
    the number of edges of each grade, and a grade is dropped if

        strength ratio share / (1 - share) > 1

    At a strength of 1, an edge of that grade is then more likely wrong than real. Self loops always
    pass. `directions` is 2 if messages cross each edge both ways, and otherwise 1.
    """
    x, edges = _precise(x), edges.long()
    arrays = _like(arrays, x)
    z = affine(x - arrays["mean"], arrays["kernel"], arrays["bias"], False)
    z = z / torch.linalg.vector_norm(z, dim=1, keepdim=True).clamp(min=1e-15)
    if "gap_widths" in arrays:
        gaps = ((x - arrays["mean"]).abs() < arrays["gap_widths"]).to(x.dtype).sum(1, keepdim=True)
        z = z * (gaps <= arrays["most_gaps"]).to(z.dtype)
    signed, ratios = z * arrays["signs"], arrays["ratios"]
    if not torch.jit.is_scripting() and not is_eager():
        likeness = _dots(signed, z, edges)
    else:
        likeness = torch.cat([_dots(signed, z, part) for part in edges.split(8192, 1)])
    bins = ((1 - likeness).clamp(min=0).sqrt() - arrays["nearest"]) * arrays["grades_per_unit"]
    grades = (1 + bins.nan_to_num().clamp(0, constants.GRADES - 2).long()) * (likeness != 0).long()
    is_link = edges[0] != edges[1]
    counts = torch.zeros_like(ratios).long().scatter_add(0, grades, directions * is_link.long())
    share = _share_of_wrong_edges(ratios, counts.to(x.dtype), arrays["edges_seen"])
    is_dropped = arrays["strength"] * ratios * share / (1 - share) > 1
    if "is_judged" in arrays:
        is_dropped = is_dropped & (arrays["is_judged"] > 0)
    return (~(is_dropped[grades] & is_link)).nonzero()[:, 0]


def _dots(first: Tensor, second: Tensor, edges: Tensor) -> Tensor:
    """Returns, for each edge, its receiver's row of `first` times its sender's row of `second`."""
    return (first.index_select(0, edges[1]) * second.index_select(0, edges[0])).sum(1)


def _share_of_wrong_edges(ratios: Tensor, counts: Tensor, seen: Tensor) -> Tensor:
    """Returns a cautious estimate of the share of edges that are random pairs.

    The grades' `counts` are modelled as a mixture of real edges and random pairs. The estimate is
    the largest share at which the likelihood still rises by more than chance explains. `ratios`
    says how much more common each grade is among random pairs, and was estimated from `seen` edges.
    """
    steps = torch.arange(constants.SHARE_STEPS, dtype=ratios.dtype, device=ratios.device)
    shares = constants.SHARE_STEP * steps[:, None]
    slopes = (ratios - 1) / (1 + shares * (ratios - 1))
    variances = (counts * slopes * slopes).sum(1) * (1 + counts.sum() / seen)
    rises = (counts * slopes).sum(1) > constants.STANDARD_ERRORS * variances.sqrt()
    return constants.SHARE_STEP * rises.to(ratios.dtype).sum()


def as_outputs(given: Tensor, squash: str) -> Tensor:
    """Converts what a module returned to `[nodes, width]`, with probabilities turned into logits.

    `squash` names the form of the module's outputs. `"softmax"` and `"sigmoid"` are probabilities,
    and all other forms keep their values.
    """
    outputs = _precise(given[:, None] if given.dim() == 1 else given)
    if squash == "softmax":
        return outputs.clamp(min=1e-30).log()
    if squash == "sigmoid":
        outputs = outputs.clamp(1e-7, 1 - 1e-7)
        return (outputs / (1 - outputs)).log()
    return outputs


def as_given(outputs: Tensor, given: Tensor, squash: str) -> Tensor:
    """Undoes `as_outputs`: returns repaired `outputs` in the shape, dtype and range of `given`."""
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


def mixed(task: str, outputs: Tensor, predictions: Tensor, share: Tensor) -> Tensor:
    """Mixes a student's `predictions` into the model's `outputs`, as `Head.blend` does in JAX.

        prediction = (1 - share) link(outputs) + share predictions

    `link` is a softmax or a sigmoid for classes, and otherwise the identity. The result is in the
    units of `outputs`, which may have rows for only the first nodes.
    """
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
    # A single logit `z` is blended as the two classes with the logits `(0, z)`.
    coins = torch.stack([torch.zeros_like(outputs), outputs], 2)
    blended = _blend_logits(coins, predictions, share[:, :, None])
    return blended[:, :, 1] - blended[:, :, 0]


def _positive(shares: Tensor) -> Tensor:
    """Maps estimates of probabilities, with classes along the last axis, to positive numbers.

    It is `(s + sqrt(s^2 + 4 b^2)) / 2` with `b = BEND / classes`, written to be stable below zero.
    """
    squared = (constants.BEND / shares.size(-1)) ** 2
    larger = (shares.abs() + (shares * shares + 4 * squared).sqrt()) / 2
    return torch.where(shares > 0, larger, squared / larger)


def _blend_logits(logits: Tensor, shares: Tensor, weight: Tensor) -> Tensor:
    """Returns logits for `(1 - weight) softmax(logits) + weight shares`, with the old logsumexp.

    The `shares` are first made positive, and scaled to sum to 1.
    """
    positive = _positive(shares)
    level = logits.logsumexp(-1, keepdim=True)
    mixed = (1 - weight) * (logits - level).exp() + weight / positive.sum(-1, True) * positive
    return torch.where(weight > 0, mixed.clamp(min=1e-37).log() + level, logits)


def estimates(arrays: dict[str, Tensor], x: Tensor, links: list[Tensor]) -> list[Tensor]:
    """Returns the blend's estimates from features, each `[nodes, width]`.

    They are each student's predictions, then the first student's mean over each node's neighbours,
    and then the mean of those means, as far as the blend has weights for them. `links` are lists of
    edges from `links_of`.
    """
    if "kernel" not in arrays:
        return torch.jit.annotate(list[Tensor], [])
    width = int(arrays["centre"].size(0))
    found = list(student_predictions(arrays, x).split(width, 1))
    means = found[0]
    # The blend has a weight for the outputs, for their mixture with a student, for each student,
    # and then for each mean.
    for _ in range(int(arrays["weights"].size(1)) - 2 - int(arrays["kernel"].size(1)) // width):
        sums = _sum_over_links(torch.cat([means, torch.ones_like(means[:, :1])], 1), links)
        means = torch.where(sums[:, -1:] > 0, sums[:, :-1] / sums[:, -1:].clamp(min=1.0), found[0])
        found.append(means)
    return found


def _sum_over_links(values: Tensor, links: list[Tensor]) -> Tensor:
    """Returns the sum of `values [nodes, width]` over each node's neighbours."""
    sums = torch.zeros_like(values)
    for edges in links:
        if not torch.jit.is_scripting() and not is_eager():
            messages = _messages(values, edges)
            sums = sums.scatter_add(0, edges[1][:, None].expand_as(messages), messages)
        else:
            for part in edges.split(65536, 1):
                sums.index_add_(0, part[1], _messages(values, part))
    return sums


def _messages(values: Tensor, edges: Tensor) -> Tensor:
    """Returns the sender's row of `values` for each edge, and zeros for a self loop."""
    return values.index_select(0, edges[0]) * (edges[0] != edges[1]).to(values.dtype)[:, None]


def blended(
    task: str,
    arrays: dict[str, Tensor],
    given: Tensor,
    opinions: list[Tensor],
    degree: Tensor,
    in_range: Tensor,
) -> Tensor:
    """Applies `harden`'s blend to the model's outputs `given [nodes, width]`.

        blended = given + share (sum over g and s of weights[g, s] gate_g source_s + class_bias)

    The sources are the model's outputs, their mixture with the last student, and the `opinions`
    from `estimates`. The gates are `w = HALF_DEGREE / (HALF_DEGREE + degree)`, `1 - w`, whether the
    node has no edge, and how strongly its neighbours contradict its features. `in_range` comes from
    `within_range`. `given` may have rows for only the first nodes.
    """
    count, is_softmax = given.size(0), task in ["multiclass", "binary"]
    arrays, degree = _like(arrays, given), degree[:count, None].to(given.dtype)
    opinions = [rows[:count].to(given.dtype) for rows in opinions]
    # A single logit `z` is treated as the two classes with the logits `(0, z)`.
    is_coin = is_softmax and int(given.size(1)) == 1
    outputs = torch.cat([torch.zeros_like(given), given], 1) if is_coin else given
    few = constants.HALF_DEGREE / (constants.HALF_DEGREE + degree)
    contradiction, in_units = torch.zeros_like(degree), [outputs]
    if "kernel" in arrays:
        students = int(arrays["kernel"].size(1)) // int(arrays["centre"].size(0))
        in_units.append(mixed(task, outputs, opinions[students - 1], few))
        if is_softmax and len(opinions) > students:
            contradiction = (opinions[0] * (opinions[0] - opinions[students])).sum(1, True)
    if is_softmax:
        sources = [
            (z - z.max(1, keepdim=True)[0]) / constants.LOGIT_SCALE for z in in_units
        ] + opinions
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
    """Converts a student's estimates of independent probabilities to logits."""
    coins = _positive(torch.stack([1 - shares, shares], 2))
    return (coins[:, :, 1] / coins[:, :, 0]).log()


def calibrated(arrays: dict[str, Tensor], outputs: Tensor, degree: Tensor) -> Tensor:
    """Applies the calibration that state dicts of version 2 have in place of a blend.

    logits = exp(a + b w) logits + c + d w        w = half_degree / (half_degree + degree)
    """
    arrays = _like(arrays, outputs)
    half, scale, bias = arrays["half_degree"], arrays["log_scale"], arrays["bias"]
    weight = (half / (half + degree[: outputs.size(0), None])).to(outputs.dtype)
    scaled = outputs * (scale[0] + weight * scale[1]).exp() + bias[0] + weight * bias[1]
    level = outputs.logsumexp(1, keepdim=True) - scaled.logsumexp(1, keepdim=True)
    return scaled + arrays["keeps_level"] * level


def affine(x: Tensor, kernel: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Returns `x @ kernel + bias`, after a ReLU if `relu` is set."""
    # TorchScript skips a branch only if `is_scripting()` is its whole condition.
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _ONEDNN_LINEAR is not None and is_eager() and _suits_onednn(x):
            return _ONEDNN_LINEAR(x, kernel.T, bias, "relu" if relu else "none", [], "")
    product = x @ kernel if bias is None else torch.addmm(bias, x, kernel)
    return product.relu_() if relu else product


def is_eager() -> bool:
    """Whether the code simply runs, with no tracer, compiler or exporter recording it."""
    return not (torch.jit.is_tracing() or torch.compiler.is_compiling())


def _suits_onednn(x: Tensor) -> bool:
    """Whether oneDNN's kernel can take `x`, and pays. It has no gradient."""
    is_plain = type(x) is Tensor and x.is_cpu and x.dtype == torch.float32 and not x.requires_grad
    return is_plain and len(x) >= _FEWEST_ROWS and bool(torch.backends.mkldnn.enabled)
