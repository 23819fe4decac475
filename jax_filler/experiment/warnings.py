"""What a reader of the tables should not overlook."""

from collections.abc import Iterator, Sequence

import numpy as np

from jax_filler.evaluation.scenarios import LEVEL_MEANINGS
from jax_filler.experiment.methods import METHODS
from jax_filler.experiment.results import SeedResult, accuracies, constants
from jax_filler.experiment.settings import Settings
from jax_filler.heads import Metric


def validation_warnings(
    settings: Settings, results: Sequence[SeedResult], metric: Metric
) -> Iterator[str]:
    """One for each repair that loses more to the base than `--tune` would allow."""
    mean = {
        m: np.mean([own.validation[m] for own in results], axis=0) for m in results[0].validation
    }
    for method in (name for name in mean if name != "base" and METHODS[name].repairs):
        losses = metric.points_lost(mean["base"], mean[method])
        if losses.max() > settings.max_loss_points:
            can_tune = METHODS[method].tunes and not settings.tune
            yield (
                f"On validation nodes {method} is {losses.max():.1f}"
                f"{' points below' if metric.is_share else '% worse than'} the base at "
                f"{_at(settings, [settings.levels[losses.argmax()]])}. "
                + ("Try --tune." if can_tune else "The base model may serve you better there.")
            )


def constant_warnings(
    settings: Settings, results: Sequence[SeedResult], metric: Metric
) -> Iterator[str]:
    """One for each model that a constant could take the place of."""
    constant = constants(results, ["all"], 1)
    for method in results[0].test if constant.size else ():
        if alike := [own.one_class[method] for own in results if method in own.one_class]:
            where = _at(settings, sorted({level for levels in alike for level in levels}))
            seeds = f"{len(alike)} of {len(results)} seeds"
            yield f"{method} predicts one class only in {seeds}, at {where}."
        lost = metric.points_lost(
            constant.mean(), accuracies(results, method, scale=1).mean(axis=0)
        )
        if levels := np.compress(lost >= -1e-9, settings.levels).tolist():
            yield f"{method} does no better than a constant at {_at(settings, levels)}."


def _at(settings: Settings, levels: Sequence[float]) -> str:
    return (
        f"{', '.join(f'{100 * level:g}%' for level in levels)} {LEVEL_MEANINGS[settings.scenario]}"
    )
