"""Which of an experiment's models to deploy, and how."""

import shlex
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax_filler.experiment.folder import ResultFolder
from jax_filler.experiment.reading import data_flags
from jax_filler.experiment.results import SeedResult
from jax_filler.experiment.settings import Settings
from jax_filler.heads import Metric


def deployment_advice(
    settings: Settings,
    results: Sequence[SeedResult],
    metric: Metric,
    folder: ResultFolder,
    data_dir: Path | None,
) -> str:
    """`auto`'s model, or else that of the best row on validation nodes. Test nodes have no say."""

    def merit(method: str) -> float:
        return metric.sign * np.mean([result.validation[method] for result in results])

    # GraphPatcher's file has no architecture, so `predict` cannot run it.
    rows = [method for method in results[0].validation if method != "graphpatcher"]
    method = "auto" if "auto" in rows else max(rows, key=merit)
    path = folder.model_path(results[0].seed, method)
    words = ["--model", path, *(["--data-dir", data_dir] * bool(data_dir))]
    return (
        f"The model to deploy is {path}. To predict with it:\n"
        f"python -m jax_filler.predict {shlex.join(map(str, words))} {data_flags(settings)}"
    )
