"""Writes a saved model for each task and feature transform, and what `predict` says with it.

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
from jax_filler.heads import with_task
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
# The labels, the number of outputs and their names.
TASKS = {
    "multiclass": (ROWS % 3, 3, ["cat", "dog", "eel"]),
    "binary": (ROWS % 2, 1, ["no", "yes"]),
    "multilabel": (np.column_stack([ROWS % 2, ROWS % 3 > 0]), 2, ["odd", "other"]),
    "regression": (100 + ROWS / 4, 1, None),
    "link": (None, 4, None),
}
KINDS = ("none", "binarise", "row-normalise", "standardise")


def write(name, params, model, form, **described):
    path = FOLDER / f"{name}.safetensors"
    jf.save(path, params, model=model, **described)
    nodes = "nodes.csv" if "columns" in described or "feature_names" in described else "plain.csv"
    files = {"model": path, "nodes": FOLDER / nodes, "edges": FOLDER / "edges.csv"}
    files["out"] = path.with_suffix(".csv")
    predict.main([f"--write={form}", *(f"--{flag}={file}" for flag, file in files.items())])


def main():
    FOLDER.mkdir()
    NODES.to_csv(FOLDER / "nodes.csv", index=False)
    NODES[["id", "rate"]].to_csv(FOLDER / "plain.csv", index=False)
    EDGES.to_csv(FOLDER / "edges.csv", index=False)
    key, unlabelled = jax.random.key(0), {"require_labels": False, "task": "link"}

    data = jf.datasets.from_tables(NODES, EDGES, **unlabelled)
    for task, (labels, width, names) in TASKS.items():
        labels, split = jf.datasets.link_split(data.graph, 0) if task == "link" else (labels, SPLIT)
        model = jf.models.GCN((4,), width)
        params, _ = jf.train(model, data.graph, labels, split, key=key, task=task, max_epochs=3)
        form = {"regression": "values", "link": "embeddings"}.get(task, "probabilities")
        write(task, params, model, form, columns=data.columns, class_names=names, task=task)
        write(f"{task}-task-not-given", params, model, form, columns=data.columns)

    model = jf.models.GCN((4,), 3)
    numbers = jf.datasets.from_tables(
        NODES[["id", "amount", "rate"]], EDGES, scale=False, **unlabelled
    )
    plain = jf.datasets.from_tables(NODES[["id", "rate"]], EDGES, **unlabelled)
    for name, (dataset, described) in {
        "columns": (data, {"columns": data.columns, "feature_names": data.feature_names}),
        "names": (numbers, {"feature_names": list(numbers.feature_names)}),
        "nameless": (plain, {}),
    }.items():
        params = with_task(model.init(key, dataset.graph), "multiclass")
        for kind in KINDS if described else KINDS[-1:]:
            described["preprocessing"] = FeatureTransform.fit(kind, dataset.graph.nodes)
            write(f"{name}-{kind}", params, model, "probabilities", **described)


if __name__ == "__main__":
    main()
