import shlex

import numpy as np
import pandas as pd
import pytest

import jax_filler as jf
from jax_filler.cli import predict
from jax_filler.datasets import matrices

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scenario", ["removal", "new-nodes"])
def test_from_two_tables_with_sparse_words_to_proposals(command, tmp_path, monkeypatch, scenario):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(matrices, "ALWAYS_DENSE", 100)
    rng = np.random.default_rng(0)
    titles = [" ".join(f"w{i % 4}x{k}" for k in rng.integers(20, size=4)) for i in range(200)]
    items = pd.DataFrame(
        {"movieId": range(200), "title": titles, "year": 1990 + np.arange(200) % 30}
    )
    users = rng.integers(80, size=1500)
    seen = pd.DataFrame({"userId": users, "movieId": 4 * rng.integers(48, size=1500) + users % 4})
    items.to_csv("movies.csv", index=False)
    seen.to_csv("seen.csv", index=False)
    flags = "--seeds 1 --hidden 32 --max-epochs 200 --methods backfill --levels 0,1 --out o"
    files = ["--items", "movies.csv", "--edges", "seen.csv"]
    status, out, error = command(*files, *flags.split(), "--scenario", scenario)
    assert status == 0, error
    assert shlex.split(out.splitlines()[-1])[5:] == files

    model = ["--model", "o/models/0-backfill.safetensors", *files]
    predict.main([*model, "--write", "embeddings"])
    written = pd.read_csv("predictions.csv", index_col=["kind", "id"])
    assert list(written.index) == [("user", u) for u in range(80)] + [
        ("item", i) for i in range(200)
    ]
    cold = written.loc["user"].to_numpy() @ written.loc["item"].to_numpy()[192:].T
    assert (cold.argmax(axis=1) % 4 == np.arange(80) % 4).mean() > 0.8

    predict.main([*model, "--ids", "item:5,user:5", "150", "--top-k", "1"])
    links = pd.read_csv("predictions.csv")
    assert links[["kind", "id"]].values.tolist() == [["item", 5], ["user", 5], ["item", 150]]
    with pytest.raises(jf.InputError, match="user:5 or item:5"):
        predict.main([*model, "--ids", "5"])
