"""Makes a record out of trials."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence

import attrs

from finddb import Entry, Hardware, Outcome, Record, Trial
from miopen_py.storage import provenance
from miopen_py.tuning.space import Name, Space, name_of

OUT_OF_BUDGET = "stopped when the budget ended"


def basis(trials: Mapping[Name, Trial]) -> str:
    """Differs from a record's when trials have ended since it was published."""
    return provenance.digest(sorted((name, trial.measured_at) for name, trial in trials.items()))


def make_record(
    hardware: Hardware,
    key: str,
    space: Space,
    trials: Mapping[Name, Trial],
    previous: Record | None,
    compared: Sequence[Name],
    too_large: Sequence[Name],
    complete: bool,
) -> Record:
    """Earlier entries stay unless a trial has replaced them, so no search loses what another found.

    `compared` are the candidates that this search judged, its winner first. Those `too_large` for the
    memory count as tried, or an untuned pick among them would void the record.
    """
    winner = compared[0] if compared else None
    entries = {name_of(entry.solver, entry.config): entry for entry in (previous.entries if previous else ())}
    decided = {name: trial for name, trial in trials.items() if trial.detail != OUT_OF_BUDGET}
    entries = {name: entry for name, entry in entries.items() if name not in decided}
    for name, trial in decided.items():
        if trial.outcome == Outcome.PASSED:
            stamp = provenance.stamp(trial.versions)
            entries[name] = Entry(trial.solver, trial.config, trial.time_ms, trial.workspace, stamp)
    if winner is not None:
        entries = _level_with(winner, entries, compared)
    ranked = sorted(entries, key=lambda name: (_time(entries[name]), name != winner))
    tried = {name: trial.config for name, trial in decided.items()} | {
        n: e.config for n, e in entries.items()
    }
    tried |= {name: space.options[name].config for name in too_large}
    skipped = {
        solver: [config for name, config in tried.items() if name[0] == solver and config is not None]
        for solver, default in space.defaults.items()
        if default not in tried and name_of(solver, None) not in tried
    }
    kept = tuple(entries[name] for name in _worth_keeping(ranked, space))
    return Record(hardware, key, kept, skipped, complete, basis(trials), published_at=time.time())


def _time(entry: Entry) -> float:
    return math.inf if entry.time_ms is None else entry.time_ms


def _level_with(winner: Name, entries: dict[Name, Entry], rivals: Sequence[Name]) -> dict[Name, Entry]:
    """A rival that looked faster than the winner, but could not confirm it, is recorded as level with it."""
    best = _time(entries[winner])
    return {
        name: attrs.evolve(entry, time_ms=best) if name in rivals and _time(entry) < best else entry
        for name, entry in entries.items()
    }


def _worth_keeping(ranked: list[Name], space: Space) -> list[Name]:
    """Drop a config when a faster one of its solver passes every filter that it does."""
    kept: list[Name] = []
    for name in ranked:
        option = space.options.get(name)
        faster = [space.options[other] for other in kept if other[0] == name[0] and other in space.options]
        if option is None or not any(
            o.traits == option.traits and o.workspace <= option.workspace for o in faster
        ):
            kept.append(name)
    return kept
