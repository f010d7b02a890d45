"""Reads lines from files as people keep them: compressed or not, in any Unicode encoding and line ending."""

from __future__ import annotations

import codecs
import io
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from miopen_py.errors import reraise_interruption
from miopen_py.io.skips import Skips

LONGEST_LINE = 65_536
# A line is skipped past the limit above; past this one, the input is taken not to be text at all.
LONGEST_SKIPPED_LINE = 1 << 28
DAMAGED_LINE = "damaged line"

_CHUNK = 1 << 18
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_SAMPLE = 4096
_MASK = bytes(range(128)) + b"?" * 128


class Unreadable(Exception):
    """The rest of an input cannot be read. The message is the cause alone."""


def cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)


def chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """The content, unpacked if it is gzip, bzip2, xz, zstd or a zip of one file."""
    gathered, total = b"", 0
    try:
        source = _unpacked(stream)
        # The read that meets the end of a truncated archive is lost, so each is small beside the whole.
        while more := source.read1(min(64 + total // 128, _CHUNK)):
            gathered, total = gathered + more, total + len(more)
            if len(gathered) >= LONGEST_LINE:
                yield gathered
                gathered = b""
    except Exception as error:  # each decompressor has errors of its own
        reraise_interruption(error)
        yield gathered
        raise Unreadable(cause(error)) from None
    yield gathered


def numbered_lines(content: Iterator[bytes], name: str, skips: Skips) -> Iterator[tuple[int, str]]:
    """Lines that are not empty, numbered as an editor would. Overlong ones go to `skips`."""
    number, overlong = 1, 0
    unfinished = ""
    for text in _decoded(content):
        text = text.replace("\r\n", "\n") if "\r" in text else text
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
    # Our formats are ASCII, so the rest is masked: a damaged character must not rule out its encoding.
    sample = start[:4] + start[4 : min(_SAMPLE, len(start) // 4 * 4)].translate(_MASK)
    if b"\0" not in sample:
        return "utf_8_sig"
    import charset_normalizer

    # To its measure of mess, a log looks like noise.
    best = charset_normalizer.from_bytes(sample, cp_isolation=_UNICODE, threshold=10).best()
    return "utf_8_sig" if best is None or best.encoding == "utf_8" else best.encoding


def _unpacked(stream: IO[bytes]) -> Any:
    from xopen import xopen

    whole = io.BufferedReader(_Nameless(stream), _CHUNK)
    if whole.peek(4).startswith(b"PK\x03\x04"):
        return _only_member(stream)
    return xopen(whole, "rb", threads=0)


def _only_member(stream: IO[bytes]) -> Any:
    if not stream.seekable():
        raise Unreadable("a zip archive cannot be read from a pipe")
    archive = zipfile.ZipFile(stream)
    files = [
        item for item in archive.infolist() if not (item.is_dir() or item.filename.startswith("__MACOSX"))
    ]
    if any(item.filename in ("xl/workbook.xml", "META-INF/manifest.xml") for item in files):
        raise Unreadable("it is a spreadsheet's own format; save it as CSV")
    if len(files) != 1:
        raise Unreadable(f"the zip archive holds {len(files)} files, not one; unpack it first")
    return archive.open(files[0])


class _Nameless(io.RawIOBase):
    """Makes xopen go by the content: a browser unpacks a download and leaves `.gz` in its name."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._stream.readinto(buffer)
