"""Loads and saves workloads."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from miopen_py.contracts.listed import ListedProblem
from miopen_py.errors import BadProblem
from miopen_py.workloads.catalogue import named
from miopen_py.workloads.overrides import overridden
from miopen_py.workloads.workload import Workload


def load_workload(
    workload: str | os.PathLike[str],
    *,
    batch: int | None = None,
    dtype: str | None = None,
    layout: str | None = None,
    direction: str | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Workload:
    """The unique problems of a built-in network's name, a file, "-" for standard input, a key or a command.

    A file lists problems or is a log of MIOpen. Each damaged line is a `WorkloadWarning`.

    The keywords replace those fields in every problem.
    """
    if not isinstance(workload, str | os.PathLike):
        raise BadProblem(f"a workload is a name, a path, a key or a command, not {reprlib.repr(workload)}")
    if shapes:
        raise BadProblem("only an ONNX model has inputs whose shapes can be given")
    if (network := named(workload)) is not None:
        found = Workload((problem, 1) for problem in network.layers())
        direction = network.direction if direction is None else direction
    else:
        from miopen_py.workloads.sources import read_workload

        found = read_workload(os.fsdecode(workload), is_path=isinstance(workload, os.PathLike))
    return overridden(found, direction, batch=batch, dtype=dtype, layout=layout)


def save_workload(problems: ListedProblem | Iterable[ListedProblem], path: str | os.PathLike[str]) -> None:
    """Write a file that `load_workload` reads back exactly, counts included."""
    from miopen_py.io.writing import write_text
    from miopen_py.workloads.lines import format_line

    listed = problems if isinstance(problems, Iterable) and not isinstance(problems, str) else [problems]
    counted: list[tuple[Any, int]]
    counted = listed.items() if isinstance(listed, Workload) else [(problem, 1) for problem in listed]
    if strangers := [problem for problem, _ in counted if not isinstance(problem, ListedProblem)]:
        raise BadProblem(
            f"a workload file holds convolutions and embeddings, not {reprlib.repr(strangers[0])}"
        )
    text = "".join(format_line(problem, count) + "\n" for problem, count in Workload(counted).items())
    write_text(Path(os.path.expanduser(path)), text)
