"""What a file holds: weights, corrections, and all it takes to run a built-in model again."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_filler.core import Model, Params, as_arrays, as_settings, without_correction
from jax_filler.datasets.transform import Column, FeatureNames, FeatureTransform, Kinds
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.heads import task_of
from jax_filler.models import ARCHITECTURES, GNN
from jax_filler.models.base import ACTIVATIONS
from jax_filler.models.stored import StoredOutputs
from jax_filler.params import profile_of, recorded_task
from jax_filler.params.layout import PROFILE, SKETCH, TASK, WEIGHTED
from jax_filler.params.staleness import check_not_stale
from jax_filler.storage import container, trees
from jax_filler.support.files import reading
from jax_filler.version import __version__

_BASE, _CORRECTIONS = "base", "corrections"
_MODELS: dict[str, type] = {**ARCHITECTURES, "stored-outputs": StoredOutputs}


@dataclasses.dataclass(frozen=True, eq=False)
class Saved:
    """What `load` returns. Whatever `save` was not given is None.

    Attributes:
        model: the built-in model, or that of `adapters.from_outputs`.
        params: the base weights with their corrections.
        preprocessing: to apply to the features before the model.
        class_names: a name for each column of the logits.
        feature_names: a name for each column of the features.
        task: what the model predicts.
        weight_column: in which the training graph had its edges' weights.
        directed: whether the training graph kept its edges' directions.
        columns: how a node table becomes features, before `preprocessing`. Where `save` had
            only their names, it takes the columns of those names as they are.
    """

    model: GNN | StoredOutputs | None
    params: Params = dataclasses.field(repr=False)
    preprocessing: FeatureTransform | None
    class_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None = dataclasses.field(repr=False)
    task: str | None = None
    weight_column: str | None = None
    directed: bool = False
    columns: FeatureTransform | None = None


def save(
    path: str | os.PathLike[str],
    params: object,
    *,
    model: Model | None = None,
    preprocessing: FeatureTransform | None = None,
    class_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
    correction_only: bool = False,
    task: str | None = None,
    weight_column: str | None = None,
    directed: bool = False,
    columns: FeatureTransform | None = None,
) -> None:
    """Writes one safetensors file, atomically.

    Args:
        path: the file. Missing folders are made.
        params: any pytree of arrays, with or without corrections.
        model: a built-in model or that of `adapters.from_outputs`, which is then saved too.
        preprocessing: what was applied to the features before training.
        class_names: a name for each class, label or target.
        feature_names: a name for each feature, by which `jax_filler.predict` matches columns.
            A dataset's `feature_names` bring its `columns` along.
        correction_only: whether to save, in place of the base weights, only their fingerprint.
        task: what the model predicts, if the params have no record of it from `train`.
        weight_column: if the model was trained with edge weights, where `predict` finds them.
        directed: whether it was trained on a directed graph, which `predict` then keeps so.
        columns: `dataset.columns`, with which `predict` reads a new table as the first was read.
            It also tells `weight_column` and `directed`.

    Raises:
        InputError: if something cannot be saved, the corrections were fitted for other base
            weights, or the file cannot be written.

    Example:
        >>> jf.save("model.safetensors", params, model=model, columns=data.columns)
    """
    described = {name: value for name, value in locals().items() if name != "path"}
    container.write(Path(path).expanduser(), *packed(**described))


def packed(
    params: object,
    *,
    model: Model | None = None,
    preprocessing: FeatureTransform | None = None,
    class_names: Sequence[str] | None = None,
    feature_names: Sequence[str] | None = None,
    correction_only: bool = False,
    task: str | None = None,
    weight_column: str | None = None,
    directed: bool = False,
    columns: FeatureTransform | None = None,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The contents and the arrays that `save` writes."""
    check_not_stale(params)
    base, added = _split(as_arrays(params))
    if correction_only and not added.get(_CORRECTIONS):
        raise InputError("These params have no correction to save. Fit one first.")
    task = task_of(params, task)
    classes, features = _names("class_names", class_names), _names("feature_names", feature_names)
    if isinstance(model, GNN | StoredOutputs) and classes is not None:
        outputs = 2 if task == "binary" else model.num_classes
        if len(classes) != outputs:
            raise InputError(
                f"The model has {outputs} classes, but class_names has {len(classes)}."
            )
    columns = columns or getattr(feature_names, "transform", None)
    if columns is None and features:
        columns = FeatureTransform.of_numbers(features)
    if columns is not None:
        directed = directed or columns.directed
        if isinstance(params, Mapping) and WEIGHTED in params:
            weight_column = weight_column or columns.headers.get("weight")
    contents: dict[str, Any] = {
        "written_by": __version__,
        "model": None if model is None else _describe_model(model),
        "task": task,
        "class_names": classes,
        "feature_names": None if columns and features == list(columns.feature_names) else features,
        "weight_column": weight_column,
        "directed": bool(directed),
    }
    stored, arrays = trees.flatten(base, _BASE)
    if not arrays:
        raise InputError(f"params must be a pytree of arrays, but is a {type(params).__name__}.")
    if correction_only:
        contents["base_fingerprint"], arrays = container.digest(arrays), {}
    else:
        contents[_BASE] = stored._asdict()
    for root, tree in added.items():
        stored, added_arrays = trees.flatten(_plain(tree), root)
        contents[root] = stored._asdict()
        arrays |= added_arrays
    for role, transform in (("columns", columns), ("preprocessing", preprocessing)):
        contents[role] = transform and _describe_transform(transform)
        if transform and transform.mean is not None:
            arrays[f"{role}/mean"] = np.ascontiguousarray(transform.mean)
            arrays[f"{role}/std"] = np.ascontiguousarray(transform.std)
    return contents, arrays


