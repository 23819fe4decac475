import numpy as np

from jax_filler.cli.experiment.results import SeedResult
from jax_filler.cli.experiment.settings import Settings
from jax_filler.cli.experiment.tables import format_results
from jax_filler.evaluation import GROUPS


def test_wide_cells_and_many_levels_fit_80_columns_and_lose_no_cell():
    levels = tuple(np.linspace(0, 1, 11).tolist())
    results = [
        SeedResult(
            seed=seed,
            test={
                method: dict.fromkeys(GROUPS, [accuracy] * len(levels))
                for method, accuracy in {"base": 0.9, "graphpatcher": 0.5 + seed / 1e5}.items()
            },
            validation={},
            choices={},
            terms={},
        )
        for seed in range(3)
    ]
    text = format_results(Settings(protocol="buffer", levels=levels), results)
    assert max(map(len, text.splitlines())) <= 80
    assert text.count("-40.0 (<.001)") == len(levels) + len(GROUPS)
