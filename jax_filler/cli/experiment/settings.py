"""Declares every setting that affects an experiment's results.

Each field of `Settings` is a flag of `python -m jax_filler.run`, and carries that flag's help text
and check. `flags` builds the parser from the fields, and the manifest records their values.
"""

import dataclasses
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from jax_filler import datasets
from jax_filler.cli.experiment.rows import METHODS
from jax_filler.datasets.schema import OPTIONS
from jax_filler.datasets.transform import FEATURE_TRANSFORMS
from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.evaluation import LEVELS
from jax_filler.evaluation.scenarios import WRONG_EDGES
from jax_filler.heads import HEADS, metrics
from jax_filler.methods.filler.factors import SOLVERS
from jax_filler.models.architectures import ARCHITECTURES, NORMALISATIONS
from jax_filler.models.base import ACTIVATIONS, DTYPES

PROTOCOLS = ("deploy", "filler", "buffer")
MODELS = ("gcn", "sage", "sgc", "gat", "gin")
FILE_FIELDS = ("nodes", "users", "items", "edges")
SOURCE_FIELDS = ("dataset", *FILE_FIELDS)
SPLITS = ("own", "60-20-20", "citation", "per-class", "stratified")

Check = Callable[[str, Any], None]


def _not_negative(name: str, value: float) -> None:
    check_positive(name, value, or_zero=True)


def _dropout_rate(name: str, value: float) -> None:
    check_rate(name, value, below_one=True)


def _positive_rate(name: str, value: float) -> None:
    check_rate(name, value)
    check_positive(name, value)


def _architecture(name: str, value: str) -> None:
    """Checks the name against the table as it is now, which a user's script may have added to."""
    check_choice(f"value for {name}:", value, [kind for kind in ARCHITECTURES if kind != "mlp"])


def _setting(
    section: str, text: str, check: Check | Collection[str] | None, default: object
) -> Any:
    """Declares a field of `Settings`, with its `section` and its `text` in `--help`.

    `check` is a function that raises for a bad value, or the collection of allowed values. If the
    value is a tuple, each element is checked.
    """
    return dataclasses.field(
        default=default, metadata={"section": section, "help": text, "check": check}
    )


_WHAT, _DATA, _MODEL, _TRAINING = "experiment", "data", "model", "training"
_FILLER, _PAPER = "filler and filler-local", "filler, the paper's version"
_BUFFER, _TABLES = "buffer and baselines", "your own tables"


# The schema's options are settings too, under the names of their flags.
_READING = {option.metadata["flag"][2:].replace("-", "_"): option for option in OPTIONS}
_ReadingFlags: Any = dataclasses.make_dataclass(
    "_ReadingFlags",
    [
        (name, option.type, _setting(_TABLES, option.metadata["help"], None, option.default))
        for name, option in _READING.items()
    ],
    frozen=True,
)


