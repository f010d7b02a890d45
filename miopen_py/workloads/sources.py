"""Where a workload's text is: in a file, on standard input, or in the name itself."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator

from miopen_py.errors import BadProblem, reraise_interruption
from miopen_py.io import reading, typography
from miopen_py.problems.conv import keys
from miopen_py.workloads import lines
from miopen_py.workloads.catalogue import NETWORKS
from miopen_py.workloads.reader import Reader
from miopen_py.workloads.workload import Workload

# Tells a key, a command, JSON or pasted lines from the name of a file that is missing.
_SPELLED_OUT = re.compile(
    r"(?i:\d-\d+-\d+x\d|emb-\d|MIOpenDriver\S* |(conv|AInfer)\w{0,5} +-)|[{\n]|"
    r"MIOpen[(: ]|MIOPEN_\w{1,80}=|miopenStatus|workspace required|No suitable algorithm|"
    r"Error: |access fault"
)


def read_workload(name: str, is_path: bool, may_be_empty: bool) -> Workload:
    try:
        if name == "-":
            if sys.stdin is None:
                raise BadProblem("cannot read standard input: it is closed")
            return _read(reading.chunks(sys.stdin.buffer), "standard input", may_be_empty)
        if is_path or os.path.exists(os.path.expanduser(name)):
            with open(os.path.expanduser(name), "rb") as stream:
                return _read(reading.chunks(stream), name, may_be_empty)
    except (OSError, reading.Unreadable) as error:
        reraise_interruption(error)
        raise BadProblem(f"cannot read {name}: {reading.cause(error)}") from None
    if not (_SPELLED_OUT.search(text := typography.plain(name)) or lines.has_key(text)):
        raise BadProblem(
            f"the workload {name[: keys.LONGEST_KEY]!r} is no existing file, no built-in network "
            f"({', '.join(NETWORKS)}), no MIOpenDriver command and no find-db key such as {keys.EXAMPLE}"
        )
    return _read(iter([name.encode(errors="replace")]), "the workload", may_be_empty)


def _read(content: Iterator[bytes], name: str, may_be_empty: bool) -> Workload:
    reader = Reader(name)
    reader.read(reading.numbered_lines(content, name, reader.skips))
    return reader.workload(may_be_empty)
