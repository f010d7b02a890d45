"""What a target's records and trials teach."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING

import attrs

from finddb import Entry, Outcome, Record, Trial, config_text
from miopen_py.contracts.problem import Problem
from miopen_py.dbtools.sources import opened
from miopen_py.errors import BadProblem
from miopen_py.io.skips import Skips
from miopen_py.problems.keys import problem_of_key
from miopen_py.tuning.learning.ranker import applicable_wtis

if TYPE_CHECKING:
    from miopen_py.handle import Handle

_HELD_OUT_ONE_IN = 5


@attrs.frozen
class Example:
    problem: Problem  # canonical
    wtis: dict[str, float]  # of the applicable solvers
    times: dict[str, dict[str, float]]  # by solver, then by config text

    def solver_times(self) -> dict[str, float]:
        return {solver: min(times.values()) for solver, times in self.times.items()}


def examples(handle: Handle) -> Iterator[Example]:
    """One for each record that has a time for every entry. A time of zero makes every ratio meaningless."""
    filters = handle.engine.filters
    for record in _records(handle):
        if not (record.entries and all((entry.time_ms or 0) > 0 for entry in record.entries)):
            continue
        try:
            problem = problem_of_key(record.key).canonical()
        except BadProblem:  # an obsolete key, or a problem type of someone else's
            continue
        solvers = handle.registry._solvers_for(handle.target.family, type(problem))
        yield Example(problem, applicable_wtis(filters, solvers, problem), _times(handle, record))


def _records(handle: Handle) -> Iterator[Record]:
    """This very hardware's, from the user's database and then from those behind it."""
    name, seen = handle.target.identity.name, set()
    with ExitStack() as stack:
        databases = [stack.enter_context(handle.engine.store.user_database())]
        databases += [
            stack.enter_context(opened(where.text, Skips(), name)) for where in handle.engine.store.others
        ]
        for record in (record for database in databases for record in database.records(name)):
            if record.key not in seen:
                seen.add(record.key)
                yield record


def _times(handle: Handle, record: Record) -> dict[str, dict[str, float]]:
    """A record keeps only each solver's best configs; its trials have the rest."""
    trials = handle.engine.store.trials(record.key).values() if record.basis else ()
    times: dict[str, dict[str, float]] = {}
    passed: list[Trial | Entry] = [trial for trial in trials if trial.outcome == Outcome.PASSED]
    for timed in (*passed, *record.entries):
        if timed.time_ms:
            times.setdefault(timed.solver, {})[config_text(timed.config)] = timed.time_ms
    return times


def split(listed: Sequence[Example]) -> tuple[list[Example], list[Example]]:
    """To fit and to hold out. Twins, which differ only in batch, type or direction, stay together."""
    layers = {example.problem._layer for example in listed}
    shuffled = sorted(layers, key=lambda layer: hashlib.sha256(repr(layer).encode()).digest())
    held_out = set(shuffled[::_HELD_OUT_ONE_IN])
    seen = [example for example in listed if example.problem._layer not in held_out]
    return seen, [example for example in listed if example.problem._layer in held_out]
