"""Each peer's fastest setting on the CPU of docs/results.md, as `--all-settings` finds it."""

from benchmarks.speed.peers.settings import (
    COMPILED_ACTIVATIONS,
    COMPILED_MODEL,
    REDUCING_KERNEL,
    SPARSE_FEATURES,
)

FASTEST_ON_CPU: dict[tuple[str, str], list[str]] = {
    ("product-40", "PyG"): [REDUCING_KERNEL],
    ("product-40", "DGL"): [],
    ("product-256", "PyG"): [REDUCING_KERNEL],
    ("product-256", "DGL"): [],
    ("cora-gcn", "PyG"): [SPARSE_FEATURES],
    ("cora-gcn", "DGL"): [SPARSE_FEATURES, REDUCING_KERNEL],
    ("cora-sage", "PyG"): [SPARSE_FEATURES, REDUCING_KERNEL],
    ("cora-sage", "DGL"): [SPARSE_FEATURES, REDUCING_KERNEL],
    ("cora-sgc", "PyG"): [],
    ("cora-sgc", "DGL"): [],
    ("cora-gin", "PyG"): [REDUCING_KERNEL],
    ("cora-gin", "DGL"): [],
    ("cora-gat", "PyG"): [SPARSE_FEATURES, COMPILED_MODEL],
    ("cora-gat", "DGL"): [SPARSE_FEATURES, REDUCING_KERNEL, COMPILED_ACTIVATIONS],
    ("photo-gat", "PyG"): [SPARSE_FEATURES, COMPILED_MODEL],
    ("photo-gat", "DGL"): [],
    ("arxiv-gcn", "PyG"): [REDUCING_KERNEL, COMPILED_ACTIVATIONS],
    ("arxiv-gcn", "DGL"): [COMPILED_ACTIVATIONS],
    ("arxiv-sage", "PyG"): [REDUCING_KERNEL, COMPILED_ACTIVATIONS],
    ("arxiv-sage", "DGL"): [COMPILED_ACTIVATIONS],
    ("arxiv_titles-sage", "PyTorch"): [],
    ("tolokers-sage", "PyTorch"): [],
    ("photo-sage", "PyTorch"): [],
    ("buffer", "PyG plain"): [],
    ("buffer", "PyG cached"): [],
}
