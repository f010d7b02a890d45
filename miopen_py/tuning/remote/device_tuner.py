"""Tunes problems on one device on behalf of another handle, which alone writes the find-db.

It may be a thread beside that handle or a Dask worker on another machine.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from finddb import Record, Trial
from miopen_py.contracts.problem import Problem
from miopen_py.engine import Engine
from miopen_py.tuning.learning.heuristic import Stored
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.report import ProblemReport
from miopen_py.tuning.sequence import SearchSequence
from miopen_py.tuning.trials import Result
from miopen_py.tuning.worker import Worker

if TYPE_CHECKING:
    from finddb import Hardware


@attrs.frozen
class Assignment:
    """A problem, with what the find-db already holds on it."""

    problem: Problem
    trials: Sequence[Trial]
    records: Sequence[Record]

    @classmethod
    def of(cls, engine: Engine, problem: Problem, kinds: Sequence[Hardware]) -> Assignment:
        store, key = engine.store, problem.key
        trials = [trial for hardware in kinds for trial in store.trials(key, hardware).values()]
        return cls(problem, trials, [record for hardware in kinds if (record := store.record(key, hardware))])


@attrs.frozen
class Finished:
    report: ProblemReport
    target: str
    compiles: int
    results: Sequence[Result]  # all that were sent as they came, in case one was lost or is late


class DeviceTuner:
    def __init__(self, arguments: dict[str, Any], limits: Limits) -> None:
        arguments = {**arguments, "db": ":memory:", "system_db": None}
        self.engine = Engine(arguments, Stored)
        self.worker = Worker(self.engine)
        self._searches = SearchSequence(self.worker, limits)

    def tune(self, assignment: Assignment, send: Callable[[Result], None]) -> Finished:
        results: list[Result] = []

        def keep(result: Result) -> None:
            results.append(result)
            send(result)

        with self.engine.store.user_database() as database:
            database.save(trials=assignment.trials, records=assignment.records)
        before = self.engine.compiles
        (report,) = self._searches.run([assignment.problem], on_result=keep)
        return Finished(report, self.engine.target.identity.name, self.engine.compiles - before, results)