def load(path: str | os.PathLike[str], *, base: object = None, like: object = None) -> Saved:
    """Reads a file that `save` wrote. No code in it is run.

    Args:
        path: the file.
        base: for a correction that was saved alone, the params that it was fitted on. It takes the
            place of any corrections in them.
        like: params of the same structure and shapes, whose values do not matter. It is needed
            where they were in containers other than dicts, lists and tuples.

    Raises:
        InputError: if the file is missing, damaged or too new, or does not fit `base` or `like`.

    Example:
        >>> jf.save("model.safetensors", params, model=model)
        >>> saved = jf.load("model.safetensors")
        >>> saved.model == model, saved.task
        (True, 'multiclass')
    """
    path = Path(path).expanduser()
    return unpacked(path, *container.read(path), base=base, like=like)


def unpacked(
    path: Path,
    contents: Mapping[str, Any],
    arrays: Mapping[str, np.ndarray],
    *,
    base: object = None,
    like: object = None,
) -> Saved:
    """The inverse of `packed`. Errors name the `path`."""
    if "part" in contents:
        raise InputError(f"{path} is a part of a graph, not a model. `load_parts` reads those.")
    with reading(path):
        if _BASE not in contents:
            params = _checked_base(base, contents["base_fingerprint"], path)
        elif base is not None:
            raise InputError(f"{path} has base weights. Leave out `base`.")
        else:
            stored = trees.StoredTree(**contents[_BASE])
            params = trees.unflatten(stored, arrays, _BASE, path, _split(as_arrays(like))[0])
        for root in (root for root in (_CORRECTIONS, PROFILE, SKETCH) if root in contents):
            stored = trees.StoredTree(**contents[root])
            params = {**params, root: trees.unflatten(stored, arrays, root, path)}
        task = contents["task"]
        if isinstance(params, dict):
            if task and "params" in params:  # A tree of another shape is the user's, and stays.
                params = {**params, TASK: {task: {}}}
            params = as_settings(params)
        columns = _build_transform(contents, arrays, "columns")
        classes, features = contents["class_names"], contents["feature_names"]
        names = FeatureNames(features or columns.feature_names, columns) if columns else None
        return Saved(
            model=contents["model"] and _build_model(path, **contents["model"]),
            params=params,
            preprocessing=_build_transform(contents, arrays, "preprocessing"),
            class_names=None if classes is None else tuple(classes),
            feature_names=names,
            task=task or recorded_task(params),
            weight_column=contents["weight_column"],
            directed=contents["directed"],
            columns=columns,
        )


