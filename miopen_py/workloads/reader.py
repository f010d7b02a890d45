"""Gathers problems from lines of any mix: keys, JSON, driver commands and whole logs."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Iterable

from miopen_py.contracts.listed import ListedProblem
from miopen_py.errors import BadProblem
from miopen_py.io import reading, typography
from miopen_py.io.reading import DAMAGED_LINE
from miopen_py.io.skips import Skips
from miopen_py.miopen import pasted
from miopen_py.miopen.log.reader import MAYBE_EVIDENCE, OTHER_TEXT, LogReader
from miopen_py.miopen.pasted import DRIVER
from miopen_py.problems.conv import keys
from miopen_py.workloads import lines
from miopen_py.workloads.workload import Workload

_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_JSON_INSIDE = re.compile(r"""\s*(["{}\[\]]|(-?[\d.e+-]+|true|false|null),?\s*$)""")
_MAYBE_KEY = re.compile(r"[-\u2010-\u2015\u2212\uff0d]\d+([xX\xd7\uff58]|tables\.)")
_MAYBE_USEFUL = re.compile(rf'-\d+x|"(?:key|filter|tables)"|{MAYBE_EVIDENCE.pattern}')
_NO_CONTENT = re.compile(r"""[\s,;|"'`\[\]\ufeff\u200b\x1a-]*(#|$)""")


class Reader:
    """A log is full of other text. In a list, it is a title above the first problem and a fault below."""

    def __init__(self, name: str) -> None:
        self.skips = Skips()
        self._name = name
        self._tallies: dict[ListedProblem, list[int]] = {}  # calls, then finds
        self._logs = LogReader(name, self.skips, self._tallies)
        self._faults_unless_log = Skips()
        self._number, self._unfinished = 0, ""

    @property
    def _is_log(self) -> bool:
        return self._logs.is_log or self._logs.has_commands

    def read(self, numbered: Iterable[tuple[int, str]]) -> None:
        passed_over = 0
        try:
            for number, line in numbered:
                line = line.replace("\xa0", " ")  # as in a log copied from a web page
                # Nearly all of a long log is the program's own output and the same calls over again.
                if self._logs.is_log and not self._unfinished:
                    if "MIOpen" not in line:
                        if not _MAYBE_USEFUL.search(line):
                            passed_over += 1
                            continue
                    elif self._logs.takes_routine(line):
                        continue
                self._gather(number, line)
        except reading.Unreadable as error:
            if not self._tallies:
                raise
            self.skips.fault("unreadable end", self._name, number, f"nothing after it can be read: {error}")
        self._finish()
        self.skips.counts += Counter({OTHER_TEXT: passed_over})

    def _gather(self, number: int, line: str) -> None:
        """Joins a command continued with backslashes, or a JSON object spread over lines."""
        text = typography.uncoloured(line)
        if self._unfinished and (joined := _joined(self._unfinished, text)) is not None:
            text = joined
        else:
            self._finish()
            self._number = number
        self._unfinished = text
        if not self._goes_on(text):
            self._finish()

    def _finish(self) -> None:
        if self._unfinished:
            self._read_line(self._unfinished)
            self._unfinished = ""

    def workload(self, may_be_empty: bool = False) -> Workload:
        counted = self._logs.counted()
        if not self._is_log:
            self.skips.absorb(self._faults_unless_log)
        elif strays := self._faults_unless_log.counts.total():
            self.skips.counts[OTHER_TEXT] += strays
        if not (counted or (may_be_empty and self._logs.log.says_anything)):
            expected = (
                f"expected keys such as {keys.EXAMPLE}, or the MIOpenDriver commands that MIOpen "
                "writes to standard error with MIOPEN_ENABLE_LOGGING_CMD=1"
            )
            raise BadProblem(f"{self._name} holds no problem; {expected}{self.skips.explanation()}")
        return Workload(counted, self.skips, self._logs.log)

    def _goes_on(self, line: str) -> bool:
        if "\\" in line[-4:] and line.rstrip().endswith("\\"):
            return len(line) < reading.LONGEST_LINE and (DRIVER in line or bool(pasted.NAMELESS.match(line)))
        if self._is_log or "{" not in line or not _JSON_START.match(line):
            return False
        return len(line) < reading.LONGEST_LINE and ("}" not in line or line.count("{") > line.count("}"))

    def _read_line(self, line: str) -> None:
        if "{" in line and '"key"' in line and _JSON_START.match(line):  # `find --json` has commands inside
            self._read_listed(line)
        elif self._logs.takes(self._number, line):
            pass
        elif _MAYBE_KEY.search(line) or (
            "{" in line
            and (not self._is_log or '"filter"' in line or '"tables"' in line)
            and _JSON_START.match(line)
        ):
            self._read_listed(line)
        else:
            self._pass_over(line)

    def _read_listed(self, line: str) -> None:
        try:
            found = lines.parse_line(line)
        except BadProblem as error:
            skips = self._faults_unless_log if _JSON_START.match(line) else self.skips
            skips.fault(DAMAGED_LINE, self._name, self._number, error)
            return
        if not found:
            self._pass_over(line)
        for problem, count in found:
            self._tallies.setdefault(problem, [0, 0])[0] += count

    def _pass_over(self, line: str) -> None:
        if self._is_log:
            self.skips.counts[OTHER_TEXT] += 1
        elif (self._tallies or re.match(r"\s*\d+-\d+-\d+-", line)) and not _NO_CONTENT.match(line):
            shown = reprlib.repr(line.strip())
            self._faults_unless_log.fault(OTHER_TEXT, self._name, self._number, f"{shown} is no problem")


def _joined(start: str, line: str) -> str | None:
    """None if the line is not the sequel."""
    if (start := start.rstrip()).endswith("\\"):
        return f"{start[:-1]} {line.lstrip('> ')}"
    return start + line.strip() if _JSON_INSIDE.match(line) else None
