"""Loads and saves workloads."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from miopen_py.errors import BadProblem
from miopen_py.keys import KeyedProblem
from miopen_py.workloads.networks import NETWORKS
from miopen_py.workloads.recommenders import dlrm
from miopen_py.workloads.workload import Workload


def load_workload(
    workload: str | os.PathLike[str],
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    direction: str | None = None,
) -> Workload:
    """The unique problems of a built-in network's name, a file, "-" for standard input, a key or a command.

    A file lists problems or is a log of MIOpen. Each damaged line is a `WorkloadWarning`.

    The keywords replace those fields in every problem.
    """
    if direction is None and _network(workload) is dlrm:
        direction = "all"  # the backward pass is most of an embedding's time
    return _read(workload).overridden(batch=batch, dtype=dtype, layout=layout, direction=direction)


def save_workload(problems: KeyedProblem | Iterable[KeyedProblem], path: str | os.PathLike[str]) -> None:
    """Write a file that `load_workload` reads back exactly, counts included."""
    from miopen_py.files.writing import write_text
    from miopen_py.workloads.lines import format_line

    listed = [problems] if isinstance(problems, KeyedProblem) else problems
    counted = listed.items() if isinstance(listed, Workload) else [(problem, 1) for problem in listed]
    if strangers := [problem for problem, _ in counted if not isinstance(problem, KeyedProblem)]:
        raise BadProblem(
            f"a workload file holds convolutions and embeddings, not {reprlib.repr(strangers[0])}"
        )
    text = "".join(format_line(problem, count) + "\n" for problem, count in Workload(counted).items())
    write_text(Path(path), text)


def _network(workload: Any) -> Callable[[], Iterable[KeyedProblem]] | None:
    return NETWORKS.get(re.sub(r"[-_ ]", "", workload.lower())) if isinstance(workload, str) else None


def _read(workload: Any) -> Workload:
    if not isinstance(workload, str | os.PathLike):
        raise BadProblem(f"a workload is a name, a path, a key or a command, not {reprlib.repr(workload)}")
    if (network := _network(workload)) is not None:
        return Workload((problem, 1) for problem in network())
    from miopen_py.workloads.sources import read_workload

    return read_workload(os.fsdecode(workload), is_path=isinstance(workload, os.PathLike))
