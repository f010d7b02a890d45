"""Loads and saves workloads."""

from __future__ import annotations

import os
import re
import reprlib
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from miopen_py.conv import keys
from miopen_py.conv.problem import ConvProblem
from miopen_py.errors import BadProblem, Error, WorkloadWarning
from miopen_py.workloads.lines import format_line, parse_line
from miopen_py.workloads.networks import NETWORKS
from miopen_py.workloads.text import numbered_lines
from miopen_py.workloads.workload import Workload


def load_workload(
    workload: str | os.PathLike[str],
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    direction: str | None = None,
) -> Workload:
    """The unique problems of a built-in network's name, a file, "-" for standard input, or a key.

    The keywords replace those fields in every problem.
    """
    return Workload(_read(workload)).overridden(batch=batch, dtype=dtype, layout=layout, direction=direction)


def save_workload(problems: ConvProblem | Iterable[ConvProblem], path: str | os.PathLike[str]) -> None:
    """Write a file that `load_workload` reads back exactly, counts included."""
    listed = [problems] if isinstance(problems, ConvProblem) else problems
    counted = listed.items() if isinstance(listed, Workload) else [(problem, 1) for problem in listed]
    if strangers := [problem for problem, _ in counted if not isinstance(problem, ConvProblem)]:
        raise BadProblem(f"a workload file holds convolution problems, not {reprlib.repr(strangers[0])}")
    text = "".join(format_line(problem, count) + "\n" for problem, count in Workload(counted).items())
    try:
        Path(path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _read(workload: Any) -> Iterator[tuple[Any, int]]:
    if not isinstance(workload, str | os.PathLike):
        raise BadProblem(f"a workload is a name, a path or a key, not {reprlib.repr(workload)}")
    name = os.fsdecode(workload)
    network = NETWORKS.get(re.sub(r"[-_ ]", "", name.lower())) if isinstance(workload, str) else None
    if network is not None:
        yield from ((problem, 1) for problem in network())
    elif name == "-":
        yield from _read_stream(sys.stdin.buffer, "standard input")
    elif isinstance(workload, os.PathLike) or os.path.exists(os.path.expanduser(name)):
        try:
            with open(os.path.expanduser(name), "rb") as stream:
                yield from _read_stream(stream, name)
        except OSError as error:
            raise BadProblem(f"cannot read {name}: {error.strerror}") from None
    elif found := parse_line(name):
        yield from found
    else:
        raise BadProblem(
            f"the workload {name[: keys.LONGEST_KEY]!r} is no existing file, no built-in network "
            f"({', '.join(NETWORKS)}) and no find-db key such as {keys.EXAMPLE}"
        )


def _read_stream(stream: IO[bytes], name: str) -> Iterator[tuple[Any, int]]:
    """Text above the first problem is a title. Below it, text is skipped with a warning."""
    started, skipped, first_skipped = False, 0, ""
    for number, line in numbered_lines(stream, name):
        try:
            found = parse_line(line)
        except BadProblem as error:
            raise BadProblem(f"{name}, line {number}: {error}") from None
        if found:
            started = True
            yield from found
        elif found is None and (started or re.match(r"\s*\d+-\d+-\d+-", line)):
            skipped += 1
            first_skipped = first_skipped or f"line {number}: {reprlib.repr(line.strip())}"
    if not started:
        raise BadProblem(f"{name} holds no problem; expected lines such as {keys.EXAMPLE}")
    if skipped:
        message = f"{name}: skipped {skipped} of its lines that hold no problem, first {first_skipped}"
        warnings.warn(message, WorkloadWarning, stacklevel=2)