def _split(params: Any) -> tuple[Any, dict[str, Any]]:
    """The base weights, and what hardening has put beside them, by its key."""
    if not isinstance(params, Mapping) or not (_CORRECTIONS in params or profile_of(params)):
        return params, {}
    added = {
        _CORRECTIONS: params.get(_CORRECTIONS),
        PROFILE: profile_of(params),
        SKETCH: params.get(SKETCH),
    }
    return without_correction(params), {root: tree for root, tree in added.items() if tree}


def _describe_transform(transform: FeatureTransform) -> dict[str, Any]:
    """Without its arrays, and without the fields of a column that have their defaults."""
    defaults = {field.name: field.default for field in dataclasses.fields(Column)}
    columns = [
        {name: value for name, value in vars(column).items() if value != defaults[name]}
        for column in transform.columns
    ]
    described = {"kind": transform.kind, "columns": columns, "headers": dict(transform.headers)}
    return described | ({"kinds": vars(transform.kinds)} if transform.kinds else {})


def _build_transform(
    contents: Mapping[str, Any], arrays: Mapping[str, np.ndarray], role: str
) -> FeatureTransform | None:
    if (stored := contents[role]) is None:
        return None
    mean, std = arrays.get(f"{role}/mean"), arrays.get(f"{role}/std")
    columns = tuple(Column(**fields) for fields in stored.get("columns", ()))
    headers, directed = stored.get("headers", {}), bool(columns) and contents["directed"]
    kinds = Kinds(**stored["kinds"]) if "kinds" in stored else None
    return FeatureTransform(stored["kind"], mean, std, columns, headers, directed, kinds)


def _plain(tree: Any) -> Any:
    return {key: _plain(node) for key, node in tree.items()} if isinstance(tree, Mapping) else tree


def _checked_base(base: Any, fingerprint: str, path: Path) -> Any:
    if base is None:
        raise InputError(
            f"{path} holds a correction alone. Load it with `jax_filler.load(path, base=params)`, "
            "where `params` are the weights that it was fitted on."
        )
    base = _split(as_arrays(base))[0]
    if container.digest(trees.flatten(base, _BASE)[1]) != fingerprint:
        raise InputError(
            f"The correction in {path} was fitted on other base weights than these. Pass those "
            "weights, or fit a correction for these."
        )
    return base


def _names(what: str, names: Sequence[str] | None) -> list[str] | None:
    if isinstance(names, str):
        raise InputError(f"{what} must be a list of names, but is one string.")
    return None if names is None else [str(name) for name in names]


def _settings_of(architecture: type) -> list[str]:
    fields = dataclasses.fields(architecture)
    return [field.name for field in fields if field.name not in ("parent", "name")]


def can_be_saved(model: Any) -> bool:
    try:
        return bool(_describe_model(model))
    except InputError:
        return False


def _describe_model(model: Model) -> dict[str, Any]:
    names = {architecture: name for name, architecture in _MODELS.items()}
    if type(model) not in names:
        raise InputError(
            f"Only a built-in model's architecture can be saved, not a {type(model).__name__}. "
            "Leave out `model`, and use your own code with the loaded params."
        )
    settings = {name: getattr(model, name) for name in _settings_of(type(model))}
    if isinstance(model, GNN) and callable(model.activation):
        known = [name for name, function in ACTIVATIONS.items() if function is model.activation]
        if not known:
            raise InputError(
                "The model's activation is a function, which a file cannot hold. Give it by name "
                f"({', '.join(ACTIVATIONS)}), or leave out `model`."
            )
        settings["activation"] = known[0]
    # A setting may be a NumPy or JAX scalar, which JSON does not know.
    settings = {name: np.asarray(value).tolist() for name, value in settings.items()}
    return {"architecture": names[type(model)], "settings": settings}


def _build_model(path: Path, architecture: str, settings: dict[str, Any]) -> Any:
    known = _MODELS.get(architecture)
    unknown = [architecture] if known is None else sorted(settings.keys() - _settings_of(known))
    if known is None or unknown:
        raise InputError(
            f"The model in {path} uses {listed(unknown)}, which this jax_filler does not know. "
            "Upgrade jax_filler."
        )
    return known(**settings)
