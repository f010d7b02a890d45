"""Gathers problems from lines of any mix: keys, JSON, driver commands and whole logs."""

from __future__ import annotations

import re
import reprlib
from collections import Counter
from collections.abc import Iterable, Sequence

from miopen_py.contracts.listed import ListedProblem
from miopen_py.errors import BadProblem
from miopen_py.io import reading, typography
from miopen_py.io.reading import DAMAGED_LINE
from miopen_py.io.skips import Skips
from miopen_py.miopen import pasted
from miopen_py.miopen.driver import Command
from miopen_py.miopen.log import Log
from miopen_py.miopen.pasted import DRIVER
from miopen_py.problems.conv import keys
from miopen_py.problems.conv.problem import ConvProblem
from miopen_py.workloads import lines
from miopen_py.workloads.workload import Workload

OTHER_TEXT = "other text"

_MOST_CALLS = 20_000
_LONGEST_CALL = 1000
_JSON_START = re.compile(r"\s*(\[\s*)?\{")
_JSON_INSIDE = re.compile(r"""\s*(["{}\[\]]|(-?[\d.e+-]+|true|false|null),?\s*$)""")
_MAYBE_KEY = re.compile(r"[-\u2010-\u2015\u2212\uff0d]\d+([xX\xd7\uff58]|tables\.)")
_MAYBE_USEFUL = re.compile(r'-\d+x|conv\w{0,8} +-|Conv|AInfer|"(?:key|filter|tables)"')
_NO_CONTENT = re.compile(r"""[\s,;|"'`\[\]\ufeff\u200b\x1a-]*(#|$)""")


class Reader:
    """A log is full of other text. In a list, it is a title above the first problem and a fault below."""

    def __init__(self, name: str) -> None:
        self.skips = Skips()
        self._name, self._log = name, Log()
        self._tallies: dict[ListedProblem, list[int]] = {}  # calls, then finds
        self._is_log = False
        self._faults_unless_log = Skips()
        self._typed: Command | None = None  # which the driver is about to echo
        self._number, self._line, self._unfinished = 0, "", ""
        # By a logged line's text after its prefix: its problem, that one's tally, and whether it is a find.
        self._calls: dict[str, tuple[Sequence[ConvProblem], list[int], bool]] = {}

    def read(self, numbered: Iterable[tuple[int, str]]) -> None:
        passed_over = 0
        try:
            for number, line in numbered:
                line = line.replace("\xa0", " ")  # as in a log copied from a web page
                # Nearly all of a long log is the program's own output and the same calls over again.
                if self._is_log and not self._unfinished:
                    if "MIOpen" not in line:
                        if not _MAYBE_USEFUL.search(line):
                            passed_over += 1
                            continue
                    elif self._repeats_a_call(line):
                        continue
                    elif DRIVER not in line and "{" not in line[:2]:
                        passed_over += not self._log.read(line)
                        continue
                self._gather(number, line)
        except reading.Unreadable as error:
            if not self._tallies:
                raise
            self.skips.fault("unreadable end", self._name, number, f"nothing after it can be read: {error}")
        self._finish()
        self.skips.counts += Counter({OTHER_TEXT: passed_over})

    def _repeats_a_call(self, line: str) -> bool:
        prefix, _, call = line.partition(pasted.LOGGED)
        if (known := self._calls.get(call)) is None or DRIVER in prefix:
            return False
        problems, tally, is_find = known
        tally[is_find] += pasted.count(prefix) if prefix[:1].isspace() else 1
        self._log.note_problems(prefix, problems)
        return True

    def _gather(self, number: int, line: str) -> None:
        """Joins a command continued with backslashes, or a JSON object spread over lines."""
        text = typography.uncoloured(line)
        if self._unfinished and (joined := _joined(self._unfinished, text)) is not None:
            text = joined
        else:
            self._finish()
            self._number, self._line = number, line
        self._unfinished = text
        if not self._goes_on(text):
            self._finish()

    def _finish(self) -> None:
        if self._unfinished:
            self._read_line(self._unfinished)
            self._unfinished = ""

    def workload(self) -> Workload:
        """MIOpen logs a problem when it is found and again at each call, so finds count only if alone."""
        counted = [(problem, calls or finds) for problem, (calls, finds) in self._tallies.items()]
        if self._log.corrections:
            counted = [(self._log.corrected(p) if isinstance(p, ConvProblem) else p, n) for p, n in counted]
        known = {problem.key for problem, _ in counted} if self._log.mentioned else set()
        counted += [(problem, 1) for key, problem in self._log.mentioned.items() if key not in known]
        if not self._is_log:
            self.skips.absorb(self._faults_unless_log)
        elif strays := self._faults_unless_log.counts.total():
            self.skips.counts[OTHER_TEXT] += strays
        if not counted:
            expected = (
                f"expected keys such as {keys.EXAMPLE}, or the MIOpenDriver commands that MIOpen "
                "writes to standard error with MIOPEN_ENABLE_LOGGING_CMD=1"
            )
            raise BadProblem(f"{self._name} holds no problem; {expected}{self.skips.explanation()}")
        return Workload(counted, self.skips, self._log)

    def _goes_on(self, line: str) -> bool:
        if "\\" in line[-4:] and line.rstrip().endswith("\\"):
            return len(line) < reading.LONGEST_LINE and (DRIVER in line or bool(pasted.NAMELESS.match(line)))
        if self._is_log or "{" not in line or not _JSON_START.match(line):
            return False
        return len(line) < reading.LONGEST_LINE and ("}" not in line or line.count("{") > line.count("}"))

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
            "{" in line
            and (not self._is_log or '"filter"' in line or '"tables"' in line)
            and _JSON_START.match(line)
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
                    self.skips.fault(DAMAGED_LINE, self._name, self._number, command)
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
            self._log.note_problems(prefix, ())
            return
        if command.doubt:
            self.skips.remark(self._name, self._number, command.doubt)
        self._log.note_problems(prefix, command.problems)
        for problem in command.problems:
            self._tallies.setdefault(problem, [0, 0])[is_find] += count
            if logged and command.solver:
                self._log.observed[problem.key].solver = command.solver
        if logged and len(command.problems) == 1 and not command.doubt:
            self._remember(command.problems, is_find)

    def _remember(self, problems: Sequence[ConvProblem], is_find: bool) -> None:
        call = self._line.partition(pasted.LOGGED)[2]
        whole = self._line.count(DRIVER) == call.count(DRIVER) == 1 and not call.rstrip().endswith("\\")
        if whole and len(call) < _LONGEST_CALL and len(self._calls) < _MOST_CALLS:
            self._calls[call] = problems, self._tallies[problems[0]], is_find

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
