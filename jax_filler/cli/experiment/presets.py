"""Fills in the settings that the user did not give, from the preset of a protocol.

A *protocol* is a choice of preprocessing, splits and hyperparameters. `filler` follows the FILLER
paper and is the default for a benchmark. `buffer` follows the Aggregation Buffer paper. `deploy` is
the default for the user's own graph.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_filler.cli.experiment.rows import FEATURES_ALONE
from jax_filler.cli.experiment.settings import Settings, flag
from jax_filler.datasets import NAMES, Dataset
from jax_filler.datasets.periods import NODE_TIME
from jax_filler.datasets.protocol import needs_scaling
from jax_filler.errors import InputError, check_choice
from jax_filler.evaluation import LEVELS

# This lies between the sizes of Physics, the FILLER paper's largest small graph, and Flickr.
LARGE_FROM_NODES = 50_000

_CITATION = ("cora", "citeseer", "pubmed")
_CO_PURCHASE = ("photo", "computers")
_CO_AUTHOR = ("cs", "physics")
_LARGE = ("flickr", "arxiv", "reddit")
_PAPER_FANOUT = (15, 10, 5)


class _BufferRow(NamedTuple):
    """The Aggregation Buffer protocol's hyperparameters for one dataset."""

    width: int
    learning_rate: float
    weight_decay: float
    dropout: float
    normalisation: str
    edge_rate: float
    buffer_dropout: float
    balance: float


_BUFFER_ROWS = {
    "cora": _BufferRow(512, 1e-2, 5e-4, 0.5, "symmetric", 0.5, 0.7, 0.5),
    "citeseer": _BufferRow(512, 1e-2, 5e-4, 0.7, "symmetric", 0.2, 0.7, 1.0),
    "pubmed": _BufferRow(512, 1e-2, 5e-4, 0.7, "symmetric", 0.2, 0.0, 0.5),
    "wikics": _BufferRow(512, 1e-2, 5e-4, 0.3, "mean", 0.2, 0.5, 0.5),
    "photo": _BufferRow(512, 1e-2, 5e-4, 0.5, "symmetric", 0.5, 0.0, 1.0),
    "computers": _BufferRow(512, 1e-2, 5e-4, 0.3, "symmetric", 0.5, 0.2, 0.5),
    "cs": _BufferRow(256, 1e-3, 5e-4, 0.2, "symmetric", 0.2, 0.7, 0.1),
    "physics": _BufferRow(64, 1e-3, 5e-5, 0.5, "symmetric", 0.2, 0.7, 1.0),
    "arxiv": _BufferRow(512, 1e-2, 5e-5, 0.5, "mean", 0.5, 0.0, 0.5),
    "actor": _BufferRow(64, 1e-3, 5e-4, 0.7, "symmetric", 0.5, 0.2, 0.5),
    "chameleon": _BufferRow(256, 1e-2, 5e-4, 0.2, "symmetric", 0.7, 0.2, 0.1),
    "squirrel": _BufferRow(256, 1e-2, 5e-4, 0.2, "symmetric", 0.7, 0.0, 0.1),
}


def resolve(given: Mapping[str, Any], dataset: Dataset) -> Settings:
    """Returns the protocol's settings for this dataset, overridden by the `given` ones."""
    if dataset.arrival is not None and given.get("time_column") is None:
        given = {**given, "time_column": NODE_TIME}
    given = {**given, **_implied(Settings(**given), given)}
    chosen = Settings(**given)
    if chosen.preset is not None:
        check_choice("preset", chosen.preset, NAMES)
    # A file that happens to be called cora.npz is still the user's own graph.
    is_benchmark = chosen.dataset.lower() in NAMES and not chosen.edges
    name = chosen.preset or (dataset.name if is_benchmark else "")
    protocol = given.get("protocol", "filler" if name else "deploy")
    model = given.get("model", "sage" if protocol == "deploy" else "gcn")
    is_large = name in _LARGE if name else len(dataset.labels) >= LARGE_FROM_NODES
    depth = len(chosen.hidden) + 1 if "hidden" in given else None

    preset: dict[str, Any] = {
        "protocol": protocol,
        "model": model,
        "methods": ("filler", "filler-local", "auto"),
        "levels": LEVELS[chosen.scenario],
        "split": "own" if dataset.own_splits else "stratified",
        "batching": "neighbor" if name == "reddit" else "full",
    }
    preset |= {"deploy": _deploy, "filler": _filler, "buffer": _buffer}[protocol](
        name, model, is_large
    )
    if protocol == "deploy":
        preset["split"] = "own" if dataset.own_splits else "60-20-20"
        preset["features"] = "standardise" if needs_scaling(dataset) else "none"
    if chosen.scenario == "noise":
        preset["methods"] = ("screen", "auto")
    if model == "sgc":
        preset |= {"dropout": 0.0, "buffer_dropout": 0.0}
    if protocol == "buffer" and model == "gat":
        preset["input_dropout"] = given.get("dropout", preset["dropout"])
    if name == "demo":
        preset["seeds"] = 5
    depth = depth or len(preset.get("hidden", chosen.hidden)) + 1
    preset["fanout"] = (_PAPER_FANOUT + _PAPER_FANOUT[-1:] * depth)[:depth]
    values = preset | dict(given)
    if protocol == "deploy" and FEATURES_ALONE not in values["methods"]:
        values["methods"] += (FEATURES_ALONE,)
    settings = Settings(**values)
    if settings.batching == "neighbor" and len(settings.fanout) != depth:
        raise InputError(f"--fanout needs a number for each of {depth} layers.")
    return settings


