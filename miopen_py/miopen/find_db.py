"""The lines of MIOpen's find-db files.

KEY=solver:time,workspace,algorithm;...                 current
KEY=algorithm:solver,time,workspace,ignored,ignored;... legacy
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Iterator

from finddb import Entry, Record
from miopen_py.io.reading import DAMAGED_LINE
from miopen_py.io.skips import Skips
from miopen_py.problems.conv.keys import LONGEST_KEY

LONGEST_PLAUSIBLE_MS = 100_000

STAGES = {"F": "Fwd", "B": "BwdData", "W": "BwdWeights"}
# Each name maps to itself, so that millions of entries share a few strings.
_ALGORITHMS = {
    (name := f"miopenConvolution{stage}Algo{kind}"): name
    for stage in STAGES.values()
    for kind in ("GEMM", "Direct", "FFT", "Winograd", "ImplicitGEMM")
}
_NEWER_ALGORITHM = re.compile(rf"miopenConvolution({'|'.join(STAGES.values())})Algo\w{{1,40}}", re.ASCII)
# Wider than what a problem can be: obsolete keys are kept, for `db check` to list.
KEY = re.compile(
    r"\d+(?:-\d+){2,3}-\d+(?:x\d+){1,2}(?:-\d+){4,5}(?:-\d+(?:x\d+){1,2}){3}-\d+"
    r"(?:-[A-Z]{4,5}c?){1,3}-(?:[A-Z]+\d+){1,3}-(?P<direction>[FBW])(?:_\w+)?",
    re.ASCII,
)
SOLVER = re.compile(r"[A-Za-z_][!-+\--9<>-~]{0,199}")  # printable, with none of the separators , : ; =


def values(
    lines: Iterable[tuple[int, str]], key_shape: re.Pattern[str], name: str, skips: Skips
) -> Iterator[tuple[int, str, str]]:
    """The number, key and value of each line of a text database. Of a repeated key, the first."""
    seen: dict[str, None] = {}  # the garbage collector would walk a set of millions again and again
    for number, line in lines:
        key, _, value = line.partition("=")
        key, value = key.strip(" \t\ufeff"), value.strip(" \t\x1a")
        if len(key) > LONGEST_KEY or not key_shape.fullmatch(key):
            if line.strip(" \t\ufeff\x1a"):
                skips.fault(DAMAGED_LINE, name, number, f"{reprlib.repr(key)} is not a key")
        elif not value or "=" in value:
            skips.fault(DAMAGED_LINE, name, number, "it has two keys" if value else "its key has no entries")
        elif key in seen:
            skips.fault("repeated key", name, number, "its key was given before, and the first one counts")
        else:
            seen[key] = None
            yield number, key, value


def entries(value: str, name: str, number: int, skips: Skips) -> tuple[Entry, ...]:
    """The sound entries of a value, fastest first. Of a repeated solver, the first."""
    found: dict[str, Entry] = {}
    for text in value.split(";"):
        try:
            if text := text.strip():
                entry = _entry(text)
                found.setdefault(entry.solver, entry)
        except ValueError as error:
            skips.fault("damaged entry", name, number, f"the entry {reprlib.repr(text)} {error}")
    return tuple(sorted(found.values(), key=lambda entry: entry.order))


def _entry(text: str) -> Entry:
    head, _, tail = text.partition(":")
    words = tail.split(",")
    if len(words) < 3:
        raise ValueError("is not solver:time,workspace,algorithm")
    algorithm, (solver, time, workspace) = head, words[:3]
    if head not in _ALGORITHMS:
        solver, (time, workspace, algorithm) = head, words[:3]
    if not SOLVER.fullmatch(solver):
        raise ValueError("has no solver's name")
    try:
        time_ms, nbytes = float(time), int(workspace)
    except ValueError:
        raise ValueError("has a time or workspace that is no number") from None
    if not (abs(time_ms) < 1e39 and 0 <= nbytes < 2**63):
        raise ValueError("has a time or workspace out of range")
    return Entry(solver, None, time_ms, nbytes, "", _ALGORITHMS.get(algorithm) or _newer(algorithm.strip()))


def _newer(algorithm: str) -> str:
    cut_short = algorithm not in _ALGORITHMS and any(known.startswith(algorithm) for known in _ALGORITHMS)
    if cut_short or not _NEWER_ALGORITHM.fullmatch(algorithm):
        raise ValueError("has no algorithm's name")
    return algorithm


def line(record: Record) -> str | None:
    """In the current format; None if MIOpen could make no use of the record."""
    usable = [
        f"{entry.solver}:{_number(entry.time_ms)},{entry.workspace},{entry.algorithm}"
        for entry in record.entries
        if entry.time_ms is not None and SOLVER.fullmatch(entry.solver)
        if _NEWER_ALGORITHM.fullmatch(entry.algorithm)
    ]
    return f"{record.key}={';'.join(usable)}\n" if usable and KEY.fullmatch(record.key) else None


def _number(value: float) -> str:
    """As MIOpen prints it, with six digits, unless that would lose some."""
    short = f"{value:g}"
    return short if float(short) == value else repr(value)
