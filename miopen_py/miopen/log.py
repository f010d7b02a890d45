"""What a log says beyond its commands: the device, and each problem's solver, time and workspace."""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import attrs

from miopen_py.errors import BadProblem
from miopen_py.io.typography import uncoloured
from miopen_py.miopen.names import MiopenDevice, MiopenFile
from miopen_py.problems.conv import keys
from miopen_py.problems.conv.problem import ConvProblem

_MOST_WRITERS = 65_536
_MOST_LISTED = 16

_TIME = r"(?P<time>\d{1,12}(?:\.\d{1,20})?(?:e[-+]?\d{1,2})?)"
_STAGE = r"(?P<stage>Forward|Backward Data|Backward Weights)"
_DIRECTIONS = {
    "FW": "fwd",
    "BWD": "bwd",
    "BWrW": "wrw",
    "Forward": "fwd",
    "Backward Data": "bwd",
    "Backward Weights": "wrw",
}
_CHOSEN = re.compile(
    rf"(?P<stage>FW|BWD|BWrW) Chosen Algorithm: (?P<solver>.{{1,200}}?) ?, (?P<bytes>\d{{1,19}}), {_TIME}"
)
_SOLUTION = re.compile(rf"{_STAGE} Conv\. Algorithm: -?\d+, Solution: \d+/(?P<solver>\S{{1,200}})")
_ELAPSED = re.compile(rf"GPU Kernel Time {_STAGE} Conv\. Elapsed: {_TIME} ms")
_FAILED = re.compile(r"(?P<stage>Forward|Backward) Convolution(?P<part> Data| Weights)? FAILED")
_REFUSED = re.compile(
    r"Solver <(?P<solver>.{1,200}?)>, workspace required: (?P<required>\d{1,19}), "
    r"provided ptr: \S{1,20} size: (?P<provided>\d{1,19})"
)
_KEY = re.compile(r"[ \"'](\d{1,10}-\d{1,10}-\d{1,10}-[-\w]{30,300})")
_DEVICE = re.compile(r"Raw device name: (gfx[\w:+-]{1,40})")
_DATABASE = re.compile(r"gfx[\w.-]{1,120}\.u?fdb\.txt")
_VERSION = re.compile(r"MIOpen version (\d[\w.-]{0,60})")
_FIND_MODE = re.compile(r"MIOPEN_FIND_MODE = (\w{1,30})")
# What tells apart the ranks and threads whose lines are interleaved.
_WRITER = re.compile(r"\[(?:rank|default|\d{1,9},)\d{1,9}\]|pid=\d+|^ *\d{1,9}:(?= )|\b\d{1,9}(?= MIOpen)")


@attrs.define
class Observed:
    """What happened to one problem. Where the log says it twice, the later line counts."""

    solver: str | None = None  # a name, or an id in digits
    time_ms: float | None = None
    workspace: int | None = None
    measured: bool | None = None  # False after a fallback, which makes its times up; None if unclear
    refusals: dict[str, tuple[int, int]] = attrs.field(factory=dict)  # solver -> bytes required, provided
    failed: bool = False
    measuring: bool | None = None  # what `measured` will be for the next time that is logged


