"""`python -m benchmarks.recommender --data-dir DIR`: a LightGCN's cold items on CiteULike-t.

A fifth of the articles is cold: half validate and half test. The others' pairs are split 80/10/10.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import scipy.sparse
from sklearn.preprocessing import normalize

import jax_filler as jf
from benchmarks.pages import update_docs
from jax_filler.cli.console import run_command
from jax_filler.evaluation.ranking import Ranked, of_lists

K, WIDTH, STEPS, BATCH = 20, 64, 400, 16_384
GROUPS = ("cold", "warm", "both")


class Data(NamedTuple):
    """`graph` has the training pairs alone. Users come first, and have no features."""

    graph: jf.Graph
    words: scipy.sparse.csr_array
    pairs: np.ndarray
    split: jf.Split
    is_cold: np.ndarray
    is_validation_item: np.ndarray


def load(path: Path, seed: int) -> Data:
    file, rng = np.load(path), np.random.default_rng(seed)
    counts = scipy.sparse.csr_array((file["data"], file["indices"], file["indptr"]), file["shape"])
    users = file["pairs"][:, 0].max() + 1
    pairs, nodes = file["pairs"] + [0, users], users + counts.shape[0]
    place = np.r_[np.ones(users), rng.random(counts.shape[0])]
    is_cold, is_item = place < 0.2, np.arange(nodes) >= users
    warm_part = np.digitize(rng.random(len(pairs)), [0.8, 0.9])
    part = np.where(is_cold[pairs[:, 1]], 1 + (place[pairs[:, 1]] >= 0.1), warm_part)
    # As a column of text is weighted, from the warm articles alone.
    seen = counts[~is_cold[users:]]
    frequency = (seen > 0).sum(axis=0)
    rarity = np.log(seen.shape[0] / (1 + frequency)) * (frequency > 1)
    weighted = normalize(counts.astype(np.float32).log1p() @ scipy.sparse.diags_array(rarity))
    words = scipy.sparse.vstack([scipy.sparse.csr_array((users, counts.shape[1])), weighted], "csr")
    ends = np.r_[pairs[part == 0], pairs[part == 0, ::-1]].T
    sizes = np.array([[nodes], [ends.shape[1]]])
    graph = jf.prepare(jraph.GraphsTuple(words, None, *ends, None, *sizes), is_item=is_item)
    return Data(graph, words, pairs, jf.Split(*(part == k for k in range(3))), is_cold, place < 0.1)


def lightgcn(data: Data, seed: int) -> np.ndarray:
    """Two layers, trained by BPR against warm articles."""
    users, items = jnp.asarray(data.pairs[data.split.train].T)
    warm = jnp.asarray(np.flatnonzero(np.asarray(data.graph.is_item) & ~data.is_cold))
    adam = optax.adam(0.02)

    def embed(table: jax.Array, graph: jf.Graph) -> jax.Array:
        root = jax.lax.rsqrt(jnp.maximum(graph.degree, 1))
        weights = graph.link_weights() * root[graph.index.rows] * root[graph.index.cols]
        once = graph.propagate(weights, table)
        return (table + once + graph.propagate(weights, once)) / 3

    @jax.jit
    def step(table: jax.Array, state: optax.OptState, key: jax.Array, graph: jf.Graph) -> tuple:
        first, second = jax.random.split(key)
        batch = jax.random.randint(first, (BATCH,), 0, len(users))
        others = jax.random.choice(second, warm, (BATCH,))

        def loss(table: jax.Array) -> jax.Array:
            z = embed(table, graph)
            margins = (z[users[batch]] * (z[items[batch]] - z[others])).sum(axis=1)
            return jax.nn.softplus(-margins).mean() + 1e-3 * (table**2).sum() / len(table)

        change, state = adam.update(jax.grad(loss)(table), state)
        return table + change, state

    first, *keys = jax.random.split(jax.random.key(seed), STEPS + 1)
    table = 0.1 * jax.random.normal(first, (data.graph.num_nodes, WIDTH))
    state = adam.init(table)
    for key in keys:
        table, state = step(table, state, key, data.graph)
    return np.asarray(embed(table, data.graph))


def by_embeddings(data: Data, embeddings: np.ndarray) -> list[Ranked]:
    graph, pairs = data.graph.without_nodes(data.is_validation_item), data.pairs[data.split.test]
    table = jf.evaluate_ranking(embeddings, graph, pairs, k=K, cold=data.is_cold)
    return [Ranked(*row) for row in table.to_numpy()]


def by_words(data: Data) -> list[Ranked]:
    """A user is the sum of their articles' words, and the score a cosine."""
    seen, tested = data.pairs[data.split.train], data.pairs[data.split.test]
    had = scipy.sparse.csr_array((np.ones(len(seen)), seen.T), (data.graph.num_nodes,) * 2)
    is_item, words = np.asarray(data.graph.is_item), data.words.astype(np.float32)
    among = [data.is_cold, ~data.is_cold, is_item] & is_item & ~data.is_validation_item
    lists: list[list[np.ndarray]] = [[], [], []]
    for users in np.array_split(np.flatnonzero(~is_item), 16):
        scores = (words @ (had[users] @ words).astype(np.float32).toarray().T).T
        scores[had[users].nonzero()] = -np.inf
        for found, mask in zip(lists, among, strict=True):
            found.append(np.asarray(jax.lax.top_k(np.where(mask, scores, -np.inf), K)[1]))
    return [
        of_lists(np.concatenate(found), *tested[mask[tested[:, 1]]].T)
        for found, mask in zip(lists, among, strict=True)
    ]


def run(data: Data, embeddings: np.ndarray) -> dict[str, list[Ranked]]:
    stored = np.where(data.is_cold[:, None], np.nan, embeddings)
    model, params = jf.adapters.from_outputs(stored, task="link")
    rows = {"LightGCN": by_embeddings(data, embeddings)}
    for name, labelled in (("with validation pairs", (data.pairs, data.split)), ("without", ())):
        hardened, report = jf.harden(model, params, data.graph, *labelled)
        print(report, file=sys.stderr)
        rows[f"`harden`, {name}"] = by_embeddings(data, model.apply(hardened, data.graph))
    return rows | {"Words alone, without a model": by_words(data)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recommender", description=__doc__)
    add = parser.add_argument
    add("--data-dir", type=Path, required=True, metavar="DIR")
    add("--out", type=Path, default=Path("runs/recommender"), help="keeps the trained embeddings")
    add("--seeds", type=int, default=3)
    add("--update-docs", action="store_true", help="also write the table into docs/")
    arguments, results = parser.parse_args(), []
    arguments.out.mkdir(parents=True, exist_ok=True)
    for seed in range(arguments.seeds):
        data, kept = (
            load(arguments.data_dir / "citeulike_t.npz", seed),
            arguments.out / f"{seed}.npy",
        )
        if not kept.exists():
            np.save(kept, lightgcn(data, seed))
        results.append(run(data, np.load(kept)))
    groups = " / ".join(GROUPS)
    lines = [f"| | NDCG@{K}: {groups} | Recall@{K}: {groups} |", "|---|---|---|"]
    for name in results[0]:
        _, recall, ndcg = np.mean([rows[name] for rows in results], axis=0).T
        cells = (" / ".join(f"{value:.3f}" for value in values) for values in (ndcg, recall))
        lines.append(f"| {name} | {' | '.join(cells)} |")
    print(table := "\n".join(lines))
    if arguments.update_docs:
        update_docs({"recommender": table})


if __name__ == "__main__":
    sys.exit(run_command(main))
