"""`save` and `load`, which keep a model in one file.

The file holds the params, and all that is needed to predict with them: a built-in model's
architecture, the schema by which its data was read, its preprocessing, and the names of its
classes.

The params are stored as up to four trees. The *base* is what training left. The *corrections* are
the terms that repairs have added. The *profile* summarises the training graph, and the *sketch*
samples the base weights that the corrections were fitted for. A file may leave the base out, and
hold only its *fingerprint*, a SHA-256 by which `load` checks the base that the caller supplies.
"""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jax_filler.core import Model, Params, as_arrays, as_settings, without_correction
from jax_filler.datasets.schema import Schema, as_token, from_token
from jax_filler.datasets.transform import FeatureTransform
from jax_filler.datasets.wording import listed
from jax_filler.errors import InputError
from jax_filler.heads import task_of
from jax_filler.models import ARCHITECTURES, GNN
from jax_filler.models.base import ACTIVATIONS
from jax_filler.models.stored import StoredOutputs
from jax_filler.params import profile_of, recorded_task, schema_of, with_schema
from jax_filler.params.layout import PROFILE, SKETCH, TASK, WEIGHTED
from jax_filler.params.staleness import check_not_stale
from jax_filler.storage import container, trees
from jax_filler.storage.versions import Arrays, Contents
from jax_filler.support.files import reading
from jax_filler.version import __version__

_BASE, _CORRECTIONS = "base", "corrections"


@dataclasses.dataclass(frozen=True, eq=False)
class Saved:
    """A model as `load` returns it. What `save` did not know is None.

    Attributes:
        model: the built-in model, or the model that `adapters.from_outputs` returned.
        params: the base weights with their corrections.
        preprocessing: to apply to the features before the model.
        class_names: a name for each column of the logits.
        feature_names: a name for each column of the features.
        task: what the model predicts.
        columns: the schema by which the training data was read. It makes features of tables, before
            `preprocessing`.
    """

    model: GNN | StoredOutputs | None
    params: Params = dataclasses.field(repr=False)
    preprocessing: FeatureTransform | None
    class_names: tuple[str, ...] | None
    feature_names: tuple[str, ...] | None = dataclasses.field(repr=False)
    task: str | None = None
    columns: Schema | None = None

    @property
    def weight_column(self) -> str | None:
        """The column in which the training graph had its edges' weights."""
        return None if self.columns is None else self.columns.weight_column

    @property
    def directed(self) -> bool:
        """Whether the training graph kept its edges' directions."""
        return self.columns is not None and self.columns.directed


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
    columns: Schema | None = None,
) -> None:
    """Writes one safetensors file, atomically.

    Args:
        path: the file. Missing folders are made.
        params: any pytree of arrays, with or without corrections.
        model: a built-in model, or one from `adapters.from_outputs`, whose architecture is then
            saved too.
        preprocessing: what was applied to the features before training.
        class_names: a name for each class, label or target. By default they are the schema's.
        feature_names: a name for each feature, by which `jax_filler.predict` matches columns.
            By default they are the schema's.
        correction_only: whether to save, in place of the base weights, only their fingerprint.
        task: what the model predicts, if the params have no record of it from `train`.
        weight_column: where the edges' weights are, if no schema says so.
        directed: whether the model was trained on a directed graph, if no schema says so.
        columns: `dataset.columns`, the schema by which new tables are to be read. Params from
            `train` and `harden` bring it along, so only those from a loop of your own need it.

    Raises:
        InputError: if something cannot be saved, the corrections were fitted for other base
            weights, or the file cannot be written.

    Example:
        >>> jf.save("model.safetensors", params, model=model)
    """
    task, classes = task_of(params, task), _names("class_names", class_names)
    schema = _schema_to_save(params, model, columns, weight_column, directed)
    if isinstance(model, GNN | StoredOutputs):
        outputs = 2 if task == "binary" else model.num_classes
        if classes is not None and len(classes) != outputs:
            raise InputError(
                f"The model has {outputs} classes, but class_names has {len(classes)}."
            )
        if (
            classes is None
            and schema
            and (schema.task, len(schema.classes or ())) == (task, outputs)
        ):
            classes = schema.classes
    features = _names("feature_names", feature_names)
    saved = Saved(model, params, preprocessing, classes, features, task, schema)  # type: ignore[arg-type]
    container.write(Path(path).expanduser(), *packed(saved, correction_only))


def _schema_to_save(
    params: object, model: object, given: Schema | None, weight_column: str | None, directed: bool
) -> Schema | None:
    """Returns the `given` schema or else the params' own, with `weight_column` and `directed` set.

    The schema's own column of edge weights is kept only if the model uses edge weights. A schema
    that says nothing is returned as None.
    """
    if not isinstance(given, Schema | None):
        raise InputError("columns must be a Schema, such as `dataset.columns`.")
    schema = given or from_token(schema_of(params)) or Schema()
    is_weighted = isinstance(params, Mapping) and WEIGHTED in params
    if is_weighted or (isinstance(model, StoredOutputs) and model.uses_weights):
        weight_column = weight_column or schema.weight_column
    schema = dataclasses.replace(
        schema, weight_column=weight_column, directed=bool(directed or schema.directed)
    )
    return None if schema == Schema() else schema


