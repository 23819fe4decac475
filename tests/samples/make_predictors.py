"""Writes a predictor that has seen some changes, and what it says then and after one more.

Run it once for each new format version. The samples of a released version are never made again:
they stand for the files that users have.
"""

import json
from pathlib import Path

import jax

import jax_filler as jf
from jax_filler.methods.profile import with_profile
from jax_filler.storage import FORMAT_VERSION
from tests.samples.make_models import EDGES, NODES, ROWS, SPLIT

PATH = Path(__file__).with_name(f"predictor-{FORMAT_VERSION}.safetensors")
IDS = ["n0", "n5", "new"]
LATER = {"nodes": NODES[3:4].assign(id="later"), "edges": [("later", "new")]}


def main():
    data = jf.datasets.from_tables(NODES, EDGES, require_labels=False, task="link")
    model, key = jf.models.GCN((4,), 3), jax.random.key(0)
    params, _ = jf.train(model, data.graph, ROWS % 3, SPLIT, key=key, max_epochs=3)
    jf.save(PATH, with_profile(params, jf.prepare(data.graph)), model=model)
    predictor = jf.Predictor.from_saved(PATH, nodes=NODES, edges=EDGES)
    predictor.add(NODES[7:8].assign(id="new"), [("new", "n0")])
    predictor.remove(["n1"])
    predictor.save(PATH)
    outputs = {"saved": predictor.predict(IDS).tolist()}
    predictor.add(**LATER)
    outputs["later"] = predictor.predict(IDS).tolist()
    PATH.with_suffix(".json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    main()
