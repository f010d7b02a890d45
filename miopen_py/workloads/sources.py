"""Where a workload's text is: in a file, on standard input, or in the name itself."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from miopen_py.errors import BadProblem, WorkloadWarning
from miopen_py.io import reading, typography
from miopen_py.problems.conv import keys
from miopen_py.workloads.catalogue import NETWORKS
from miopen_py.workloads.reader import Reader
from miopen_py.workloads.workload import Workload

# Tells a key, a command or JSON from the name of a file that is missing.
_SPELLED_OUT = re.compile(r"\d-\d+-\d+x\d|emb-\d|MIOpenDriver\S* |(conv|AInfer)\w{0,5} +-|\{", re.IGNORECASE)


def read_workload(name: str, is_path: bool) -> Workload:
    try:
        if name == "-":
            return _read(reading.chunks(sys.stdin.buffer), "standard input")
        if is_path or os.path.exists(os.path.expanduser(name)):
            with open(os.path.expanduser(name), "rb") as stream:
                return _read(reading.chunks(stream), name)
    except (OSError, reading.Unreadable) as error:
        raise BadProblem(f"cannot read {name}: {reading.cause(error)}") from None
    if not _SPELLED_OUT.search(typography.plain(name)):
        raise BadProblem(
            f"the workload {name[: keys.LONGEST_KEY]!r} is no existing file, no built-in network "
            f"({', '.join(NETWORKS)}), no MIOpenDriver command and no find-db key such as {keys.EXAMPLE}"
        )
    return _read(iter([name.encode(errors="replace")]), "the workload")


def _read(content: Iterator[bytes], name: str) -> Workload:
    reader = Reader(name)
    reader.read(reading.numbered_lines(content, name, reader.skips))
    workload = reader.workload()
    workload.skips.warn(WorkloadWarning)
    return workload