def packed(saved: Saved, correction_only: bool = False) -> tuple[Contents, Arrays]:
    """Returns the JSON description and the named arrays of a model's file.

    Settings, which the params hold as pairs that withstand weight decay, are stored as plain
    values.
    """
    params, schema, features = saved.params, saved.columns, saved.feature_names
    check_not_stale(params)
    has_schema = schema_of(params) is not None  # The file holds it once, as readable JSON.
    base, added = _split(as_arrays(with_schema(params, None) if has_schema else params))
    if correction_only and not added.get(_CORRECTIONS):
        raise InputError("These params have no correction to save. Fit one first.")
    contents: Contents = {
        "written_by": __version__,
        "model": None if saved.model is None else _describe_model(saved.model),
        "task": saved.task,
        "class_names": saved.class_names,
        "feature_names": None if schema and features == schema.feature_names else features,
        "schema": None if schema is None else schema.as_dict(),
        "params_have_schema": has_schema,
        "preprocessing": None
        if saved.preprocessing is None
        else {"kind": saved.preprocessing.kind},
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
    if saved.preprocessing is not None and saved.preprocessing.mean is not None:
        for name in ("mean", "std"):
            arrays[f"preprocessing/{name}"] = np.ascontiguousarray(
                getattr(saved.preprocessing, name)
            )
    return contents, arrays


def load(path: str | os.PathLike[str], *, base: object = None, like: object = None) -> Saved:
    """Reads a file that `save` wrote. No code in it is run.

    Args:
        path: the file.
        base: for a correction that was saved alone, the params that it was fitted on. The loaded
            correction takes the place of any corrections in them.
        like: params of the same structure and shapes, whose values do not matter. It is needed if
            the saved params were in containers other than dicts, lists and tuples.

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
    contents: Contents,
    arrays: Arrays,
    *,
    base: object = None,
    like: object = None,
) -> Saved:
    """Rebuilds the model that `packed` described. Errors name `path`.

    `base` supplies the base weights if the file has only a correction, and `like` supplies the
    containers if the file cannot describe them.
    """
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
        schema = contents["schema"] and Schema.from_dict(contents["schema"])
        if schema and contents["params_have_schema"]:
            params = with_schema(params, as_token(schema))
        scales = arrays.get("preprocessing/mean"), arrays.get("preprocessing/std")
        preprocessing, classes = contents["preprocessing"], contents["class_names"]
        features = contents["feature_names"] or (schema and schema.feature_names)
        return Saved(
            model=contents["model"] and _build_model(path, **contents["model"]),
            params=params,
            preprocessing=preprocessing and FeatureTransform(preprocessing["kind"], *scales),
            class_names=None if classes is None else tuple(classes),
            feature_names=tuple(features) if features else None,
            task=task or recorded_task(params),
            columns=schema,
        )


def _split(params: Any) -> tuple[Params, dict[str, object]]:
    """Returns the base params, and a dict of the corrections, profile and sketch that they had."""
    if not isinstance(params, Mapping) or not (_CORRECTIONS in params or profile_of(params)):
        return params, {}
    added = {
        _CORRECTIONS: params.get(_CORRECTIONS),
        PROFILE: profile_of(params),
        SKETCH: params.get(SKETCH),
    }
    return without_correction(params), {root: tree for root, tree in added.items() if tree}


def _plain(tree: object) -> object:
    """Returns the tree with plain dicts in place of other mappings, such as Flax's."""
    return {key: _plain(node) for key, node in tree.items()} if isinstance(tree, Mapping) else tree


def _checked_base(base: object, fingerprint: str, path: Path) -> Params:
    """Returns `base` without its repairs, and raises unless that has the file's `fingerprint`."""
    if base is None:
        raise InputError(
            f"{path} holds a correction alone. Load it with `jax_filler.load(path, base=params)`, "
            "where `params` are the weights that it was fitted on."
        )
    weights = _split(as_arrays(base))[0]
    if container.digest(trees.flatten(weights, _BASE)[1]) != fingerprint:
        raise InputError(
            f"The correction in {path} was fitted on other base weights than these. Pass those "
            "weights, or fit a correction for these."
        )
    return weights


def _names(what: str, names: Sequence[str] | None) -> tuple[str, ...] | None:
    if isinstance(names, str):
        raise InputError(f"{what} must be a list of names, but is one string.")
    return None if names is None else tuple(map(str, names))


def _models() -> dict[str, type]:
    """Returns the architectures that a file can name, with any that the user has registered."""
    return {**ARCHITECTURES, "stored-outputs": StoredOutputs}


def _settings_of(architecture: type) -> list[str]:
    """Returns the names of an architecture's arguments, without those that Flax adds."""
    fields = dataclasses.fields(architecture)
    return [field.name for field in fields if field.name not in ("parent", "name")]


def can_be_saved(model: object) -> bool:
    """Returns whether a file can describe this model's architecture."""
    try:
        return bool(_describe_model(model))
    except InputError:
        return False


def _describe_model(model: object) -> Contents:
    """Returns the name and the arguments of a model's class, as values that JSON can hold."""
    names = {architecture: name for name, architecture in _models().items()}
    if type(model) not in names:
        raise InputError(
            f"Only a built-in model's architecture can be saved, not a {type(model).__name__}, "
            "unless `register_model` has named it. Otherwise leave out `model`, and use your own "
            "code with the loaded params."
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


def _build_model(path: Path, architecture: str, settings: Contents) -> GNN | StoredOutputs:
    """Builds the model that `_describe_model` described."""
    known = _models().get(architecture)
    unknown = [architecture] if known is None else sorted(settings.keys() - _settings_of(known))
    if known is None or unknown:
        raise InputError(
            f"The model in {path} uses {listed(unknown)}, which this jax_filler does not know. "
            "Upgrade jax_filler or, if the model is your own, call `register_model` before loading."
        )
    return known(**settings)