@dataclasses.dataclass(frozen=True)
class Settings(_ReadingFlags):
    """The settings of one experiment, which are checked when it is constructed.

    The defaults are the FILLER paper's for small graphs. `presets.resolve` replaces them with those
    of the protocol and dataset at hand.
    """

    dataset: str = _setting(_WHAT, "a dataset's name, or the path of your own graph", None, "demo")
    preset: str | None = _setting(
        _WHAT, "use the settings of this benchmark for your own file", None, None
    )
    protocol: str = _setting(
        _WHAT,
        "the preprocessing, splits and settings: those that suit your own graph (the default "
        "for one), or a paper's. Choices",
        PROTOCOLS,
        "filler",
    )
    model: str = _setting(
        _WHAT,
        f"the kind of network to train: {', '.join(MODELS)}, or one that you registered",
        _architecture,
        "gcn",
    )
    methods: tuple[str, ...] = _setting(
        _WHAT,
        "what to compare with the plain model; by default the protocol's methods and auto",
        METHODS,
        ("filler", "filler-local"),
    )
    scenario: str = _setting(
        _WHAT, "how the graph changes after training", tuple(LEVELS), "removal"
    )
    wrong_edges: str = _setting(
        _WHAT,
        "those of --scenario noise: between any two nodes, from a few hubs, or aimed at the test "
        "nodes from nodes of another predicted class. Choices",
        WRONG_EDGES,
        "random",
    )
    levels: tuple[float, ...] = _setting(
        _WHAT, "how much the graph changes, each from 0 to 1", check_rate, LEVELS["removal"]
    )
    seeds: int = _setting(_WHAT, "how many runs, with seeds from 0", check_positive, 10)
    task: str | None = _setting(
        _WHAT, "what to predict, if the labels leave doubt", tuple(HEADS), None
    )
    metric: str | None = _setting(
        _WHAT,
        f"the score by which to stop, tune and report: {', '.join(metrics.NAMES)}",
        None,
        None,
    )

    nodes: str | None = _setting(
        _TABLES, "a CSV, TSV, Parquet or .xlsx file with a row for each node", None, None
    )
    edges: str | None = _setting(_TABLES, "such a file with a row for each edge", None, None)
    users: str | None = _setting(
        _TABLES, "in place of --nodes, for links: such a file with a row for each user", None, None
    )
    items: str | None = _setting(
        _TABLES, "one for the items; of the two, one may be left out", None, None
    )

    features: str = _setting(_DATA, "how to rescale the features", FEATURE_TRANSFORMS, "none")
    largest_component: bool = _setting(
        _DATA, "keep only the largest connected part of the graph", None, False
    )
    split: str = _setting(
        _DATA,
        "which nodes train, validate and test. own is the dataset's split; 60-20-20 takes those "
        "percentages of each class, and stratified 10, 10 and 80; citation takes 20 per class, 500 "
        "and 1,000; per-class takes 20 per class, 30 per class and the rest. Choices",
        SPLITS,
        "stratified",
    )
    own_splits: int | None = _setting(
        _DATA, "use only the first N of the dataset's own splits", check_positive, None
    )

    hidden: tuple[int, ...] = _setting(_MODEL, "the hidden layers' widths", check_positive, (64,))
    activation: str = _setting(
        _MODEL, "the function applied after each hidden layer", tuple(ACTIVATIONS), "relu"
    )
    dropout: float = _setting(
        _MODEL, "the share of hidden values dropped in training", _dropout_rate, 0.5
    )
    input_dropout: float = _setting(
        _MODEL, "the share of feature values dropped in training", _dropout_rate, 0.0
    )
    normalisation: str = _setting(
        _MODEL, "how the gcn and sgc models weigh a node's neighbours", NORMALISATIONS, "symmetric"
    )
    skip: bool = _setting(_MODEL, "add a linear shortcut around each layer", None, False)
    layer_norm: bool = _setting(
        _MODEL, "normalise each node's values before each activation", None, False
    )
    heads: int = _setting(
        _MODEL, "attention heads in each hidden layer of the gat model", check_positive, 8
    )
    output_heads: int = _setting(
        _MODEL, "attention heads in the last layer of the gat model", check_positive, 1
    )
    attention_dropout: float = _setting(
        _MODEL, "the share of attention weights that the gat model drops", _dropout_rate, 0.3
    )
    dtype: str = _setting(_MODEL, "the number type used in matrix products", DTYPES, "float32")

    learning_rate: float = _setting(
        _TRAINING, "the size of the optimiser's steps", check_positive, 0.01
    )
    weight_decay: float = _setting(
        _TRAINING, "how strongly weights are pulled towards zero", _not_negative, 1e-3
    )
    class_weights: str | None = _setting(
        _TRAINING,
        "how much each class counts in the loss: balanced, or a number for each",
        None,
        None,
    )
    max_epochs: int = _setting(
        _TRAINING, "the most epochs that any training may take", check_positive, 1000
    )
    patience: int = _setting(
        _TRAINING, "stop after this many epochs without improvement", check_positive, 100
    )
    batching: str = _setting(
        _TRAINING,
        "train on the whole graph, or on sampled neighbourhoods",
        ("full", "neighbor"),
        "full",
    )
    fanout: tuple[int, ...] = _setting(
        _TRAINING, "how many neighbours to sample at each layer", check_positive, (15, 10)
    )
    batch_size: int = _setting(
        _TRAINING, "how many nodes a sampled batch has", check_positive, 1024
    )

    step_size: float = _setting(
        _PAPER, "how far each iteration of the fit moves the correction", check_positive, 0.2
    )
    iterations: int = _setting(_PAPER, "how many iterations the fit takes", check_positive, 5)
    exponent: float = _setting(
        _PAPER,
        "how fast the correction fades as a graph gains edges; 0 keeps it constant",
        _not_negative,
        1.0,
    )
    ridge: float | None = _setting(
        _FILLER,
        "how strongly the fit is regularised, relative to the size of its inputs",
        _not_negative,
        None,
    )
    solver: str = _setting(
        _FILLER, "how to solve the fit's least-squares problems", SOLVERS, "auto"
    )
    perturbation: float = _setting(
        _PAPER, "the share of edges that the fit removes", _positive_rate, 1.0
    )
    draws: int = _setting(
        _PAPER,
        "how many random removals to average if --perturbation is below 1",
        check_positive,
        10,
    )
    tune: bool = _setting(
        _FILLER, "pick the correction's strength on validation nodes", None, False
    )
    max_loss_points: float = _setting(
        _FILLER,
        "how many points auto and --tune may lose on the unchanged graph",
        _not_negative,
        0.5,
    )

    edge_rate: float = _setting(
        _BUFFER, "the share of edges dropped while the buffer trains", check_rate, 0.5
    )
    buffer_dropout: float = _setting(
        _BUFFER, "the share of hidden values dropped while the buffer trains", _dropout_rate, 0.5
    )
    balance: float = _setting(
        _BUFFER, "how much the buffer's loss weighs robustness against fit", _not_negative, 0.5
    )
    buffer_learning_rate: float = _setting(
        _BUFFER, "the size of the optimiser's steps for the buffer", check_positive, 0.01
    )
    buffer_recipe: str | None = _setting(
        _BUFFER, "train the buffer as its authors' code does", ("authors",), None
    )
    baseline_rates: tuple[float, ...] = _setting(
        _BUFFER,
        "the drop rates from which each baseline picks on validation nodes",
        _dropout_rate,
        (0.25, 0.5, 0.75),
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, check = getattr(self, field.name), field.metadata["check"]
            if value is None or check is None:
                continue
            for element in value if isinstance(value, tuple) else (value,):
                if callable(check):
                    check(flag(field.name), element)
                else:
                    check_choice(f"value for {flag(field.name)}:", element, check)
        for name in ("levels", "baseline_rates"):
            if not getattr(self, name):
                raise InputError(f"{flag(name)} needs at least one value.")


# The settings that only some methods read, and on which the base model does not depend.
METHOD_FIELDS = frozenset(
    field.name
    for field in dataclasses.fields(Settings)
    if field.metadata["section"] in (_FILLER, _PAPER, _BUFFER)
)


def flag(name: str) -> str:
    """Returns the command-line flag of a setting, such as `--max-epochs` for `max_epochs`."""
    return "--" + name.replace("_", "-")


def load_dataset(settings: Settings, data_dir: Path | None) -> datasets.Dataset:
    """Reads the tables if any are named, and otherwise `settings.dataset`.

    `data_dir` is searched for a benchmark before it is downloaded.
    """
    options = {option.name: getattr(settings, name) for name, option in _READING.items()}
    options["task"] = settings.task
    tables = {name: getattr(settings, name) for name in FILE_FIELDS}
    if not any(tables.values()):
        return datasets.load(settings.dataset, data_dir=data_dir, **options)
    if settings.dataset not in (Settings.dataset, settings.nodes or settings.edges):
        raise InputError("Give either --dataset, or --nodes and --edges.")
    return datasets.from_tables(**tables, **options)
