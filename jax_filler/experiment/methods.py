"""The rows that an experiment can have. A new method is one more line of `METHODS`."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from jax_filler import baselines
from jax_filler.experiment.keys import seed_key
from jax_filler.methods.backfill import factorise_backfill, fit_backfill
from jax_filler.methods.buffer import fit_buffer, train_with_buffer
from jax_filler.methods.filler import factorise_features, fit_filler
from jax_filler.methods.harden import harden
from jax_filler.methods.tuning import tune_filler
from jax_filler.training import train

if TYPE_CHECKING:
    from jax_filler.experiment.group import SeedGroup


class Method(NamedTuple):
    """One row.

    Attributes:
        fit: gives a `Fitted` for each seed of a group.
        repairs: whether it corrects the base model, and so should not do worse than that.
        tunes: whether `--tune` applies.
        two_passes: whether it trains on two graphs at once, which takes more memory.
        compared_with: with this method beside it, both track their robustness.
        needs_classes: whether it only serves one class for each node.
    """

    fit: Callable[["SeedGroup"], Any]
    repairs: bool = False
    tunes: bool = False
    two_passes: bool = False
    compared_with: str | None = None
    needs_classes: bool = False


def _filler(group: "SeedGroup", *, local: bool) -> Any:
    papers = () if local else ("step_size", "iterations", "exponent", "perturbation", "draws")
    options = group.settings_of("ridge", "solver", *papers) | {"local": local}
    if local and group.settings.scenario == "new-nodes":
        options["expect"] = "new-nodes"

    def fit(model: Any, params: Any, graph: Any, trial: Any) -> Any:
        seen, choices = trial.stage.training_graph, {}
        factor = group.execution.factor(factorise_features, seen, solver=options["solver"])
        own: Any = options | {"key": seed_key(trial.seed, "method"), "factor": factor}
        if group.settings.tune:
            own |= group.tuning_options(trial)
            params, tuning = tune_filler(
                model, params, graph, group.setup.labels, trial.split, **own
            )
            report, choices["strength"] = tuning.fit, tuning.strength
        else:
            params, report = fit_filler(model, params, graph, **own)
        if "expect" in options and options["ridge"] is None:
            choices["ridge"] = next(iter(report.layers.values())).ridge
        return params, choices

    return group.solve(fit)


def _backfill(group: "SeedGroup") -> Any:
    def fit(model: Any, params: Any, graph: Any, trial: Any) -> Any:
        factor = group.execution.factor(factorise_backfill, trial.stage.training_graph)
        params, report = fit_backfill(
            model, params, graph, task=group.setup.head.name, factor=factor
        )
        return params, {"ridge": report.ridge}

    return group.solve(fit)


def _auto(group: "SeedGroup") -> Any:
    setup, expect = (
        group.setup,
        "new-nodes" if group.settings.scenario == "new-nodes" else "removal",
    )

    def fit(model: Any, params: Any, graph: Any, trial: Any) -> Any:
        options: Any = group.tuning_options(trial) | {"expect": expect}
        params, report = harden(model, params, graph, setup.labels, trial.split, **options)
        tried = ("filler-local", "backfill")
        choices = {f"{name} strength": report.chosen.get(name, 0.0) for name in tried}
        return params, choices, [list(own) for own in report.by_level.values()]

    return group.solve(fit)


def _buffer(group: "SeedGroup", *, joint: bool) -> Any:
    settings = group.settings
    options: dict[str, Any] = group.settings_of("edge_rate", "balance") | {
        "dropout": settings.buffer_dropout
    }
    if joint:
        return group.train(train_with_buffer, **options)
    options |= {"learning_rate": settings.buffer_learning_rate, "weight_decay": 0.0}
    return group.train(fit_buffer, from_base=True, recipe=settings.buffer_recipe, **options)


def _mlp(group: "SeedGroup", *, taught: bool) -> Any:
    mlp = group.setup.model_of("mlp")  # it has no neighbours to sample
    if not taught:
        return group.train(train, model=mlp, batching=None)
    fits = group.train(baselines.train_glnn, from_base=True, student=mlp, batching=None)
    return [fitted._replace(model=mlp) for fitted in fits]


def _graphpatcher(group: "SeedGroup") -> Any:
    most = min(group.settings.max_epochs, baselines.graphpatcher.fit.PATCHER_OPTIONS["max_epochs"])
    return group.each(baselines.fit_graphpatcher, max_epochs=most)


METHODS = {
    "auto": Method(_auto, repairs=True),
    "backfill": Method(_backfill, repairs=True),
    "filler": Method(partial(_filler, local=False), repairs=True, tunes=True),
    "filler-local": Method(partial(_filler, local=True), repairs=True, tunes=True),
    "buffer": Method(
        partial(_buffer, joint=False), True, two_passes=True, compared_with="dropedge"
    ),
    "buffer-joint": Method(partial(_buffer, joint=True), two_passes=True),
    "mlp": Method(partial(_mlp, taught=False)),
    "glnn": Method(partial(_mlp, taught=True)),
    "dropedge": Method(lambda g: g.best_rate(baselines.train_dropedge), compared_with="buffer"),
    "dropnode": Method(lambda g: g.best_rate(baselines.train_dropnode)),
    "dropmessage": Method(lambda g: g.best_rate(baselines.train_dropmessage)),
    "tuneup": Method(lambda g: g.best_rate(baselines.train_tuneup, True), needs_classes=True),
    "graphpatcher": Method(_graphpatcher, needs_classes=True),
}
