"""Groups commands into segments, and replays those that are captured."""

from __future__ import annotations

import itertools
import threading
import warnings
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import attrs

from miopen_py import settings
from miopen_py.api import resolve_handle
from miopen_py.contracts.target import Step
from miopen_py.errors import BadOperand, PerformanceWarning, describe
from miopen_py.execution import categories
from miopen_py.execution.command import Entry
from miopen_py.handle import Handle

KEPT_RECORDINGS = 16  # of each segment


@attrs.frozen
class Segment:
    """Consecutive commands that are replayed as one, or else run one by one for `reason`."""

    captured: bool
    commands: tuple[Entry, ...]
    reason: str | None = None


class CommandBuffer:
    """A list of calls on fixed arrays. Runs from several threads take turns."""

    def __init__(self, handle: Handle | None = None, capture: str | None = None, min_size: int = 5) -> None:
        self._handle = resolve_handle(handle)
        self._runtime = self._handle.target.runtime
        self._enabled = categories.enabled(capture)
        self._min_size = max(1, settings.count("min_size", min_size, 0))
        self._lock = threading.RLock()
        self._entries: list[Entry] = []
        self._runs: list[Callable[[], Any]] | None = None
        self._workspace: Any = ()
        # By a segment's first and last position.
        self._recordings: dict[tuple[int, int], OrderedDict[Hashable, tuple[Callable[[], Any], Any]]] = {}
        self._failures: dict[tuple[int, int], str] = {}

    def add(self, command: Any, /, *operands: Any, **keywords: Any) -> Any:
        """Append a `Solution`, a `Command` or a plain callable. Returns `out`, allocated if none is given."""
        entry = Entry.of(self._handle.target, command, operands, keywords)
        with self._lock:
            self._entries.append(entry)
            self._runs = None
        return entry.keywords.get("out")

    def replace(self, old: Any, new: Any) -> None:
        """Wherever the array `old` is an operand, use `new`. If any command refuses it, nothing changes."""

        def swapped(entry: Entry) -> Entry:
            operands = tuple(new if value is old else value for value in entry.operands)
            keywords = {name: new if value is old else value for name, value in entry.keywords.items()}
            return Entry.of(self._handle.target, entry.command, operands, keywords)

        with self._lock:
            users = [any(value is old for value in entry.values) for entry in self._entries]
            if not any(users):
                raise BadOperand("the array to replace is no operand of this buffer")
            self._entries = [swapped(e) if uses else e for e, uses in zip(self._entries, users, strict=True)]
            self._runs = None

    @property
    def segments(self) -> list[Segment]:
        with self._lock:
            return [segment for _, segment in self._placed_segments()]

    def run(self) -> None:
        """Run every command in order, on what the arrays hold now."""
        with self._lock:
            if self._runtime.capturing():  # into the caller's own graph
                for entry in self._entries:
                    entry.run()
                return
            if self._runs is not None:
                for run in self._runs:
                    run()
                return
            placed = dict(self._placed_segments())
            self._recordings = {place: kept for place, kept in self._recordings.items() if place in placed}
            self._runs = [self._first_run(place, segment) for place, segment in placed.items()]

    def _reason(self, entry: Entry) -> str | None:
        if entry.category is not None and entry.category not in self._enabled:
            return f'the category {entry.category} is off; capture="+{entry.category}" turns it on'
        return entry.obstacle

    def _placed_segments(self) -> list[tuple[tuple[int, int], Segment]]:
        placed, first = [], 0
        for reason, group in itertools.groupby(self._entries, self._reason):
            commands = tuple(group)
            place = (first, first := first + len(commands))
            if reason is None and len(commands) < self._min_size:
                reason = f"only {len(commands)} capturable in a row, and min_size is {self._min_size}"
            reason = reason or self._failures.get(place)
            placed.append((place, Segment(reason is None, commands, reason)))
        return placed

    def _first_run(self, place: tuple[int, int], segment: Segment) -> Callable[[], Any]:
        """Run a segment on its present operands, and return what runs it again."""
        eager = partial(_in_turn, [entry.run for entry in segment.commands])
        if not (segment.captured or any(entry.is_native for entry in segment.commands)):
            eager()
            return eager
        kept = self._recordings.setdefault(place, OrderedDict())
        key = tuple(id(value) for entry in segment.commands for value in entry.values)
        if key in kept:
            kept.move_to_end(key)
            kept[key][0]()
            return kept[key][0]
        eager()  # whatever a command sets up at its first call must not be recorded
        try:
            replay = self._record(segment) if segment.captured else self._link(segment)
        except Exception as error:
            if not segment.captured:
                return eager
            if not self._failures:
                message = f"a command buffer runs eagerly, since its capture failed: {describe(error)}"
                warnings.warn(message, PerformanceWarning, stacklevel=4)
            self._failures[place] = f"its capture failed: {describe(error)}"
            return eager
        kept[key] = (replay, segment)  # the segment keeps alive the arrays whose ids are the key
        if len(kept) > KEPT_RECORDINGS:
            kept.popitem(last=False)
        return replay

    def _record(self, segment: Segment) -> Callable[[], Any]:
        return self._runtime.record([self._step(entry) for entry in segment.commands])

    def _link(self, segment: Segment) -> Callable[[], Any]:
        """One call for each command. Those with native records are spared the checks that `add` has made."""
        calls = [self._runtime.record([self._step(e)]) if e.is_native else e.run for e in segment.commands]
        return partial(_in_turn, calls)

    def _step(self, entry: Entry) -> Step:
        if isinstance(self._workspace, tuple) or len(self._workspace) < entry.workspace:
            needed = max(other.workspace for other in self._entries)
            self._workspace = self._runtime.take_workspace(needed)  # earlier recordings keep theirs
        assert entry.step is not None
        return entry.step(self._workspace[: entry.workspace])


def _in_turn(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()
