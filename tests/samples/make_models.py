"""Writes saved models with every kind of column, and what `predict` says with them.

Run it once for each new format version. The samples of a released version are never made again:
they stand for the files that users have.
"""

from pathlib import Path

import jax
import numpy as np
import pandas as pd

import jax_filler as jf
from jax_filler.cli import predict
from jax_filler.datasets import FeatureTransform
from jax_filler.storage import FORMAT_VERSION

FOLDER = Path(__file__).with_name(f"models-{FORMAT_VERSION}")
ROWS = np.arange(24)
NODES = pd.DataFrame(
    {
        "id": [f"n{row}" for row in ROWS],
        "amount": 37 * ROWS**2 % 1000,
        "rate": ROWS % 7 / 8,
        "visits": pd.Series(ROWS % 5).mask(ROWS == 2),
        "share": [f"{7 * row % 50}%" for row in ROWS],
        "member": np.where(ROWS % 5 < 2, "yes", "no"),
        "colour": ["green", None, *["red", "blue", "Red", "red"] * 5, "blue", "blue"],
        "code": np.where(ROWS % 7 < 3, "0,1,0", "1,1,0"),
        "joined": [f"2024-0{1 + row % 9}-15" for row in ROWS],
        "place": [f"[{row % 3}.5, {row % 4}.25]" for row in ROWS],
    }
)
EDGES = pd.DataFrame({"source": NODES.id, "target": [f"n{(5 * row + 1) % 24}" for row in ROWS]})
SPLIT = jf.Split(ROWS < 12, (ROWS >= 12) & (ROWS < 18), ROWS >= 18)


def write(name, params, model, form, **described):
    path = FOLDER / f"{name}.safetensors"
    jf.save(path, params, model=model, **described)
    files = {"model": path, "nodes": FOLDER / "nodes.csv", "edges": FOLDER / "edges.csv"}
    files["out"] = path.with_suffix(".csv")
    predict.main([f"--write={form}", *(f"--{flag}={file}" for flag, file in files.items())])


def main():
    FOLDER.mkdir()
    nodes = NODES.assign(
        genres=["a|b", "b", "c|a"] * 8,
        title=[f"on w{row % 3} ตลาด{'หุ้น' * (row % 2)}" for row in ROWS],
        label=np.array(["cat", "dog", "eel"])[ROWS % 3],
    )
    nodes.to_csv(FOLDER / "nodes.csv", index=False)
    EDGES.assign(sum=1 + ROWS % 4).to_csv(FOLDER / "edges.csv", index=False)
    training = {"key": jax.random.key(0), "max_epochs": 3}

    data = jf.datasets.load(FOLDER, text="title", directed=True, weight_column="sum")
    model, graph = jf.models.GCN((4,), 3), jf.prepare(data.graph, weights=True)
    params, _ = jf.train(model, graph, data.labels, SPLIT, **training)
    write("multiclass", params, model, "probabilities")

    data, model = jf.datasets.load(FOLDER), jf.models.GCN((4,), 1)
    scale = FeatureTransform.fit("standardise", data.graph.nodes)
    graph = data.graph._replace(nodes=scale(data.graph.nodes))
    params, _ = jf.train(model, graph, 100 + ROWS / 4, SPLIT, **training)
    write("regression", params, model, "values", preprocessing=scale)


if __name__ == "__main__":
    main()
