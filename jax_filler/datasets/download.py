"""Fetching published files. A file gets its name only once it is whole and checked."""

import contextlib
import hashlib
import math
import shutil
import sys
import time
import zipfile
from os.path import isfile
from pathlib import Path

from jax_filler.datasets.catalogue import Source
from jax_filler.datasets.checksums import BYTES, SHA256
from jax_filler.errors import InputError
from jax_filler.files import exclusive, impostor, reading, replacing

TIMEOUT_SECONDS, PAUSE_SECONDS, ATTEMPTS = 30.0, 1.0, 4
_CHUNK = 1 << 14


def download(source: Source, folder: Path) -> None:
    """Puts the published files that `folder` lacks into it."""
    with exclusive(folder, "It is downloading this dataset. Try again when it has."):
        _download(source, folder)


def _download(source: Source, folder: Path) -> None:
    files = source.layouts[0].files
    if source.archive is None:
        for file in files:
            if not isfile(folder / file):
                _fetch(source.base_url + file, folder / file)
        return
    archive = folder / source.archive
    if isfile(archive):  # Put there by the user, and so left there.
        unpack(archive, files, folder)
        return
    _fetch(source.base_url + source.archive, archive)
    try:
        unpack(archive, files, folder)
    finally:
        archive.unlink(missing_ok=True)


def unpack(archive: Path, files: tuple[str, ...], folder: Path) -> None:
    """Extracts `files`, whatever top folder the archive has. No other member is written."""
    with reading(archive), zipfile.ZipFile(archive) as members:
        for file in files:
            matches = [name for name in members.namelist() if f"/{name}".endswith(f"/{file}")]
            if not matches:
                raise InputError(f"{archive} does not hold {file}. Replace it with a fresh copy.")
            try:
                with (
                    replacing(folder / file) as scratch,
                    members.open(matches[0]) as packed,
                    scratch.open("wb") as unpacked,
                ):
                    shutil.copyfileobj(packed, unpacked, 1 << 20)
            except OSError as error:
                raise InputError(
                    f"Cannot unpack {archive} into {folder}: {error.strerror or error}. "
                    "Set JAX_FILLER_CACHE to a writable folder with room."
                ) from error


def _fetch(url: str, path: Path) -> None:
    """A broken transfer goes on where it stopped. With a checksum, it does in a later run too."""
    import requests

    print(f"Downloading {url}", file=sys.stderr)
    partial, is_resumable = path.with_name(f".{path.name}.partial"), path.name in SHA256
    broken = requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError
    try:
        if not is_resumable:
            partial.unlink(missing_ok=True)
        for attempt in range(1, ATTEMPTS + 1):
            try:
                _append_rest(url, partial, path.name)
                break
            except broken:
                if attempt == ATTEMPTS:
                    raise
                time.sleep(attempt * PAUSE_SECONDS)
        _check(partial, path.name)
        partial.replace(path)
    except (OSError, ValueError) as error:  # The errors of `requests` are OSErrors.
        if not (is_resumable and isinstance(error, broken)):
            with contextlib.suppress(OSError):
                partial.unlink()
        raise InputError(
            f"Could not download {url}: {_cause(error)}. Try again, or fetch it yourself and put "
            f"it in {path.parent} or in the folder given by --data-dir or JAX_FILLER_DATA."
        ) from error


def _append_rest(url: str, partial: Path, name: str) -> None:
    import requests
    from rich.console import Console
    from rich.progress import track

    done = partial.stat().st_size if partial.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={done}-"} if done else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as reply:
        if done and reply.status_code == 416:  # there is no rest
            return
        if reply.status_code in (502, 503, 504):
            raise requests.ConnectionError(response=reply)
        reply.raise_for_status()
        if not reply.headers.get("Content-Range", "").startswith(f"bytes {done}-"):
            done = 0  # the server sends it all again
        console, rest = Console(stderr=True), int(reply.headers.get("Content-Length", 0))
        display = {"console": console, "transient": True, "disable": not console.is_terminal}
        chunks = track(reply.iter_content(_CHUNK), name, rest / _CHUNK or None, **display)  # type: ignore[arg-type]
        with partial.open("ab" if done else "wb") as file:
            for chunk in chunks:
                file.write(chunk)
                if file.tell() > BYTES.get(name, math.inf):
                    raise ValueError("the reply is longer than the published file")


def _check(scratch: Path, name: str) -> None:
    if found := impostor(scratch):
        raise ValueError(f"the reply is {found}")
    if _lacks_its_end(scratch, name):
        raise ValueError("the reply was cut short")
    with scratch.open("rb") as file:
        if name in SHA256 and hashlib.file_digest(file, "sha256").hexdigest() != SHA256[name]:
            raise ValueError("its SHA-256 checksum is not the published file's")


def _lacks_its_end(scratch: Path, name: str) -> bool:
    """Catches a broken transfer where neither a length nor a checksum is known."""
    if name.endswith(".json"):
        with scratch.open("rb") as file:
            file.seek(max(0, scratch.stat().st_size - 64))
            return not file.read().rstrip().endswith(b"}")
    return name.endswith((".zip", ".npz")) and not zipfile.is_zipfile(scratch)


def _cause(error: Exception) -> str:
    import requests

    if isinstance(error, requests.RequestException) and error.response is not None:
        return f"the server answered {error.response.status_code} {error.response.reason}"
    if isinstance(error, requests.Timeout) or "timed out" in str(error):
        return f"it timed out after {TIMEOUT_SECONDS:g} s of silence"
    if isinstance(error, requests.exceptions.ChunkedEncodingError):
        return "the reply was cut short"
    if isinstance(error, requests.exceptions.SSLError):
        return "no secure connection could be made"
    if isinstance(error, requests.ConnectionError):
        return "there is no network connection to the server"
    if isinstance(error, OSError) and error.strerror:
        return f"it cannot be saved ({error.strerror}; JAX_FILLER_CACHE sets another folder)"
    return str(error)
