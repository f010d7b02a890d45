"""Tells apart the ranks and threads whose lines are interleaved."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime

import attrs

from miopen_py.io.typography import uncoloured
from miopen_py.miopen.log.facts import Log, Observed, Rank
from miopen_py.problems.conv.problem import ConvProblem

_MOST_WRITERS = 65_536
_MOST_RANKS = _MOST_HEADS = 4096

_RANK = re.compile(r"\[(?:rank|default|\d{1,9},)(\d{1,9})\]")
_TASK = re.compile(r" *(\d{1,9}): ")  # as srun labels it
_PROCESS = re.compile(r"pid=(\d{1,9})")
_STAMP = re.compile(r"\((\d{4}-\d\d-\d\dT[\d:.]{8,20})Z?\):")


@attrs.define
class Writer:
    """A line that names no problem is taken to be about its writer's latest."""

    rank: Rank | None = None
    problems: Sequence[ConvProblem] = ()
    earlier: Sequence[ConvProblem] = ()
    _search: tuple[Observed, datetime] | None = None

    def start_search(self, seen: Observed, line: str) -> None:
        seen.searches += 1
        self._search = (seen, start) if (start := _stamp(line)) else None

    def end_search(self, line: str) -> None:
        if self._search and (end := _stamp(line)):
            seen, start = self._search
            seen.search_ms += max((end - start).total_seconds() * 1000, 0)
        self._search = None


class Writers:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._by_marks: dict[tuple[str, ...], Writer] = {}
        self._by_head: dict[str, Writer] = {}  # by the text before "MIOpen"
        self._unmarked = Writer()

    def of(self, line: str) -> Writer:
        """From a line, or its start."""
        head, name, _ = line.partition("MIOpen")
        if not head:
            return self._unmarked
        head = head[:200] if name else head[:24]
        if (writer := self._by_head.get(head)) is None:
            if len(self._by_head) >= _MOST_HEADS:
                self._by_head.clear()
            writer = self._by_head[head] = self._marked(*_marks(head))
        return writer

    def _marked(self, rank: str, marks: tuple[str, ...]) -> Writer:
        if not marks:
            return self._unmarked
        if (writer := self._by_marks.get(marks)) is None:
            if len(self._by_marks) >= _MOST_WRITERS:
                self._by_marks.clear()
            ranks = self._log.ranks
            is_kept = rank and (rank in ranks or len(ranks) < _MOST_RANKS)
            writer = self._by_marks[marks] = Writer(ranks[rank] if is_kept else None)
        return writer

    def note(self, line: str, problems: Sequence[ConvProblem]) -> Writer:
        """The line is about these problems. So are the next lines with no mark, such as the driver's."""
        writer = self._unmarked if line.startswith("MIOpen") else self.of(line)
        if problems is not writer.problems:
            writer.earlier, writer.problems = writer.problems, problems
        self._unmarked.problems = problems
        return writer


def _marks(head: str) -> tuple[str, tuple[str, ...]]:
    """The name of the rank, if it has one, and all that tells its writer from others."""
    head = uncoloured(head)
    ranks = [f"rank {match[1]}" for match in (_RANK.search(head), _TASK.match(head)) if match]
    ranks += [f"pid {pid}" for pid in reversed(_PROCESS.findall(head))] if "pid=" in head else []
    thread = head[:-1].rpartition(" ")[2] if head.endswith(" ") else ""
    return ranks[0] if ranks else "", (*ranks, thread) if thread.isdecimal() else tuple(ranks)


def _stamp(line: str) -> datetime | None:
    """As MIOPEN_ENABLE_LOGGING_DATE_TIME prints it."""
    try:
        return datetime.fromisoformat(match[1]) if (match := _STAMP.search(line)) else None
    except ValueError:
        return None
