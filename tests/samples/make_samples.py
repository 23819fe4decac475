"""Writes a sample of each kind of file in the current format version, and their logits.

Run it once for each new version. The samples of a released version are never made again: they
stand for the files that users have.
"""

import json
import sys
from pathlib import Path

import jax
import jraph
import numpy as np

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.datasets import FeatureTransform
from jax_filler.methods.filler.step import with_zero_filler
from jax_filler.storage import FORMAT_VERSION

STEM = Path(__file__).with_name(f"version-{FORMAT_VERSION}")
MODELS = {
    "gcn": (jf.models.GCN((4,), 2, layer_norm=True), "standardise"),
    "sage": (jf.models.SAGE((4,), 2, activation="elu"), "row-normalise"),
    "sgc": (jf.models.SGC((4,), 2), "binarise"),
    "gat": (jf.models.GAT((4,), 2, heads=2, skip=True), "none"),
    "gin": (jf.models.GIN((4,), 2), "none"),
    "mlp": (jf.models.MLP((4,), 2), "none"),
}
rng = np.random.default_rng(0)


def randomised(tree):
    """Settings, which are scalars, keep their values."""

    def draw(leaf):
        if not leaf.shape:
            return leaf if isinstance(leaf, jax.Array) else np.float32(0.25)
        return rng.uniform(-1, 1, leaf.shape).astype(np.float32)

    return jax.tree.map(draw, tree)


def corrected(model, params, graph, local):
    zeros = with_zero_filler(model, params, graph, local=local, exponent=1.0)
    zeros = jf.with_zero_buffer(model, zeros, graph)
    return {**params, "corrections": randomised(zeros["corrections"])}


def conv(weights, graph, h):
    return jraph.segment_sum(h[graph.senders], graph.receivers, len(h)) @ weights["net/~/w"][0]


def main():
    if STEM.with_suffix(".json").exists():
        sys.exit(f"The samples of version {FORMAT_VERSION} exist already.")
    nodes = rng.integers(-4, 5, (5, 3)).astype(np.float32) / 2
    senders, receivers = np.int32([[0, 1, 1, 2, 1, 3], [1, 0, 2, 1, 3, 1]])
    plain = jraph.GraphsTuple(nodes, None, receivers, senders, None, np.int32([5]), np.int32([6]))
    logits = {}
    for name, (model, kind) in MODELS.items():
        transform = FeatureTransform.fit(kind, nodes)
        graph = jf.prepare(plain._replace(nodes=transform(nodes)))
        base = randomised(jax.eval_shape(model.init, jax.random.key(0), graph))
        files = {name: base if name == "mlp" else corrected(model, base, graph, name == "sage")}
        if name == "gcn":
            files["correction"] = corrected(model, base, graph, local=True)
        for file, params in files.items():
            jf.save(
                f"{STEM}-{file}.safetensors",
                params,
                model=model,
                preprocessing=transform,
                class_names=["no", "yes"],
                feature_names=["a", "b", "c"],
                correction_only=file == "correction",
            )
            logits[file] = predict(model, params, graph).tolist()

    graph, weights = jf.prepare(plain), randomised({"net/~/w": (np.ones((3, 2)),)})
    model, params = jf.adapters.from_layers({"conv": conv}, weights, graph)
    params = corrected(model, params, graph, local=False)
    jf.save(f"{STEM}-attached.safetensors", params)
    logits["attached"] = model.apply(params, graph).tolist()

    arrays = {name: getattr(plain, name).tolist() for name in ("nodes", "senders", "receivers")}
    STEM.with_suffix(".json").write_text(json.dumps(arrays | {"logits": logits}) + "\n")


if __name__ == "__main__":
    main()
