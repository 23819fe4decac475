"""Upgrades the contents of files in older formats. No other module knows about versions.

Each older version has one function, which turns its contents into those of the next version.
docs/reference/file-formats.md describes how the versions differ.
"""

from typing import Any

import numpy as np

from jax_filler.datasets.schema import KINDS, NODE

Contents = dict[str, Any]
Arrays = dict[str, np.ndarray]


def as_current(version: int, contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    """Returns the description and the arrays of a file as the current version would have them."""
    # The checksum covers the version in the contents, but not the one in the metadata.
    if contents.get("format", min(version, 2)) != version:
        raise ValueError(f"its contents are not of format version {version}")
    for upgrade in (_from_version_1, _from_version_2, _from_version_3)[version - 1 :]:
        contents, arrays = upgrade(contents, arrays)
    return contents, arrays


def _from_version_1(contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    """Version 1 recorded neither a task nor anything about tables and edges."""
    added = {"task": None, "weight_column": None, "directed": False, "columns": None}
    return contents | added, arrays


def _from_version_2(contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    """Version 2 kept each column's scale beside its name, and left classification unrecorded."""
    table, names, kind = contents["columns"], contents["feature_names"], contents["preprocessing"]
    if table is not None:
        means, stds = [], []
        for column in table["columns"]:
            further = _width_in_version_3(column) - 1
            means += [column.pop("mean"), *[0.0] * further]
            stds += [column.pop("std"), *[1.0] * further]
        arrays = arrays | {"columns/mean": np.array(means), "columns/std": np.array(stds)}
    elif names is not None:
        table = {"columns": [{"name": name} for name in names]}
    changed = {
        "columns": table,
        "preprocessing": kind and {"kind": kind},
        "task": contents["task"] or _task_of_version_2(contents, arrays),
    }
    return contents | changed, arrays


def _task_of_version_2(contents: Contents, arrays: Arrays) -> str | None:
    """Works out the task from the params' own record, their units, or the number of outputs."""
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


def _from_version_3(contents: Contents, arrays: Arrays) -> tuple[Contents, Arrays]:
    """Version 3 spread the schema over `columns`, `directed`, `weight_column` and two arrays."""
    if "part" in contents:
        return contents, arrays
    schema = {name: contents[name] for name in ("directed", "weight_column") if contents[name]}
    if (table := contents["columns"]) is not None:
        headers, kinds = table.get("headers", {}), table.get("kinds")
        has_two_tables = kinds is not None and kinds["told_by"] == "tables"
        schema |= {role: headers.get(role) for role in ("id", "source", "target")}
        schema |= {f"{kind}_column": headers.get(kind) for kind in KINDS}
        if (schema["source"], schema["target"]) in (("0", "1"), ("1", "2")):  # There was no header.
            schema |= {"source": None, "target": None}
        schema["spaces"] = KINDS if has_two_tables else (NODE,)
        schema["features"] = _columns_of_version_3(table["columns"], arrays)
        if kinds is not None and not has_two_tables:
            schema["kinds"] = kinds
    return contents | {"schema": schema or None, "params_have_schema": False}, arrays


def _columns_of_version_3(columns: list[Contents], arrays: Arrays) -> list[Contents]:
    """Gives each column the scale of its first feature, and tells flags from other numbers.

    Version 3 kept a mean and a std for every feature, in two arrays. It did not mark flags, so any
    unscaled column of numbers whose fill value lies between 0 and 1 is taken for one.
    """
    upgraded, start = [], 0
    for old in columns:
        column = {name: value for name, value in old.items() if name != "table"}
        column["space"] = old.get("table") or NODE
        if "columns/mean" in arrays:
            column |= {name: float(arrays[f"columns/{name}"][start]) for name in ("mean", "std")}
        is_unscaled = (column.get("mean", 0), column.get("std", 1)) == (0, 1)
        if (
            old.get("kind", "number") == "number"
            and is_unscaled
            and 0 <= (old.get("fill") or 0) <= 1
        ):
            column["kind"] = "flag"
        if old.get("pools") or old.get("words"):
            column["unfit_share"] = None
        upgraded.append(column)
        start += _width_in_version_3(old)
    return upgraded


def _width_in_version_3(column: Contents) -> int:
    """Returns the number of features that a column gives."""
    named = len(column.get("categories", ())) + len(column.get("words", ()))
    return (named or 1) + column.get("pools", False) + column.get("flags_gaps", False)
