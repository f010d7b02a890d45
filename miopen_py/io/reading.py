"""Reads lines from files as people keep them: compressed or not, in any Unicode encoding and line ending."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

from miopen_py.io.skips import Skips

LONGEST_LINE = 65_536
# A line is skipped past the limit above; past this one, the input is taken not to be text at all.
LONGEST_SKIPPED_LINE = 1 << 28
DAMAGED_LINE = "damaged line"

_CHUNK = 1 << 18
_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]
# zipfile raises RuntimeError for a password and for a method that it lacks.
_TROUBLE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError, ValueError)


class Unreadable(Exception):
    """The rest of an input cannot be read. The message is the cause alone."""


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """The content, unpacked if it is gzip, bzip2, xz or a zip of one file."""
    gathered = b""
    try:
        source = _unpacked(stream)
        while more := source.read1(_CHUNK):
            gathered += more
            if len(gathered) >= LONGEST_LINE:
                yield gathered
                gathered = b""
    except _TROUBLE as error:
        yield gathered
        raise Unreadable(cause(error)) from None
    yield gathered


def numbered_lines(content: Iterator[bytes], name: str, skips: Skips) -> Iterator[tuple[int, str]]:
    """Lines that are not empty, numbered as an editor would. Overlong ones go to `skips`."""
    number, overlong = 1, 0
    unfinished = ""
    for text in _decoded(content):
        *lines, unfinished = (unfinished + text).split("\n")
        # A progress bar's updates are parts of one line, so they share its number.
        *updates, unfinished = unfinished.split("\r")
        numbered: Any = enumerate(lines, number)
        number += len(lines)
        if "\r" in text:
            parts = [(at, part) for at, line in numbered for part in line.removesuffix("\r").split("\r")]
            numbered = parts + [(number, update) for update in updates]
        for at, line in numbered:
            if overlong or len(line) > LONGEST_LINE:
                skips.fault("overlong line", name, at, f"longer than {LONGEST_LINE} characters")
                overlong = 0
            elif line:
                yield at, line
        if len(unfinished) > LONGEST_LINE:
            overlong, unfinished = overlong + len(unfinished), ""
            if overlong > LONGEST_SKIPPED_LINE:
                raise Unreadable(f"line {number} has no end within {LONGEST_SKIPPED_LINE} characters")


def _decoded(content: Iterator[bytes]) -> Iterator[str]:
    start = next(content)
    encoding = _encoding(start)
    decoder: Any = codecs.getincrementaldecoder(encoding)(errors="replace")
    # Carriage returns alone end lines only in a file that starts with no line feed.
    if "\n" not in start.decode(encoding, "replace"):
        decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
    yield decoder.decode(start)
    yield from map(decoder.decode, content)
    yield decoder.decode(b"", True) + "\n"


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    for encoding, zeros in (("utf-16-be", start[0:16:2]), ("utf-16-le", start[1:16:2])):
        if zeros and zeros.count(0) == start[:16].count(0) > len(zeros) // 2:  # no mark, but ASCII letters
            return encoding
    return "utf-8-sig"


def _unpacked(stream: IO[bytes]) -> Any:
    magic = stream.read(6)
    if magic.startswith(b"PK\x03\x04"):
        return _only_member(stream)
    if magic.startswith(b"\x28\xb5\x2f\xfd"):
        raise Unreadable("it is compressed with zstd; unpack it first with `zstd -d`")
    whole = io.BufferedReader(_Rejoined(magic, stream), _CHUNK)
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(whole)
    if magic.startswith(b"BZh") and magic[4:] in (b"1A", b"\x17r"):
        return bz2.open(whole)
    return lzma.open(whole) if magic == b"\xfd7zXZ\0" else whole


def _only_member(stream: IO[bytes]) -> Any:
    if not stream.seekable():
        raise Unreadable("a zip archive cannot be read from a pipe")
    archive = zipfile.ZipFile(stream)
    files = [
        item for item in archive.infolist() if not (item.is_dir() or item.filename.startswith("__MACOSX"))
    ]
    if len(files) != 1:
        raise Unreadable(f"the zip archive holds {len(files)} files, not one; unpack it first")
    return archive.open(files[0])


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, which a pipe cannot do by seeking."""

    def __init__(self, start: bytes, rest: IO[bytes]) -> None:
        self._start, self._rest = io.BytesIO(start), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._start.read(len(buffer))
        data += self._rest.read(len(buffer) - len(data))
        buffer[: len(data)] = data
        return len(data)
