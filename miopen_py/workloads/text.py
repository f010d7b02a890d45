"""Reads lines from text as people save it: any Unicode encoding, any line ending."""

from __future__ import annotations

import codecs
import io
from collections.abc import Iterator
from typing import IO

from miopen_py.errors import BadProblem

LONGEST_LINE = 65_536

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def numbered_lines(stream: IO[bytes], name: str) -> Iterator[tuple[int, str]]:
    buffered = io.BufferedReader(stream)  # type: ignore[type-var]
    text = io.TextIOWrapper(buffered, _encoding(buffered.peek(4)), errors="replace")
    try:
        number = 0
        while line := text.readline(LONGEST_LINE + 1):
            number += 1
            if len(line.rstrip("\n")) > LONGEST_LINE:
                raise BadProblem(f"{name}, line {number}: longer than {LONGEST_LINE} characters")
            yield number, line.rstrip("\n")
    finally:
        if not stream.closed:
            text.detach().detach()


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    if len(start) >= 2 and start[:2].count(0) == 1:  # UTF-16 with no mark: half of an ASCII letter is zero
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"
