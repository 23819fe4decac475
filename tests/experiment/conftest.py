import numpy as np
import pytest

from tests import toy


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A graph file of 60 nodes, with PyG's keys and a split."""
    graph, labels, split = toy.problem()
    plain = graph.to_graphs_tuple()
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    masks = dict(zip(("train_mask", "val_mask", "test_mask"), split, strict=True))
    np.savez(path, x=plain.nodes, y=labels, edge_index=[plain.senders, plain.receivers], **masks)
    return path


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its status, output and errors."""
    from jax_filler import run

    def call(*flags):
        with pytest.MonkeyPatch.context() as patch:
            for setup in ("tune_process", "cache_compilations"):
                patch.setattr(f"jax_filler.cli.console.{setup}", lambda: None)
            status = run.main([str(flag) for flag in flags])
        return status, *capsys.readouterr()

    return call