def _implied(chosen: Settings, given: Mapping[str, object]) -> dict[str, object]:
    """Returns the settings that follow from the given ones, and raises if they contradict any.

    For example, a time column implies the `new-nodes` scenario and the dataset's own split.
    """
    implied: dict[str, object] = {"dataset": chosen.nodes or chosen.edges} if chosen.edges else {}
    if chosen.wrong_edges != "random":
        if given.get("scenario", "noise") != "noise" or chosen.time_column is not None:
            raise InputError("--wrong-edges goes with --scenario noise, and no split by time.")
        implied["scenario"] = "noise"
    if chosen.time_column is None:
        return implied
    by_time = {"scenario": "new-nodes", "split": "own", "largest_component": False}
    if clashes := [
        flag(name) for name, value in by_time.items() if given.get(name, value) != value
    ]:
        raise InputError(
            f"The time in {chosen.time_column!r} decides which nodes train and which are new. "
            f"Leave out {' and '.join(clashes)}, or put that time in --ignore-columns in place of "
            "--time-column."
        )
    return implied | by_time


def _deploy(name: str, model: str, is_large: bool) -> dict[str, object]:
    """Returns the `deploy` protocol's settings. A large graph gets the FILLER paper's.

    It trains on most of the labels, and so needs less weight decay than the papers with their few.
    """
    return _filler(name, model, is_large) if is_large else {"weight_decay": 1e-4}


def _filler(name: str, model: str, is_large: bool) -> dict[str, object]:
    """Returns the FILLER paper's settings for a dataset, where they differ from the defaults."""
    if is_large:
        return {
            "hidden": (256, 256),
            "learning_rate": 0.003,
            "weight_decay": 0.0,
            "max_epochs": 200,
            "patience": 50,
            "normalisation": "mean",
            "seeds": 5,
        }
    if name in _CITATION:
        return {"largest_component": True, "split": "citation"}
    if name in _CO_AUTHOR:
        return {"largest_component": True, "split": "per-class", "features": "binarise"}
    if name in _CO_PURCHASE:
        for_gin = {"learning_rate": 0.003, "features": "row-normalise"} if model == "gin" else {}
        return {"largest_component": True, "split": "per-class", **for_gin}
    return {}


def _buffer(name: str, model: str, is_large: bool) -> dict[str, object]:
    """Returns the Aggregation Buffer paper's settings for a dataset.

    A dataset that is not in its table gets the hyperparameters of arXiv if large, and else of Cora.
    """
    row = _BUFFER_ROWS.get(name, _BUFFER_ROWS["arxiv" if is_large else "cora"])._asdict()
    preset = {"hidden": (row.pop("width"),), "max_epochs": 10_000, **row}
    preset["methods"] = ("buffer", "auto")
    if name in (*_CITATION, *_CO_PURCHASE, *_CO_AUTHOR, "wikics"):
        preset["split"] = "stratified"
    if name in _CITATION:
        preset["features"] = "row-normalise"
    elif name == "arxiv":
        preset["features"] = "standardise"
    elif name == "actor":
        preset["own_splits"] = 5
    elif name in ("chameleon", "squirrel"):
        preset |= {"skip": model != "sgc", "layer_norm": True}
    return preset
