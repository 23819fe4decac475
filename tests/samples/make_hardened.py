"""Writes what `harden` gives for each kind of correction, with its outputs on a changed graph.

Run it once for each new format version. The samples of a released version are never made again:
they stand for the files that users have.
"""

from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import jax_filler as jf
from jax_filler.storage import FORMAT_VERSION
from tests import toy

FOLDER = Path(__file__).with_name(f"hardened-{FORMAT_VERSION}")
NODES = np.arange(300)
CLASSES = NODES % 3
IS_ITEM = NODES >= 150
SPLIT = jf.Split(NODES % 10 < 3, (NODES % 10 >= 3) & (NODES % 10 < 8), NODES % 10 >= 8)
KEY = jax.random.key(0)


def graphs(folder):
    """By name: the graphs with dense features, with sparse words, and of users and items."""
    arrays = safetensors.numpy.load_file(folder / "graphs.safetensors")
    edges, ratings = arrays["edges"], arrays["ratings"]
    return {
        "dense": jf.prepare(toy.graph_of(*edges, arrays["dense"])),
        "words": jf.prepare(toy.graph_of(*edges, arrays["words"].astype(np.float32))),
        "items": jf.prepare(toy.graph_of(*ratings, arrays["dense"]), is_item=IS_ITEM),
    }


def changed(graph):
    """Every tenth node is new, and half of the new nodes have no edges."""
    is_alone = NODES % 20 == 9
    is_cut = is_alone[np.asarray(graph.index.rows)] | is_alone[np.asarray(graph.index.cols)]
    return graph.as_new(NODES % 10 == 9).with_links(np.asarray(graph.links) & ~is_cut)


def write_graphs():
    rng, alike = np.random.default_rng(0), CLASSES[:, None] == CLASSES
    linked = np.tril(rng.random(alike.shape) < np.where(alike, 0.05, 0.002), -1)
    rated = (rng.random(alike.shape) < np.where(alike, 0.12, 0.004)) & IS_ITEM[:, None] & ~IS_ITEM
    is_own_word = CLASSES[:, None] == np.arange(36) % 3
    arrays = {
        "edges": np.int16(np.nonzero(linked | linked.T)),
        "ratings": np.int16(np.nonzero(rated | rated.T)),
        "dense": np.float32(rng.normal(size=(300, 4)) + 2 * np.eye(3, 4)[CLASSES]),
        "words": rng.random(is_own_word.shape) < np.where(is_own_word, 0.3, 0.004),
    }
    safetensors.numpy.save_file(arrays, FOLDER / "graphs.safetensors")


def trained(
    graph, labels=CLASSES, split=SPLIT, task="multiclass", width=3, architecture=jf.models.SAGE
):
    model = architecture((8,), width)
    return model, jf.train(model, graph, labels, split, key=KEY, task=task, max_epochs=40)[0]


def main():
    FOLDER.mkdir()
    write_graphs()
    by_name, outputs = graphs(FOLDER), {}

    def write(name, model, params, *labelled, **options):
        graph = by_name[name.partition("-")[0]]
        params, _ = jf.harden(model, params, graph, *labelled, max_loss_points=20, **options)
        jf.save(FOLDER / f"{name}.safetensors", params, model=model)
        outputs[name] = np.asarray(model.apply(params, changed(graph)))[4::5].copy()
        print(name, jf.describe_corrections(params), sep="\n", flush=True)

    def stored(model, params, graph, task):
        return jf.adapters.from_outputs(np.asarray(model.apply(params, graph)), task=task)

    dense, words, items = by_name.values()
    base = trained(dense)
    write("dense-backfill", *base, CLASSES, SPLIT, methods=["backfill"])
    write("dense-filler", *base, CLASSES, SPLIT, methods=["filler-local"])
    write("dense-screen", *base, CLASSES, SPLIT, methods=["screen"], expect="noise")
    write("dense-stored", *stored(*base, dense, "multiclass"), CLASSES, SPLIT)
    # This model reads a node's own words badly, so that a student has something to add.
    base = trained(words, architecture=jf.models.GIN)
    write("words-backfill", *base, CLASSES, SPLIT, methods=["backfill"])
    values = np.float32(100 + 10 * CLASSES)
    write("dense-values", *trained(dense, values, SPLIT, "regression", 1), values, SPLIT)
    pairs = jf.datasets.link_split(items, 0)
    base = trained(items, *pairs, "link", 4)
    write("items-backfill", *base, *pairs, methods=["backfill"])
    write("items-stored", *stored(*base, items, "link"))
    safetensors.numpy.save_file(outputs, FOLDER / "outputs.safetensors")


if __name__ == "__main__":
    main()
