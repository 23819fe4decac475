"""Everything that decides an experiment's results. Each field is a flag of the command."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from jax_filler.datasets.preprocessing import FEATURE_TRANSFORMS
from jax_filler.errors import InputError, check_choice, check_positive, check_rate
from jax_filler.evaluation import LEVELS
from jax_filler.experiment import methods
from jax_filler.heads import HEADS, metrics
from jax_filler.methods.filler.factors import SOLVERS
from jax_filler.models.architectures import NORMALISATIONS
from jax_filler.models.base import ACTIVATIONS, DTYPES

PROTOCOLS = ("filler", "buffer")
MODELS = ("gcn", "sage", "sgc", "gat", "gin")
METHODS = tuple(methods.METHODS)
# Where these have their defaults, an experiment is one that the first version could run.
LATER_FIELDS = ("task", "metric", "weight_column", "directed", "class_weights")
SPLITS = ("own", "citation", "per-class", "stratified")

Check = Callable[[str, Any], None]


def _not_negative(name: str, value: float) -> None:
    check_positive(name, value, or_zero=True)


def _dropout_rate(name: str, value: float) -> None:
    check_rate(name, value, below_one=True)


def _positive_rate(name: str, value: float) -> None:
    check_rate(name, value)
    check_positive(name, value)


def _setting(section: str, text: str, check: Check | Collection[str] | None, default: Any) -> Any:
    """`check` is a function, or the choices. For a tuple it applies to each element."""
    return dataclasses.field(
        default=default, metadata={"section": section, "help": text, "check": check}
    )


_WHAT, _DATA, _MODEL, _TRAINING = "experiment", "data", "model", "training"
_FILLER, _PAPER = "filler and filler-local", "filler, the paper's version"
_BUFFER = "buffer and baselines"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The defaults are the FILLER paper's for small graphs; `presets.resolve` fills in the rest."""

    dataset: str = _setting(_WHAT, "a dataset's name, or the path of your own graph", None, "demo")
    preset: str | None = _setting(_WHAT, "treat the file as this dataset", None, None)
    protocol: str = _setting(_WHAT, "whose preprocessing, splits and settings", PROTOCOLS, "filler")
    model: str = _setting(_WHAT, "the architecture", MODELS, "gcn")
    methods: tuple[str, ...] = _setting(
        _WHAT,
        "the rows beside base; by default the protocol's, and auto",
        METHODS,
        ("filler", "filler-local"),
    )
    scenario: str = _setting(_WHAT, "how the graph shifts", tuple(LEVELS), "removal")
    levels: tuple[float, ...] = _setting(
        _WHAT, "of the shift, from 0 to 1", check_rate, LEVELS["removal"]
    )
    seeds: int = _setting(_WHAT, "how many runs, with seeds from 0", check_positive, 10)
    task: str | None = _setting(
        _WHAT, "what to predict, if the labels leave doubt", tuple(HEADS), None
    )
    metric: str | None = _setting(
        _WHAT, f"what to stop, tune and score by: {', '.join(metrics.NAMES)}", None, None
    )

    weight_column: str | None = _setting(
        _DATA, "use this column or array as the edges' weights", None, None
    )
    directed: bool = _setting(_DATA, "keep the edges' directions", None, False)
    features: str = _setting(_DATA, "the features' preprocessing", FEATURE_TRANSFORMS, "none")
    largest_component: bool = _setting(_DATA, "keep only the largest component", None, False)
    split: str = _setting(
        _DATA,
        "the dataset's own; 20 per class, 500 and 1,000; 20 and 30 per class; or 10/10/80%",
        SPLITS,
        "stratified",
    )
    own_splits: int | None = _setting(
        _DATA, "use only the first N of its own", check_positive, None
    )

    hidden: tuple[int, ...] = _setting(_MODEL, "the hidden layers' widths", check_positive, (64,))
    activation: str = _setting(_MODEL, "after each hidden layer", tuple(ACTIVATIONS), "relu")
    dropout: float = _setting(_MODEL, "on hidden activations", _dropout_rate, 0.5)
    input_dropout: float = _setting(_MODEL, "on the features", _dropout_rate, 0.0)
    normalisation: str = _setting(_MODEL, "of GCN and SGC", NORMALISATIONS, "symmetric")
    skip: bool = _setting(_MODEL, "add a linear skip to each layer", None, False)
    layer_norm: bool = _setting(_MODEL, "normalise before each activation", None, False)
    heads: int = _setting(_MODEL, "of GAT's hidden layers", check_positive, 8)
    output_heads: int = _setting(_MODEL, "of GAT's last layer", check_positive, 1)
    attention_dropout: float = _setting(_MODEL, "GAT's", _dropout_rate, 0.3)
    dtype: str = _setting(_MODEL, "of the products' factors", DTYPES, "float32")

    learning_rate: float = _setting(_TRAINING, "Adam's", check_positive, 0.01)
    weight_decay: float = _setting(_TRAINING, "an L2 term in the gradient", _not_negative, 1e-3)
    class_weights: str | None = _setting(
        _TRAINING, "balanced, or a number for each class", None, None
    )
    max_epochs: int = _setting(_TRAINING, "for everything that trains", check_positive, 1000)
    patience: int = _setting(_TRAINING, "epochs without gain before stopping", check_positive, 100)
    batching: str = _setting(_TRAINING, "whole graph, or sampled", ("full", "neighbor"), "full")
    fanout: tuple[int, ...] = _setting(
        _TRAINING, "neighbours drawn at each hop", check_positive, (15, 10)
    )
    batch_size: int = _setting(_TRAINING, "nodes in a sampled batch", check_positive, 1024)

    step_size: float = _setting(_PAPER, "its k", check_positive, 0.2)
    iterations: int = _setting(_PAPER, "of the fit", check_positive, 5)
    exponent: float = _setting(_PAPER, "its n; 0 gives ER-Basic", _not_negative, 1.0)
    ridge: float | None = _setting(_FILLER, "in mean eigenvalues of HᵀH", _not_negative, None)
    solver: str = _setting(_FILLER, "for the least-squares problems", SOLVERS, "auto")
    perturbation: float = _setting(
        _PAPER, "the share of edges that the fit removes", _positive_rate, 1.0
    )
    draws: int = _setting(_PAPER, "of a perturbation below 1", check_positive, 10)
    tune: bool = _setting(_FILLER, "pick the strength on validation nodes", None, False)
    max_loss_points: float = _setting(
        _FILLER, "points of the intact score that auto and --tune may give up", _not_negative, 0.5
    )

    edge_rate: float = _setting(_BUFFER, "the buffer's DropEdge rate", check_rate, 0.5)
    buffer_dropout: float = _setting(_BUFFER, "while the buffer trains", _dropout_rate, 0.5)
    balance: float = _setting(_BUFFER, "the weight of the robustness term", _not_negative, 0.5)
    buffer_learning_rate: float = _setting(_BUFFER, "Adam's", check_positive, 0.01)
    baseline_rates: tuple[float, ...] = _setting(
        _BUFFER,
        "from which each baseline picks on validation nodes",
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


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
