"""Fetching published files. A file gets its name only once it is whole and checked."""

import shutil
import sys
import zipfile
from os.path import isfile
from pathlib import Path
from typing import TYPE_CHECKING

from jax_filler.datasets.catalogue import Source
from jax_filler.datasets.checksums import SHA256
from jax_filler.errors import InputError
from jax_filler.files import impostor, reading, replacing

if TYPE_CHECKING:
    from rich.progress import Progress

TIMEOUT_SECONDS = 30.0


def download(source: Source, folder: Path) -> None:
    """Puts the published files that `folder` lacks into it."""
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
    import pooch
    from rich.console import Console
    from rich.progress import Progress

    print(f"Downloading {url}", file=sys.stderr)
    console = Console(stderr=True)
    try:
        with (
            replacing(path) as scratch,
            Progress(console=console, transient=True, disable=not console.is_terminal) as progress,
        ):
            bar = _ProgressBar(progress, path.name)
            downloader = pooch.HTTPDownloader(bar, chunk_size=1 << 16, timeout=TIMEOUT_SECONDS)
            downloader(url, str(scratch), None)
            _check(scratch, path.name, bar.total)
    except (OSError, ValueError) as error:  # The errors of `requests` are OSErrors.
        raise InputError(
            f"Could not download {url}: {_cause(error)}. Try again, or fetch it yourself and put "
            f"it in {path.parent} or in the folder given by --data-dir or JAX_FILLER_DATA."
        ) from error


def _check(scratch: Path, name: str, announced_bytes: int) -> None:
    import pooch

    if found := impostor(scratch):
        raise ValueError(f"the reply is {found}")
    if scratch.stat().st_size < announced_bytes or _lacks_its_end(scratch, name):
        raise ValueError("the reply was cut short")
    if name in SHA256 and pooch.file_hash(str(scratch)) != SHA256[name]:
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

    if isinstance(error, requests.HTTPError) and error.response is not None:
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


class _ProgressBar:
    """Lets pooch, which expects a tqdm bar, drive rich's."""

    def __init__(self, progress: "Progress", name: str) -> None:
        self.total = 0
        self._progress = progress
        self._task = progress.add_task(name, total=None)

    def update(self, received: int) -> None:
        self._progress.update(self._task, advance=received, total=self.total or None)

    def reset(self) -> None:
        self._progress.reset(self._task)

    def close(self) -> None:
        self._progress.remove_task(self._task)
