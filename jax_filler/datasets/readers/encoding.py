"""Opening a text file whose encoding nobody declared."""

import codecs
from pathlib import Path
from typing import TextIO

from jax_filler.errors import InputError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
}
_WESTERN_FALLBACK = "jax_filler.windows-1252"


def _as_western(error: UnicodeError) -> tuple[str, int]:
    """Byte by byte, so that one line pasted into a UTF-8 file does not garble the others."""
    if not isinstance(error, UnicodeDecodeError):
        raise error
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", "ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error(_WESTERN_FALLBACK, _as_western)


def open_text(path: Path, notes: list[str]) -> TextIO:
    """Unicode, told by its BOM or its zero bytes, or else Windows-1252 and so Latin-1."""
    with path.open("rb") as file:
        start = file.read(256)
    for magic, kind in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InputError(f"{path} is {kind}, not text. Save it as CSV.")
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return path.open(encoding=encoding, newline="")
    if start.count(0) > len(start) // 4:
        is_little_endian = start[1::2].count(0) > start[::2].count(0)
        return path.open(encoding="utf-16-le" if is_little_endian else "utf-16-be", newline="")
    if not _is_utf8(path):
        notes.append(f"{path.name} is not UTF-8: read it as Windows-1252 (Latin-1).")
    return path.open(encoding="utf-8-sig", errors=_WESTERN_FALLBACK, newline="")


def _is_utf8(path: Path) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return True
