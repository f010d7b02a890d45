"""Copies databases into another, keeping the better wherever both have something."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from finddb import Entry, Hardware, Model, Outcome, Parameters, Record, Trial, config_text
from finddb.database import FindDb
from finddb.transaction import Transaction, batches
from miopen_py.errors import DatabaseError
from miopen_py.miopen import serving
from miopen_py.storage import provenance

# The stamp that a measurement of this solver would get today, where that can be told.
CurrentStamp = Callable[[Hardware, str], str | None]

# One wrong result or crash outweighs any pass, and a pass outweighs a timeout on a busy machine.
_WEIGHT = {Outcome.WRONG: 0, Outcome.CRASHED: 0, Outcome.PASSED: 1, Outcome.TIMED_OUT: 2}

T = TypeVar("T")


def merge(
    sources: Iterable[FindDb], destination: FindDb, current: CurrentStamp = lambda hardware, solver: None
) -> dict[str, Counter[str]]:
    """All or nothing. Returns how many items of each kind were added, updated and kept."""
    judge = _Judge(current)
    kinds: dict[str, tuple[type, Callable[[Any, Any], Any]]] = {
        "records": (Record, judge.record),
        "trials": (Trial, judge.trial),
        "parameters": (Parameters, _parameters),
        "models": (Model, lambda ours, theirs: max(ours, theirs, key=lambda model: model.fitted_at)),
    }
    tally = {name: Counter(added=0, updated=0, kept=0) for name in kinds}
    with destination.transaction() as transaction:
        for source in sources:
            if not source.location.in_memory and source.location == destination.location:
                raise DatabaseError(
                    f"{source.location} cannot be merged into itself; --db names the destination"
                )
            for name, (kind, better) in kinds.items():
                tally[name].update(_copy(source.scan(kind), transaction, kind, better))
    return tally


def _copy(
    items: Iterable[T], transaction: Transaction, kind: type[T], better: Callable[[T, T], T]
) -> Counter[str]:
    tally: Counter[str] = Counter()
    for batch in batches(items):
        changed = []
        for ours, theirs in zip(transaction.counterparts(kind, batch), batch, strict=True):
            best = theirs if ours is None else better(ours, theirs)
            tally["added" if ours is None else "kept" if best == ours else "updated"] += 1
            if best != ours:
                changed.append(best)
        transaction.put(kind, changed)
    return tally


def _parameters(ours: Parameters, theirs: Parameters) -> Parameters:
    return theirs if (ours.origin, theirs.origin) == (serving.SYSTEM, serving.USER) else ours


def _speed(time_ms: float | None) -> tuple[bool, float]:
    """Sorts the fastest first. A time of zero is a failed measurement, not a fast one."""
    return time_ms is None or time_ms <= 0, time_ms or 0.0


class _Judge:
    """Times compare only if measured with the same versions. Otherwise the current wins, else the later."""

    def __init__(self, current: CurrentStamp) -> None:
        self._current = current

    def trial(self, ours: Trial, theirs: Trial) -> Trial:
        if ours.versions == theirs.versions:
            return min(ours, theirs, key=lambda trial: (_WEIGHT[trial.outcome], _speed(trial.time_ms)))
        today = self._current(ours.hardware, ours.solver)
        return max(ours, theirs, key=lambda t: (provenance.stamp(t.versions) == today, t.measured_at))

    def record(self, ours: Record, theirs: Record) -> Record:
        if {ours.origin, theirs.origin} == {serving.USER, serving.SYSTEM}:  # MIOpen never mixes these
            return ours if ours.origin == serving.USER else theirs
        later, earlier = sorted((ours, theirs), key=lambda record: -record.published_at)
        best: dict[tuple[str, str], Entry] = {}
        for entry in (*later.entries, *earlier.entries):
            name = (entry.solver, config_text(entry.config))
            best[name] = self._entry(ours.hardware, best.get(name, entry), entry)
        entries = tuple(sorted(best.values(), key=lambda entry: entry.order))
        skipped = {
            solver: [*tried, *(config for config in earlier.skipped[solver] if config not in tried)]
            for solver, tried in later.skipped.items()
            if solver in earlier.skipped
        }
        merged = attrs.evolve(
            later, entries=entries, skipped=skipped, complete=ours.complete or theirs.complete
        )
        return later if merged == later else attrs.evolve(merged, basis="")

    def _entry(self, hardware: Hardware, later: Entry, earlier: Entry) -> Entry:
        if later.stamp == earlier.stamp:
            return min(later, earlier, key=lambda entry: _speed(entry.time_ms))
        return earlier if earlier.stamp == self._current(hardware, earlier.solver) else later
