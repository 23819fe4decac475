"""The pure functions' speed, and the accuracy and memory of fits on streams.

    python -m benchmarks.transforms {streams,union,memory,scan}

The first three read `citation/` in the folder that `JAX_FILLER_DATA` names: `acmv9.npz`,
`citationv1.npz` and `dblpv7.npz`. `scan` takes Cora and Photo.
"""

import argparse
import functools
import os
import resource
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jraph
import numpy as np
import optax
import scipy.sparse

import jax_filler as jf
from jax_filler.graph.partitioning.cutting import choose_owners

KEY, MODEL = jax.random.key(0), jf.models.SAGE((64,), 5)
SOURCES, TARGET, CLUSTERS = ("acmv9", "citationv1"), "dblpv7", 8
LEVELS, STEPS, ROUNDS = (0, 0.5, 1), 100, 5
EPOCHS = {"max_epochs": 10, "patience": 3}


def markdown(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def citation(name: str) -> tuple[jraph.GraphsTuple, np.ndarray, jf.Split]:
    """One graph, with SciPy features and both directions of each edge."""
    file = np.load(Path(os.environ["JAX_FILLER_DATA"], "citation", f"{name}.npz"))
    features, (one, other) = scipy.sparse.csr_array(file["x"], dtype="f"), file["edge_index"]
    sizes = np.array([features.shape[0]]), np.array([2 * len(one)])
    graph = jraph.GraphsTuple(features, None, np.r_[one, other], np.r_[other, one], None, *sizes)
    return graph, file["y"], jf.Split(*(file[f"{n}_mask"] for n in ("train", "val", "test")))


def clusters() -> list[tuple[jraph.GraphsTuple, np.ndarray, jf.Split]]:
    """The source graphs, each cut by METIS. The edges between two clusters are left out."""
    found = []
    for graph, labels, split in map(citation, SOURCES):
        owners = choose_owners(jax.device_get(jf.prepare(graph).index), CLUSTERS)
        for kept in owners == np.arange(CLUSTERS)[:, None]:
            inside, places = kept[graph.senders] & kept[graph.receivers], kept.cumsum() - 1
            ends = places[graph.receivers[inside]], places[graph.senders[inside]]
            sizes = np.array([kept.sum()]), np.array([inside.sum()])
            cluster = jraph.GraphsTuple(graph.nodes[kept], None, *ends, None, *sizes)
            found.append((cluster, labels[kept], jf.Split(*(mask[kept] for mask in split))))
    return found


def padded(parts: list[tuple], repeats: int = 1) -> Iterator[tuple]:
    """Makes each batch afresh, dense and padded to one shape, as a jraph data loader does."""
    nodes, edges = (max(int(getattr(p[0], n)[0]) for p in parts) + 1 for n in ("n_node", "n_edge"))
    for graph, labels, split in parts * repeats:
        batch = jraph.pad_with_graphs(graph._replace(nodes=graph.nodes.toarray()), nodes, edges)
        labels, *masks = (np.pad(rows, (0, nodes - len(rows))) for rows in (labels, *split))
        yield batch, labels, jf.Split(*masks)


@functools.cache
def stream_and_union() -> tuple[list[tuple], jf.Graph]:
    parts = clusters()
    union = jraph.batch_np([graph._replace(nodes=None) for graph, *_ in parts])
    union = union._replace(nodes=scipy.sparse.vstack([graph.nodes for graph, *_ in parts]))
    return [(jf.prepare(batch), *rest) for batch, *rest in padded(parts)], jf.prepare(union)


@functools.cache
def trained() -> dict:
    return jf.train(MODEL, stream_and_union()[0], key=KEY, **EPOCHS)[0]


def step_in_turn(params: dict, stream: list[tuple], union: jf.Graph) -> dict:
    step = jax.jit(functools.partial(jf.filler_step, MODEL))
    return functools.reduce(step, (graph for graph, *_ in stream), params)


def filled(params: dict, data: object, **options: object) -> dict:
    return jf.fit_filler(MODEL, params, data, measure=False, **options)[0]


FITS: dict[str, Callable[..., dict]] = {
    "The model, trained on the stream": lambda params, stream, union: params,
    "`fit_filler` on the stream": lambda params, stream, union: filled(params, stream),
    "`fit_filler` on the union": lambda params, stream, union: filled(params, union),
    "`filler_step` on each batch in turn": step_in_turn,
    "`filler-local` for new nodes, on the stream": lambda params, stream, union: filled(
        params, stream, local=True, expect="new-nodes"
    ),
    "`fit_buffer` on the stream": lambda params, stream, union: jf.fit_buffer(
        MODEL, params, stream, key=KEY, **EPOCHS
    )[0],
    "`harden` on the stream": lambda params, stream, union: jf.harden(MODEL, params, stream)[0],
}


def accuracies(name: str) -> list[str]:
    """One fit's row: its accuracy on all nodes of the target, at each level."""
    params, (target, labels, _) = FITS[name](trained(), *stream_and_union()), citation(TARGET)
    logits = (MODEL.apply(params, jf.drop_edges(target, level, key=KEY)) for level in LEVELS)
    return [name, *(f"{100 * np.mean(np.argmax(z, axis=1) == labels):.1f}" for z in logits)]


def streams() -> dict[str, str]:
    header = ["Accuracy (%)", "All edges", "Half", "None"]
    return {"streams": markdown(header, list(map(accuracies, FITS)))}


def union() -> dict[str, str]:
    """The relative distance of each layer's kernel from the union's, after one iteration."""
    stream, whole = stream_and_union()

    def kernels(data: object) -> list[np.ndarray]:
        fillers = jf.corrections_of(filled(trained(), data, iterations=1), "filler")
        return [np.asarray(arrays["kernel"]) for arrays in fillers.values()]

    streamed, rows = kernels(stream), []
    for name, data in {"As a stream of one batch": [whole], "As one graph": whole}.items():
        pairs = zip(streamed, kernels(data), strict=True)
        rows.append([name, *(f"{np.linalg.norm(a - b) / np.linalg.norm(b):.0e}" for a, b in pairs)])
    return {"streams-union": markdown(["The union", "First layer", "Second layer"], rows)}


def peak(call: str, repeats: int) -> None:
    """Prints the peak memory of one call, in a process of its own."""
    stream = functools.partial(padded, clusters(), repeats)
    params = MODEL.init(KEY, next(stream())[0])
    if call == "fit_filler":
        jf.fit_filler(MODEL, params, stream, iterations=1, measure=False)
    elif call == "train":
        jf.train(MODEL, stream, key=KEY, max_epochs=1)
    else:
        jf.harden(MODEL, params, stream)
    unit = 1 if sys.platform == "darwin" else 1024
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9)


