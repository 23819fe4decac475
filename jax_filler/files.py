"""Reading and writing files so that a failure is clear and leaves nothing behind."""

import os
import re
import shutil
import textwrap
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jax_filler.errors import InputError

_STREAMS = (Path("/dev"), Path("/dev/fd"))
# How each kind of file begins.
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
    """Where downloads, parsed datasets and what was measured on a device are kept."""
    if chosen := os.environ.get("JAX_FILLER_CACHE"):
        return Path(chosen).expanduser()
    from platformdirs import user_cache_path

    return user_cache_path("jax_filler", appauthor=False)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A scratch path to write to, which becomes `path` if the block succeeds.

    A link is followed, and a file keeps its mode. A pipe or a device is written to directly.
    """
    if path.parent in _STREAMS or (path.exists() and not path.is_file()):
        yield path
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield scratch
        with scratch.open("r+b") as file:  # or a power cut could leave the new name on no content
            os.fsync(file.fileno())
        if path.exists():
            with suppress(PermissionError):  # a mounted drive may have no modes
                shutil.copymode(path, scratch)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Like `replacing`, with an `InputError` that names the file for whatever goes wrong."""
    try:
        with replacing(path) as scratch:
            yield scratch
    except Exception as error:  # Those of safetensors have no narrower base.
        raise InputError(f"Cannot write {path}: {getattr(error, 'strerror', error)}.") from error
    with suppress(OSError):  # Makes the rename last. Windows and some network drives cannot.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def exclusive(folder: Path, advice: str) -> Iterator[None]:
    """Keeps other processes out of `folder`. The system lifts the lock if this one is killed."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", blocking=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is using {folder}. {advice}") from None
    except OSError:
        pass  # nothing can be written there, which the first attempt will report in its own words
    try:
        yield
    finally:
        with suppress(OSError):
            if lock.is_locked:
                Path(lock.lock_file).unlink()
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
    """What `path` is instead of data, if it is one of the things that failed downloads leave."""
    return _recognised(path, _IMPOSTORS)


def foreign_format(path: Path) -> str | None:
    """What `path` is, if it is a kind of file that no reader takes for a graph or a table."""
    return _recognised(path, _FOREIGN_FORMATS | _IMPOSTORS)


def _recognised(path: Path, kinds: dict[str, bytes]) -> str | None:
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(512).removeprefix(b"\xef\xbb\xbf").lstrip()
    matches = (kind for kind, begins in kinds.items() if re.match(begins, start, re.I | re.S))
    return next(matches, None)
