"""Fetches a benchmark's published files. A file gets its name only once it is whole and checked."""

import shutil
import sys
import zipfile
from contextlib import suppress
from os.path import isfile
from pathlib import Path

from jax_filler.datasets.benchmarks.catalogue import Benchmark
from jax_filler.datasets.benchmarks.checksums import SHA256
from jax_filler.errors import InputError
from jax_filler.support.files import exclusive, impostor, reading, replacing

TIMEOUT_SECONDS, RETRIES = 30.0, 3


def download(source: Benchmark, folder: Path) -> None:
    """Puts the published files that `folder` lacks into it."""
    files = source.layouts[0].files
    with exclusive(folder, "It is downloading this dataset. Try again when it has."):
        if source.archive is None:
            for file in files:
                if not isfile(folder / file):
                    _fetch(source.base_url, folder / file)
        elif isfile(archive := folder / source.archive):  # Put there by the user, and so kept.
            unpack(archive, files, folder)
        else:
            try:
                _fetch(source.base_url, archive)
                unpack(archive, files, folder)
            finally:
                with suppress(OSError):
                    archive.unlink()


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


def _fetch(base_url: str, path: Path) -> None:
    """Downloads the file that has the name of `path`, with retries, and verifies its checksum."""
    import pooch  # slow to import

    transfer = pooch.HTTPDownloader(sys.stderr.isatty(), 1 << 16, timeout=TIMEOUT_SECONDS)

    def checked_transfer(url: str, scratch: str, store: pooch.Pooch) -> None:
        transfer(url, scratch, store)
        _check_whole(Path(scratch), path.suffix)

    registry = {path.name: SHA256.get(path.name)}
    store = pooch.Pooch(path.parent, base_url, registry, retry_if_failed=RETRIES)
    try:
        store.fetch(path.name, downloader=checked_transfer)
    except (OSError, ValueError) as error:  # The errors of `requests` are OSErrors.
        raise InputError(
            f"Could not download {base_url}{path.name}: {_cause(error)}. Try again, or fetch it "
            f"yourself and put it in {path.parent} or in the folder given by --data-dir or "
            "JAX_FILLER_DATA."
        ) from error


def _check_whole(scratch: Path, suffix: str) -> None:
    """Refuses a cut or wrong reply. One published zip and one JSON file have no checksum."""
    if found := impostor(scratch):
        raise ValueError(f"the reply is {found}")
    if (suffix == ".zip" and not zipfile.is_zipfile(scratch)) or (
        suffix == ".json" and not scratch.read_bytes().rstrip().endswith(b"}")
    ):
        raise ValueError("the reply was cut short")


def _cause(error: Exception) -> str:
    """Says in plain words why a download failed."""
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
    return "its checksum is not the published file's" if "SHA256" in str(error) else str(error)
