"""What a target's records and trials teach."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import attrs

from finddb import Entry, Hardware, Location, Outcome, Record, Trial, config_text
from finddb.database import FindDb
from miopen_py.contracts.problem import Problem
from miopen_py.engine import Engine
from miopen_py.errors import BadProblem
from miopen_py.miopen import serving
from miopen_py.miopen.in_place import FindDbFile, is_miopen_file
from miopen_py.problems.keys import problem_of_key
from miopen_py.tuning.learning.ranker import applicable_wtis, estimates

_HELD_OUT_ONE_IN = 5


@attrs.frozen
class Example:
    problem: Problem  # canonical
    wtis: dict[str, float]  # of the applicable solvers
    estimates: dict[str, float]  # their times by the target's own model, if it has one
    times: dict[str, dict[str, float]]  # by solver, then by config text

    def solver_times(self) -> dict[str, float]:
        return {solver: min(times.values()) for solver, times in self.times.items()}


def examples(engine: Engine) -> Iterator[Example]:
    """One for each record that has a time for every entry. A time of zero makes every ratio meaningless."""
    filters = engine.filters
    for record in _records(engine):
        if not (record.entries and all((entry.time_ms or 0) > 0 for entry in record.entries)):
            continue
        try:
            problem = problem_of_key(record.key).canonical()
        except BadProblem:  # an obsolete key, or a problem type of someone else's
            continue
        solvers = engine.registry._solvers_for(engine.target.family, type(problem))
        wtis = applicable_wtis(filters, solvers, problem)
        yield Example(problem, wtis, estimates(filters, solvers, problem, wtis), _times(engine, record))


def _records(engine: Engine) -> Iterator[Record]:
    """This very hardware's, from the user's database and then from those behind it."""
    store, seen = engine.store, set()
    with store.user_database() as database:  # which reports any database's trouble as an error
        sources = [_stored(database, store.hardware), *(_behind(one, store.hardware) for one in store.others)]
        for record in itertools.chain(*sources):
            if record.key not in seen:
                seen.add(record.key)
                yield record


def _behind(location: Location, hardware: Hardware) -> Iterator[Record]:
    if location.path is not None and is_miopen_file(location.path):
        yield from FindDbFile(location.path).records_of(hardware)
    else:
        with closing(FindDb(location, read_only=True)) as database:
            yield from _stored(database, hardware)


def _stored(database: FindDb, hardware: Hardware) -> Iterable[Record]:
    names = [
        one.target for one in database.summary() if serving.covers(serving.target_name(hardware), one.target)
    ]
    return serving.merged(database, Record, names)


def _times(engine: Engine, record: Record) -> dict[str, dict[str, float]]:
    """A record keeps only each solver's best configs; its trials have the rest."""
    trials = engine.store.trials(record.key).values() if record.basis else ()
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
