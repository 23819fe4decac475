"""Context managers for reading, writing and locking files, which the whole package uses.

A write is atomic, so that a failure leaves no partial file behind. A failed read becomes an
`InputError` that names the file and, where its first bytes show it, says what the file really is.
"""

import hashlib
import os
import re
import stat
import textwrap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jax_filler.errors import InputError

_STREAMS = (Path("/dev"), Path("/dev/fd"))
# Regular expressions for the first bytes of each kind of file.
_IMPOSTORS = {
    "empty": rb"\Z",
    "a web page (HTML), not data": rb"<(!doctype|html|head|!--)|<\?xml.*<html",
    "an XML file": rb"<\?xml",
    "a Git LFS pointer, not data": rb"version https://git-lfs",
}
_FOREIGN_FORMATS = {
    "a GraphML file": rb"(<.*)?<graphml",
    "a GEXF file": rb"(<.*)?<gexf",
    "a GML file": rb'(creator ".*)?graph\s*\[',
    "a JSON file": rb'\{\s*("[^"]*"\s*:|\})|\[\s*[\[{]',
    "a workbook or an archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
}


def cache_folder() -> Path:
    """Returns the folder that caches downloads, parsed datasets and measurements of devices."""
    if chosen := os.environ.get("JAX_FILLER_CACHE"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("jax_filler", appauthor=False)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write to, which atomically replaces `path` if the block succeeds.

    A symbolic link is followed, and an existing file keeps its permissions. A pipe or a device is
    written to directly.

    Only its owner can read the temporary file. Its name follows from that of `path`, so if a killed
    process leaves one behind, the next write removes it. Writers of one path take turns.
    """
    if path.parent in _STREAMS or (path.exists() and not path.is_file()):
        yield path
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:32]}"
    scratch = path.with_name(f"{stem}.part")
    with _locked(path.with_name(f"{stem}.lock"), waits=True):
        try:
            scratch.unlink(missing_ok=True)
            scratch.touch()
            mode = stat.S_IMODE((path if path.exists() else scratch).stat().st_mode)
            _set_mode(scratch, 0o600)
            yield scratch
            with scratch.open("r+b") as file:  # Otherwise a power cut could leave an empty file.
                os.fsync(file.fileno())
            _set_mode(scratch, mode)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def _set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # A mounted drive may have no modes.
        path.chmod(mode)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Writes as `replacing` does, and reports a failure as an `InputError` naming the file."""
    try:
        with replacing(path) as scratch:
            yield scratch
    except Exception as error:  # The errors of safetensors have no narrower base class.
        raise InputError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from error
    with suppress(OSError):  # Makes the rename durable. Windows and some network drives cannot.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def exclusive(folder: Path, advice: str) -> Iterator[None]:
    """Locks `folder` for the block. The operating system lifts the lock if this process is killed.

    If another process holds the lock, it raises an `InputError` whose message ends with `advice`.
    """
    from filelock import Timeout

    with ExitStack() as stack:
        try:
            stack.enter_context(_locked(folder / ".lock", waits=False))
        except Timeout:
            raise InputError(f"Another run is using {folder}. {advice}") from None
        yield


@contextmanager
def _locked(path: Path, waits: bool) -> Iterator[None]:
    """Holds the lock file `path` for the block, and removes it afterwards."""
    from filelock import FileLock, Timeout

    lock = FileLock(path, blocking=waits)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise
    except OSError:
        pass  # The folder is not writable, which the first write will report more clearly.
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.is_locked:
                path.unlink()
        lock.release()


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns whatever a parser raises on a damaged file into an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} does not fit in this machine's memory.") from error
    except Exception as error:  # Pickle, zip, gzip and JSON parsers share no narrower base.
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from error
        detail = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        cause = impostor(path) or f"damaged or of another format ({detail})"
        raise InputError(f"{path} is {cause}. Replace it with a fresh copy.") from error


def impostor(path: Path) -> str | None:
    """Describes `path` if it is what a failed download leaves, such as a web page, else None."""
    return _recognised(path, _IMPOSTORS)


def foreign_format(path: Path) -> str | None:
    """Describes `path` if no reader takes its format for a graph or a table. Else gives None."""
    return _recognised(path, _FOREIGN_FORMATS | _IMPOSTORS)


def _recognised(path: Path, kinds: dict[str, bytes]) -> str | None:
    """Returns the first of the `kinds` whose pattern matches the start of the file, if any does."""
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(512).removeprefix(b"\xef\xbb\xbf").lstrip()
    matches = (kind for kind, begins in kinds.items() if re.match(begins, start, re.I | re.S))
    return next(matches, None)
