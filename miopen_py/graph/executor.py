"""Keeps the graphs of one function by the signature of a call, and runs them.

A signature first runs with allocation. When it comes again, it gets prepared weights and a replay.
"""

from __future__ import annotations

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import attrs

from miopen_py.errors import tolerating
from miopen_py.graph import passes
from miopen_py.graph.framework import Framework
from miopen_py.graph.guards.natives import Unguardable
from miopen_py.graph.program import Program, first_run
from miopen_py.graph.recording import Recording
from miopen_py.graph.replay import Replay
from miopen_py.graph.translation import Translation, Vocabulary
from miopen_py.graph.weights import Weights
from miopen_py.system import fork_safe

KEPT_SIGNATURES = 16
KEPT_REPLAYS = 3  # signatures that have prepared weights and an arena of their own
_MOST_MISFITS = 3  # after so many, a graph is made only for a size that comes again


@attrs.define(eq=False)
class Entry:
    """One signature. Those of one `kind` differ in their sizes alone."""

    signature: Hashable
    kind: Hashable
    framework: Framework
    source: Recording | Translation  # translating waits until it is worth its time
    is_borrowed: bool = False  # from a call of other sizes
    program: Program | None = None
    replay: Replay | None = None


class Executor:
    def __init__(self, categories: Collection[str], vocabulary: Callable[[Framework], Vocabulary]) -> None:
        self._categories, self._vocabulary = categories, vocabulary
        self.entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self.exact: set[str] = set()  # the layers that need direct sums
        self._general: dict[Hashable, Entry] = {}  # by kind; their graphs may take other sizes
        self._misfits: Counter[Hashable] = Counter()  # how often they did not
        self._weights: dict[Hashable, Weights] = {}
        self._latest: Entry | None = None
        self._lock = fork_safe(threading.RLock())

    def add(self, entry: Entry) -> Entry:
        with self._lock:
            self.entries[entry.signature] = self._latest = entry
            if len(self.entries) > KEPT_SIGNATURES:
                self.entries.popitem(last=False)
            if not entry.is_borrowed and self._misfits[entry.kind] < _MOST_MISFITS:
                self._general[entry.kind] = entry
        return entry

    def borrow(self, signature: Hashable, kind: Hashable) -> Entry | None:
        """The graph of other sizes, which saves recording these."""
        if (other := self._general.get(kind)) is None:
            return None
        with tolerating(Unguardable):
            if self.translated(other).graph.any_size:
                return self.add(Entry(signature, kind, other.framework, other.source, is_borrowed=True))
        self._misfits[kind] = _MOST_MISFITS
        self._general.pop(kind, None)
        return None

    def give_back(self, entry: Entry) -> None:
        """For a borrowed graph that did not fit."""
        self.entries.pop(entry.signature, None)
        self._general.pop(entry.kind, None)
        self._misfits[entry.kind] += 1

    def translated(self, entry: Entry) -> Translation:
        with self._lock, entry.framework.working():
            if isinstance(source := entry.source, Recording):
                source = Translation(source, self._vocabulary(entry.framework), entry.framework)
                source.graph = passes.optimised(source.graph, entry.framework)
                self.exact.update(layer.name for layer, _ in source.graph.convolutions() if layer.exact)
                entry.source = source
        return source

    def run(self, entry: Entry, inputs: Sequence[Any], timer: Callable[..., Any] | None = None) -> Any:
        """While the caller records a graph of its own, only an entry that has a program can run."""
        program, is_capturing = entry.program, entry.framework.capturing()
        if program is None or (not is_capturing and program.is_outdated()):
            outputs = self.first_run(entry, inputs)[1]
        elif is_capturing or timer is not None:
            outputs = program(inputs, timer)
        else:
            outputs = (entry.replay or self._prepared(entry, program))(inputs)
        self._latest = entry
        assert isinstance(entry.source, Translation)
        return entry.source.result(outputs, inputs)

    def first_run(self, entry: Entry, inputs: Sequence[Any]) -> tuple[Program, list[Any]]:
        framework, graph = entry.framework, self.translated(entry).graph
        weights = self._weights.setdefault(framework.handle.target.device, Weights(framework))
        weights.keeps = len(self.entries) > 1  # only other sizes need the folded filters again
        with framework.working():
            program, outputs = first_run(graph, framework.handle, framework, weights, inputs)
        entry.program, entry.replay = program, None
        return program, outputs

    def _prepared(self, entry: Entry, program: Program) -> Replay | Program:
        """A signature that comes twice in a row displaces the oldest; one that passes by does not."""
        with self._lock:
            holders = [other for other in self.entries.values() if other.replay is not None]
            if entry.replay is None and (len(holders) < KEPT_REPLAYS or entry is self._latest):
                if len(holders) >= KEPT_REPLAYS:
                    holders[0].program = holders[0].replay = None
                with entry.framework.working(lasting=True):
                    entry.replay = Replay(program, self._categories)
                if entry.signature in self.entries:
                    self.entries.move_to_end(entry.signature)
            return entry.replay or program
