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
from miopen_py.contracts.target import Step, Target
from miopen_py.errors import BadOperand, PerformanceWarning, describe, reraise_interruption
from miopen_py.execution import categories
from miopen_py.execution.command import BoundCommand
from miopen_py.system import fork_safe

KEPT_RECORDINGS = 16  # of each segment


@attrs.frozen
class Segment:
    """Consecutive commands that are replayed as one, or else run one by one for `reason`."""

    captured: bool
    commands: tuple[BoundCommand, ...]
    reason: str | None = None


class CommandList:
    """What a `CommandBuffer` does, for one target."""

    def __init__(self, target: Target, capture: str | None, min_size: int) -> None:
        self._target, self._runtime = target, target.runtime
        self._enabled = categories.enabled(capture)
        self._min_size = max(1, settings.count("min_size", min_size, 0))
        self._lock = fork_safe(threading.RLock())
        self._commands: list[BoundCommand] = []
        self._runs: list[Callable[[], Any]] | None = None
        self._workspace: Any = ()
        # By a segment's first and last position.
        self._recordings: dict[tuple[int, int], OrderedDict[Hashable, tuple[Callable[[], Any], Any]]] = {}
        self._failures: dict[tuple[int, int], str] = {}

    def add(self, command: Any, /, *operands: Any, **keywords: Any) -> Any:
        """Append a `Solution`, a `Command` or a plain callable. Returns `out`, allocated if none is given."""
        added = BoundCommand.of(self._target, command, operands, keywords)
        with self._lock:
            self._commands.append(added)
            self._runs = None
        return added.keywords.get("out")

    def replace(self, old: Any, new: Any) -> None:
        """Wherever the array `old` is an operand, use `new`. If any command refuses it, nothing changes."""

        def swapped(added: BoundCommand) -> BoundCommand:
            operands = tuple(new if value is old else value for value in added.operands)
            keywords = {name: new if value is old else value for name, value in added.keywords.items()}
            return BoundCommand.of(self._target, added.command, operands, keywords)

        with self._lock:
            users = [any(value is old for value in added.values) for added in self._commands]
            if not any(users):
                raise BadOperand("the array to replace is no operand of this buffer")
            self._commands = [
                swapped(e) if uses else e for e, uses in zip(self._commands, users, strict=True)
            ]
            self._runs = None

    @property
    def segments(self) -> list[Segment]:
        with self._lock:
            return [segment for _, segment in self._placed_segments()]

    def run(self) -> None:
        """Run every command in order, on what the arrays hold now."""
        with self._lock:
            if self._runtime.capturing():  # into the caller's own graph
                for added in self._commands:
                    added.run()
                return
            if self._runs is not None:
                for run in self._runs:
                    run()
                return
            placed = dict(self._placed_segments())
            self._recordings = {place: kept for place, kept in self._recordings.items() if place in placed}
            self._runs = [self._first_run(place, segment) for place, segment in placed.items()]

    def _reason(self, added: BoundCommand) -> str | None:
        if added.category is not None and added.category not in self._enabled:
            return f'the category {added.category} is off; capture="+{added.category}" turns it on'
        return added.obstacle

    def _placed_segments(self) -> list[tuple[tuple[int, int], Segment]]:
        placed, first = [], 0
        for reason, group in itertools.groupby(self._commands, self._reason):
            commands = tuple(group)
            place = (first, first := first + len(commands))
            if reason is None and len(commands) < self._min_size:
                reason = f"only {len(commands)} capturable in a row, and min_size is {self._min_size}"
            reason = reason or self._failures.get(place)
            placed.append((place, Segment(reason is None, commands, reason)))
        return placed

    def _first_run(self, place: tuple[int, int], segment: Segment) -> Callable[[], Any]:
        """Run a segment on its present operands, and return what runs it again."""
        eager = partial(_in_turn, [added.run for added in segment.commands])
        if not (segment.captured or any(added.is_native for added in segment.commands)):
            eager()
            return eager
        kept = self._recordings.setdefault(place, OrderedDict())
        key = tuple(id(value) for added in segment.commands for value in added.values)
        if key in kept:
            kept.move_to_end(key)
            kept[key][0]()
            return kept[key][0]
        eager()  # whatever a command sets up at its first call must not be recorded
        try:
            replay = self._record(segment) if segment.captured else self._link(segment)
        except Exception as error:
            reraise_interruption(error)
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
        return self._runtime.record([self._step(added) for added in segment.commands])

    def _link(self, segment: Segment) -> Callable[[], Any]:
        """One call for each command. Those with native records are spared the checks that `add` has made."""
        calls = [self._runtime.record([self._step(e)]) if e.is_native else e.run for e in segment.commands]
        return partial(_in_turn, calls)

    def _step(self, added: BoundCommand) -> Step:
        if isinstance(self._workspace, tuple) or len(self._workspace) < added.workspace:
            needed = max(other.workspace for other in self._commands)
            self._workspace = self._runtime.take_workspace(needed)  # earlier recordings keep theirs
        assert added.step is not None
        return added.step(self._workspace[: added.workspace])


def _in_turn(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()
