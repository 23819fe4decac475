import pandas as pd
import pytest

from tests.partition.cases import LABELS, PLAIN

IN_PARTS = "each with a part of the graph"


@pytest.mark.slow
def test_a_graph_that_may_not_fit_is_partitioned_with_the_same_results(
    command, tmp_path, monkeypatch
):
    pd.DataFrame({"source": PLAIN.senders, "target": PLAIN.receivers}).to_csv(
        tmp_path / "edges.csv", index=False
    )
    nodes = pd.DataFrame(PLAIN.nodes).add_prefix("x").assign(label=LABELS)
    nodes.to_csv(tmp_path / "nodes.csv", index_label="id")
    flags = "--dataset", tmp_path, "--seeds", 1, "--max-epochs", 10, "--hidden", 8
    flags += "--methods", "auto", "--no-memory-check", "--out"
    status, printed, errors = command(*flags, tmp_path / "whole")
    assert (status, IN_PARTS in printed) == (0, False), errors
    monkeypatch.setattr("jax_filler.training.memory.available_bytes", lambda: 10**5)
    status, printed, errors = command(*flags, tmp_path / "parts")
    assert (status, IN_PARTS in printed) == (0, True), errors
    tables = (pd.read_csv(tmp_path / name / "results.csv") for name in ("whole", "parts"))
    pd.testing.assert_frame_equal(*tables, atol=1e-3)


def test_sampling_is_refused_on_a_partition(command, tiny, tmp_path):
    flags = "--partition", "--batching", "neighbor", "--out", tmp_path
    status, _, errors = command("--dataset", tiny, *flags)
    assert (status, "use --batching full" in errors) == (2, True)