class Log:
    """Lines that name no problem are taken to be about the latest one of the same rank or thread."""

    def __init__(self) -> None:
        self.devices: list[MiopenDevice] = []
        self.version: str | None = None
        self.find_mode: str | None = None
        self.observed: dict[str, Observed] = defaultdict(Observed)  # by key
        self.mentioned: dict[str, ConvProblem] = {}  # by key alone, as in "Looking for key"
        # By a command's key: the problem that MIOpen then looked up, where the command could not say it all.
        self.corrections: dict[str, ConvProblem] = {}
        # Whose commands these are is worked out only when a line needs it, as most logs have none that do.
        self._recent: deque[tuple[str, Sequence[ConvProblem]]] = deque(maxlen=4096)
        self._latest: dict[tuple[str, ...], Sequence[ConvProblem]] = {}

    def note_problems(self, prefix: str, problems: Sequence[ConvProblem]) -> None:
        self._recent.append((prefix, problems))

    def read(self, line: str) -> bool:
        """Whether the line said anything of use."""
        if "Chosen Algorithm" in line:
            return self._read_choice(_CHOSEN.search(uncoloured(line)))
        if ("Conv. " in line or "FAILED" in line) and self._read_driver_result(uncoloured(line)):
            return True
        if "workspace required" in line and (match := _REFUSED.search(uncoloured(line))):
            for seen in self._subjects(line):
                if len(seen.refusals) < _MOST_LISTED:
                    seen.refusals[match["solver"]] = int(match["required"]), int(match["provided"])
            return True
        if "Fallback]" in line or "[EvaluateInvokers]" in line:
            for seen in self._subjects(line):
                seen.measuring = "Fallback]" not in line
            return True
        if "MIOpen version" in line or "MIOPEN_FIND_MODE" in line:
            return self._read_settings(line)
        named_key = "-N" in line and self._read_key(line)
        return ("gfx" in line and self._read_device(line)) or named_key

    def _read_choice(self, match: re.Match[str] | None) -> bool:
        if match is None:
            return False
        for seen in self._subjects(match.string, match["stage"]):
            seen.solver, seen.workspace, seen.time_ms = (
                match["solver"],
                int(match["bytes"]),
                float(match["time"]),
            )
            seen.measured, seen.measuring = seen.measuring, None
        return True

    def _read_driver_result(self, line: str) -> bool:
        if match := _SOLUTION.search(line):
            for seen in self._subjects(line, match["stage"]):
                seen.solver = match["solver"]
        elif match := _ELAPSED.search(line):
            for seen in self._subjects(line, match["stage"]):
                seen.time_ms, seen.measured = float(match["time"]), True
        elif match := _FAILED.search(line):
            for seen in self._subjects(line, match["stage"] + (match["part"] or "")):
                seen.failed = True
        return match is not None

    def _read_key(self, line: str) -> bool:
        problem = _problem(match[1]) if (match := _KEY.search(line)) else None
        if problem is not None:
            self.mentioned.setdefault(problem.key, problem)
            if len(latest := self._latest_of(line)) == 1 and _completes(problem, latest[0]):
                self.corrections[latest[0].key] = problem
            self.note_problems(line, (problem,))
        return problem is not None

    def _read_device(self, line: str) -> bool:
        device = None
        if match := _DEVICE.search(line):
            device = MiopenDevice.parse(match[1])
        elif match := _DATABASE.search(line):
            device = _owner(match[0])
        if device is not None and device not in self.devices and not any(map(device.covers, self.devices)):
            vaguer = [known for known in self.devices if known.covers(device)]
            self.devices = [known for known in (*self.devices, device) if known not in vaguer][:_MOST_LISTED]
        return device is not None

    def _read_settings(self, line: str) -> bool:
        if match := _VERSION.search(line):
            self.version = match[1].rstrip(".")
        elif match := _FIND_MODE.search(line):
            self.find_mode = match[1]
        return match is not None

    def corrected(self, problem: ConvProblem) -> ConvProblem:
        return problem if problem.key in self.mentioned else self.corrections.get(problem.key, problem)

    def _latest_of(self, line: str) -> Sequence[ConvProblem]:
        if len(self._latest) > _MOST_WRITERS:
            self._latest.clear()
        while self._recent:
            prefix, problems = self._recent.popleft()
            self._latest[_writer(prefix)] = self._latest[()] = problems
        return self._latest.get(_writer(line), ())

    def _subjects(self, line: str, stage: str | None = None) -> list[Observed]:
        problems = self._latest_of(line)
        if stage is not None and not (len(problems) == 1 and problems[0].transposed):
            problems = [problem for problem in problems if problem.direction == _DIRECTIONS.get(stage)]
        return [self.observed[problems[0].key]] if len(problems) == 1 else []


def _completes(looked_up: ConvProblem, commanded: ConvProblem) -> bool:
    """A logged command leaves out casts, TF32 and a transposed convolution's output padding."""
    if looked_up.key.startswith(f"{commanded.key}_c"):
        return True
    if not commanded.transposed or looked_up.key == commanded.key:
        return False
    ours, theirs = keys.parse(commanded.key).fields, keys.parse(looked_up.key).fields
    return ours == theirs._replace(size=ours.size)


def _writer(line: str) -> tuple[str, ...]:
    before, name, _ = line.partition("MIOpen")
    return _writer_in(before[:200] + name if name else line[:100])


@lru_cache(maxsize=1024)
def _writer_in(prefix: str) -> tuple[str, ...]:
    return tuple(_WRITER.findall(uncoloured(prefix)))


@lru_cache(maxsize=16384)
def _problem(word: str) -> ConvProblem | None:
    with suppress(BadProblem):
        return ConvProblem.from_key(word)
    return None


@lru_cache(maxsize=64)
def _owner(file_name: str) -> MiopenDevice | None:
    named = MiopenFile.named(Path(file_name))
    return named.device if named else None
