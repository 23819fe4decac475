"""One reader for each older format, which gives the next. Nothing else knows of versions."""

from typing import Any

import numpy as np

from jax_filler.datasets.transform import Column

Contents = dict[str, Any]
Arrays = dict[str, np.ndarray]


def as_current(version: int, contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    if contents.get("format", min(version, 2)) != version:  # The checksum covers only this one.
        raise ValueError(f"its contents are not of format version {version}")
    # Version 4 only adds arrays, which an older release would pass over in silence.
    for upgrade in (_from_version_1, _from_version_2)[version - 1 :]:
        contents, arrays = upgrade(contents, arrays)
    return contents, arrays


def _from_version_1(contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    added = {"task": None, "weight_column": None, "directed": False, "columns": None}
    return contents | added, arrays


def _from_version_2(contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    """Each column had its scale beside it, and a model for classes did not have to say so."""
    table, names, kind = contents["columns"], contents["feature_names"], contents["preprocessing"]
    if table is not None:
        means, stds = [], []
        for column in table["columns"]:
            mean, std = column.pop("mean"), column.pop("std")
            further = len(Column(**column).feature_names) - 1
            means += [mean, *[0.0] * further]
            stds += [std, *[1.0] * further]
        table["kind"] = "standardise" if any(means) or set(stds) != {1} else "none"
        if table["kind"] == "standardise":
            arrays = arrays | {"columns/mean": np.array(means), "columns/std": np.array(stds)}
    elif names is not None:
        table = {"kind": "none", "columns": [{"name": name} for name in names]}
    changed = {
        "columns": table,
        "preprocessing": kind and {"kind": kind},
        "task": contents["task"] or _task_of_version_2(contents, arrays),
    }
    return contents | changed, arrays


def _task_of_version_2(contents: Contents, arrays: Arrays) -> str | None:
    match contents.get("base"):
        case {"structure": {"dict": items}}:
            match dict(items).get("task"):
                case {"dict": [[str(task), {"dict": []}]]}:
                    return task
    if "base/units/scale" in arrays:
        return "regression"
    if contents["model"] is None or "base" not in contents:
        return None
    return "multiclass" if contents["model"]["settings"]["num_classes"] > 2 else "binary"
