"""Gathers problems from lines of any mix: keys, JSON, driver commands and whole logs."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable

from miopen_py.conv import keys
from miopen_py.conv.problem import ConvProblem
from miopen_py.errors import BadProblem
from miopen_py.files import reading, typography
from miopen_py.files.reading import DAMAGED_LINE
from miopen_py.files.skips import Skips
from miopen_py.miopen import pasted
from miopen_py.miopen.driver import Command
from miopen_py.miopen.log import Log
from miopen_py.miopen.pasted import DRIVER
from miopen_py.workloads import lines
from miopen_py.workloads.workload import Workload

OTHER_TEXT = "other text"

_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_JSON_INSIDE = re.compile(r"""\s*(["{}\[\]]|(-?[\d.e+-]+|true|false|null),?\s*$)""")
_MAYBE_KEY = re.compile(r"[-\u2010-\u2015\u2212\uff0d]\d+[xX\xd7\uff58]")
_NO_CONTENT = re.compile(r"""[\s,;|"'`\[\]\ufeff\u200b\x1a-]*(#|$)""")


class Reader:
    """A log is full of other text. In a list, it is a title above the first problem and a fault below."""

    def __init__(self, name: str) -> None:
        self.skips = Skips()
        self._name, self._log = name, Log()
        self._tallies: dict[ConvProblem, list[int]] = {}  # calls, then finds
        self._is_log = False
        self._faults_unless_log = Skips()
        self._typed: Command | None = None  # which the driver is about to echo
        self._number = 0

    def read(self, numbered: Iterable[tuple[int, str]]) -> None:
        unfinished = ""
        try:
            for number, line in numbered:
                if "\x1b" in line:
                    line = typography.uncoloured(line)
                if unfinished and (joined := self._continued(unfinished, line)) is not None:
                    line = joined
                else:
                    if unfinished:
                        self._read_line(unfinished)
                    self._number = number
                unfinished = line if self._goes_on(line) else ""
                if not unfinished:
                    self._read_line(line)
        except reading.Unreadable as error:
            if not self._tallies:
                raise
            self._fault(f"nothing after it can be read: {error}", "unreadable end")
        if unfinished:
            self._read_line(unfinished)

    def workload(self) -> Workload:
        """MIOpen logs a problem when it is found and again at each call, so finds count only if alone."""
        counted = [(problem, calls or finds) for problem, (calls, finds) in self._tallies.items()]
        known = {problem.key for problem in self._tallies} if self._log.mentioned else set()
        counted += [(problem, 1) for key, problem in self._log.mentioned.items() if key not in known]
        if not self._is_log:
            self.skips.absorb(self._faults_unless_log)
        elif strays := self._faults_unless_log.counts.total():
            self.skips.counts[OTHER_TEXT] += strays
        if not counted:
            expected = f"expected MIOpenDriver commands or keys such as {keys.EXAMPLE}"
            raise BadProblem(f"{self._name} holds no problem; {expected}{self.skips.explanation()}")
        return Workload(counted, self.skips, self._log)

    def _goes_on(self, line: str) -> bool:
        if "\\" in line[-4:] and line.rstrip().endswith("\\"):
            return len(line) < reading.LONGEST_LINE and (DRIVER in line or bool(pasted.NAMELESS.match(line)))
        if self._is_log or "{" not in line or not _JSON_START.match(line):
            return False
        return len(line) < reading.LONGEST_LINE and ("}" not in line or line.count("{") > line.count("}"))

    def _continued(self, start: str, line: str) -> str | None:
        if (start := start.rstrip()).endswith("\\"):
            return f"{start[:-1]} {line.lstrip('> ')}"
        return start + line.strip() if _JSON_INSIDE.match(line) else None

    def _read_line(self, line: str) -> None:
        if "{" in line and '"key"' in line and _JSON_START.match(line):  # `find --json` has commands inside
            self._read_listed(line)
        elif DRIVER in line:
            self._read_commands(line)
        elif "MIOpen(" in line or "MIOpen:" in line:
            self._is_log = True
            if not self._log.read(line):
                self.skips.counts[OTHER_TEXT] += 1
        elif self._is_log and " Conv" in line and self._log.read(line):
            pass
        elif ("conv" in line or "AInfer" in line) and (start := pasted.NAMELESS.match(line)):
            self._read_commands(f"{start[0]}{DRIVER} {line[start.end() :]}")
        elif _MAYBE_KEY.search(line) or (
            "{" in line and (not self._is_log or '"filter"' in line) and _JSON_START.match(line)
        ):
            self._read_listed(line)
        else:
            self._pass_over(line)

    def _read_commands(self, line: str) -> None:
        prefix, *tails = line.split(DRIVER)
        count, found = pasted.count(prefix), False
        for tail in tails:
            command, logged, is_find = pasted.sighting(prefix, tail)
            if command is not None:
                self._is_log = found = True
                if isinstance(command, BadProblem):
                    self._fault(command)
                    self._log.note_problems(prefix, ())
                elif logged or not self._is_echo(command, prefix):
                    self._take(command, prefix, count, logged, is_find)
            prefix = tail
        if not found:
            self._pass_over(line)

    def _is_echo(self, command: Command, prefix: str) -> bool:
        """The driver repeats its arguments under its bare name, with no path or prompt."""
        bare = not prefix.strip() or bool(re.search(r"-\w+ \w+ $", prefix[-40:]))
        echo, self._typed = bare and command == self._typed, None if bare else command
        return echo

    def _take(self, command: Command, prefix: str, count: int, logged: bool, is_find: bool) -> None:
        if command.omitted:
            self.skips.counts[command.omitted] += count
            return
        if command.doubt:
            self.skips.remark(self._name, self._number, command.doubt)
        self._log.note_problems(prefix, command.problems)
        for problem in command.problems:
            self._tallies.setdefault(problem, [0, 0])[is_find] += count
            if logged and command.solver:
                self._log.observed[problem.key].solver = command.solver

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

    def _fault(self, message: object, cause: str = DAMAGED_LINE) -> None:
        self.skips.fault(cause, self._name, self._number, message)
