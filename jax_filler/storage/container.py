"""The file format that saved models, predictors and a graph's parts share.

A file is a safetensors file of named arrays. Its metadata holds a JSON description of the contents,
the format's version, and a checksum of the description and the arrays.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from jax_filler.errors import InputError
from jax_filler.storage.versions import as_current
from jax_filler.support.files import reading, writing

FORMAT_VERSION = 4
_VERSION, _CONTENTS, _CHECKSUM = "jax_filler.format", "jax_filler.contents", "jax_filler.sha256"


def write(path: Path, contents: Mapping[str, object], arrays: Mapping[str, np.ndarray]) -> None:
    """Writes the description `contents` and the arrays atomically.

    After a failure or a power cut, `path` is either the old file or the whole new one.
    """
    text = json.dumps({**contents, "format": FORMAT_VERSION}, separators=(",", ":"))
    metadata = {_VERSION: str(FORMAT_VERSION), _CONTENTS: text, _CHECKSUM: digest(arrays, text)}
    with writing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save(dict(arrays), metadata))


def read(path: Path) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Verifies a file, and returns its description and arrays, upgraded to the current format."""
    with reading(path):
        path.open("rb").close()  # Python's errors name the cause; those of safetensors do not.
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _check_version(path, metadata)
            names = file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        if digest(arrays, metadata[_CONTENTS]) != metadata[_CHECKSUM]:
            raise InputError(
                f"{path} is damaged: it does not match its checksum. Replace it with a fresh copy."
            )
        return as_current(int(metadata[_VERSION]), json.loads(metadata[_CONTENTS]), arrays)


def digest(arrays: Mapping[str, np.ndarray], text: str = "") -> str:
    """Returns the SHA-256 of `text` and of each array's name, dtype, shape and bytes, in hex."""
    hashed = hashlib.sha256(text.encode())
    for name, array in sorted(arrays.items()):
        hashed.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _check_version(path: Path, metadata: Mapping[str, str]) -> None:
    if _VERSION not in metadata:
        raise InputError(
            f"{path} is a safetensors file, but `jax_filler.save` did not write it. For weights "
            "from PyTorch Geometric, use `jax_filler.adapters.from_pyg`."
        )
    if (version := int(metadata[_VERSION])) > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, but this jax_filler reads up to version "
            f"{FORMAT_VERSION}. Upgrade jax_filler."
        )
    if version < 1:
        raise ValueError(f"there is no format version {version}")
