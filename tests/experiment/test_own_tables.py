"""Both commands on tables with their own names, and a split by time."""

import jax
import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import predict as predict_command
from jax_filler.cli.experiment.presets import resolve
from jax_filler.cli.experiment.setup import Setup
from jax_filler.core import predict

RNG = np.random.default_rng(0)
NODES = pd.DataFrame(
    {
        "account": range(60),
        "kind": RNG.choice(["a", "b"], 60),
        "year": 2015 + np.arange(60) // 6,
        "amount": RNG.lognormal(8, 1, 60),
        "plan": RNG.choice(["free", "paid"], 60),
    }
)
EDGES = pd.DataFrame(RNG.integers(60, size=(200, 3)), columns=["fee", "payer", "payee"])
NAMES = {"id": "account", "label": "kind", "source": "payer", "target": "payee"}
FLAGS = [word for role, name in NAMES.items() for word in (f"--{role}-column", name)]
QUICK = ["--hidden", 8, "--max-epochs", 6, "--seeds", 1, "--devices", 1, "--levels", "0"]


def with_another_future(since):
    nodes, edges, late = NODES.copy(), EDGES.copy(), NODES.year >= since
    nodes.loc[late, ["amount", "plan", "kind"]] = [1e5, "new", "a"]
    nodes.loc[59, "amount"] = np.nan
    edges.loc[late[edges.payer].to_numpy(), "payee"] = 3
    return nodes, edges


@pytest.mark.slow
def test_changing_future_nodes_changes_nothing_that_was_trained(command, tmp_path):
    saved = []
    for name, (nodes, edges) in {"a": (NODES, EDGES), "b": with_another_future(2023)}.items():
        nodes.to_parquet(node_file := tmp_path / f"{name}.parquet")
        edges.to_csv(edge_file := tmp_path / f"{name}.csv", index=False)
        status, out, _ = command(
            *("--nodes", node_file, "--edges", edge_file, *FLAGS, *QUICK, "--out", tmp_path / name),
            *("--time-column", "year", "--features", "standardise", "--methods", "backfill"),
        )
        assert status == 0
        assert "Read 1 column as 2 one-hot categories: 'plan'" in out
        saved.append(jf.load(tmp_path / name / "models" / "0-backfill.safetensors"))
    first, second = saved
    assert (first.columns, first.preprocessing) == (second.columns, second.preprocessing)
    jax.tree.map(np.testing.assert_array_equal, first.params, second.params)

    advice = ["--model", str(tmp_path / "b" / "models" / "0-backfill.safetensors")]
    advice += ["--nodes", str(node_file), "--edges", str(edge_file)]
    nodes.iloc[::-1, ::-1].drop(columns="kind").to_parquet(node_file)
    predict_command.main([*advice, "--out", str(tmp_path / "p.csv"), "--write", "probabilities"])
    data = jf.datasets.from_tables(nodes, edges, columns=second.columns, require_labels=False)
    graph = jf.prepare(data.graph._replace(nodes=second.preprocessing(data.graph.nodes)))
    shares = jax.nn.softmax(predict(second.model, jf.load(advice[1]).params, graph))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "p.csv").iloc[:, 1:], shares, atol=1e-5)


def test_a_new_node_is_scored_without_those_that_came_later():
    outputs = []
    for tables in ((NODES, EDGES), with_another_future(2024)):
        data = jf.datasets.from_tables(*tables, **NAMES, time="year")
        setup = Setup(resolve({"time_column": "year"}, data), data)
        graph = setup.trial(0).stage.graph_at(0.0)
        outputs.append(predict(setup.model, setup.model.init(jax.random.key(0), graph), graph))
    np.testing.assert_allclose(outputs[0][:54], outputs[1][:54], atol=1e-6)
    assert not np.allclose(outputs[0][54:], outputs[1][54:])
    assert graph.degree[48:54].min() > 0


def test_scales_do_not_know_of_randomly_drawn_new_nodes():
    data = jf.datasets.from_tables(NODES, EDGES, **NAMES)
    trial = Setup(resolve({"scenario": "new-nodes"}, data), data).trial(0)
    seen = ~trial.stage.scored
    amounts, found = NODES.amount[seen], trial.transform(data.graph.nodes)[seen]
    np.testing.assert_allclose(
        found[:, 1], (amounts - amounts.mean()) / amounts.std(ddof=0), atol=1e-5
    )
    np.testing.assert_array_equal(found[:, 2], NODES.plan[seen] == "free")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--time-column", "year", "--scenario", "noise"], "Leave out --scenario"),
        (["--time-column", "year", "--task", "link"], "needs a task with labels"),
        (["--dataset", "cora"], "either --dataset, or --nodes and --edges"),
    ],
)
def test_flags_that_clash(command, tmp_path, flags, message):
    NODES.to_csv(tmp_path / "n.csv")
    EDGES.to_csv(tmp_path / "e.csv")
    files = "--nodes", tmp_path / "n.csv", "--edges", tmp_path / "e.csv", "--out", tmp_path / "out"
    status, _, error = command(*files, *FLAGS, *flags)
    assert (status, message in error) == (2, True)