def memory() -> dict[str, str]:
    """FILLER keeps no sample, so only the other two also run on a stream far longer than one."""
    rows, repeats = [], {"fit_filler": (1, 10), "train": (1, 10, 30), "harden": (1, 10, 30)}
    for call, counts in repeats.items():
        code = (f"from benchmarks.transforms import peak; peak({call!r}, {n})" for n in counts)
        peaks = [float(subprocess.check_output([sys.executable, "-c", line])) for line in code]
        cells = [*(f"{gigabytes:.2f}" for gigabytes in peaks), ""][:3]
        rows.append([f"`{call}`", *cells, f"{peaks[1] / peaks[0]:.2f}"])
    header = ["Peak of the process: GB", "16 batches", "160", "480", "160 over 16 (target 1.2)"]
    return {"streams-memory": markdown(header, rows)}


def users_scan(model: jf.models.GCN) -> Callable[..., object]:
    """The buffer's training as a user writes it, with nothing hoisted by hand."""
    buffer, optimizer = jf.buffer(model), optax.adam(0.01)

    @jax.jit
    def run(params: dict, graph: jf.Graph, mask: jax.Array, keys: jax.Array) -> object:
        def step(carry: tuple, key: jax.Array) -> tuple:
            weights, state = carry
            gradient = jax.grad(buffer.loss)(weights, params, graph, mask, key=key)
            updates, state = optimizer.update(gradient, state)
            return (optax.apply_updates(weights, updates), state), None

        weights = buffer.init(params, graph)
        return jax.lax.scan(step, (weights, optimizer.init(weights)), keys)[0][0]

    return run


def scan() -> dict[str, str]:
    """Times a step as the difference of a long and a short run, in interleaved rounds."""
    rows = []
    for name, width in (("cora", 512), ("photo", 64)):
        data = jf.datasets.load(name)
        graph, model = jf.prepare(data.graph), jf.models.GCN((width,), data.num_classes)
        problem = graph, data.labels, jf.datasets.stratified_split(data.labels, 0)
        params, _ = jf.train(model, *problem, key=KEY, max_epochs=10)
        fit = functools.partial(jf.fit_buffer, model, params, *problem, key=KEY, patience=None)
        own = functools.partial(users_scan(model), params, graph, problem[2].train)
        runs = [
            run
            for n in (10, 10 + STEPS)
            for run in (
                functools.partial(fit, max_epochs=n),
                functools.partial(own, jax.random.split(KEY, n)),
            )
        ]
        seconds = np.zeros((1 + ROUNDS, len(runs)))
        for round_, place in np.ndindex(seconds.shape):  # the first round compiles
            began = time.process_time()
            jax.block_until_ready(runs[place]())
            seconds[round_, place] = time.process_time() - began
        short, long = np.median(seconds[1:], axis=0).reshape(2, 2)
        ours, theirs = 1000 * (long - short) / STEPS
        title = f"{name.title()}, GCN of width {width}"
        rows.append([title, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"])
    header = ["Processor time of a step", "`fit_buffer`: ms", "Your scan: ms", "Ratio (target 1.2)"]
    return {"buffer-scan": markdown(header, rows)}


def main() -> None:
    measures = {"streams": streams, "union": union, "memory": memory, "scan": scan}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=measures)
    options = parser.parse_args()
    tables = measures[options.table]()
    print(*tables.values(), sep="\n\n")


if __name__ == "__main__":
    main()
