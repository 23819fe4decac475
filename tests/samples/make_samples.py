"""Writes samples of what the current format version adds, and their outputs.

Run it once for each new version. The samples of a released version are never made again: they
stand for the files that users have.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jax_filler as jf
from jax_filler.core import predict
from jax_filler.storage import FORMAT_VERSION

STEM = Path(__file__).with_name(f"version-{FORMAT_VERSION}")
ROWS = range(24)
NODES = {
    "key": [f"n{row}" for row in ROWS],
    "label": [row / 4 for row in ROWS],
    "amount": [None if row == 2 else 37 * row**2 % 1000 for row in ROWS],
    "colour": ["green", None, *["red", "blue"] * 11],
    "joined": [f"2024-0{1 + row % 9}-15" for row in ROWS],
}
EDGES = {
    "from": NODES["key"],
    "to": [f"n{(5 * row + 1) % 24}" for row in ROWS],
    "cost": [1 + row % 3 for row in ROWS],
}
READING = {
    "columns": {"task": "regression"},
    "backfill": {"task": "regression", "weight_column": "cost", "directed": True},
}


def main():
    if STEM.with_suffix(".json").exists():
        sys.exit(f"The samples of version {FORMAT_VERSION} exist already.")
    outputs, model = {}, jf.models.GCN((4,), 1)
    for name, reading in READING.items():
        data = jf.datasets.from_tables(
            pd.DataFrame(NODES), pd.DataFrame(EDGES), id="key", **reading
        )
        graph = jf.prepare(data.graph, weights=data.graph.edges is not None)
        params = model.init(jax.random.key(0), graph)
        if name == "backfill":
            params, _ = jf.fit_backfill(model, params, graph, task="regression")
        path, names = f"{STEM}-{name}.safetensors", data.feature_names
        jf.save(path, params, model=model, feature_names=names, columns=data.columns, **reading)
        outputs[name] = np.asarray(predict(model, params, graph))[:, 0].tolist()
    recorded = {"nodes": NODES, "edges": EDGES, "outputs": outputs}
    STEM.with_suffix(".json").write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    main()
