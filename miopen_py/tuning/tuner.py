"""Runs the searches of a workload, costliest first."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from miopen_py import settings
from miopen_py.errors import Error
from miopen_py.problem import Problem
from miopen_py.tuning.progress import Progress
from miopen_py.tuning.report import ProblemReport, TuningInterrupted, TuningReport
from miopen_py.tuning.search import Limits, Search
from miopen_py.tuning.space import Name, name_of

if TYPE_CHECKING:
    from miopen_py.handle import Handle

DEFAULT_TIMEOUT_S = 120.0
_NEIGHBOURS = 4
_PROBLEMS_COMPILED_TOGETHER = 64

# Two searches at once would spoil each other's times.
_one_at_a_time = threading.RLock()


def _unlock_in_child() -> None:
    global _one_at_a_time
    _one_at_a_time = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)


class Tuner:
    def __init__(
        self,
        handle: Handle,
        *,
        budget_s: float | None = None,
        timeout_s: float | None = None,
        force: bool = False,
    ) -> None:
        self._handle, self._runtime = handle, handle.target.runtime
        if self._runtime.capturing():
            raise Error("nothing can be tuned while a graph is being captured")
        self._limits = Limits(
            math.inf if budget_s is None else settings.seconds("budget_s", budget_s, zero_allowed=True),
            DEFAULT_TIMEOUT_S
            if timeout_s is None
            else settings.seconds("timeout_s", timeout_s, zero_allowed=False),
            settings.flag("force", force),
        )
        self._finished: dict[str, ProblemReport] = {}

    def tune_one(self, problem: Problem) -> None:
        """For a miss in a measuring mode. The worker stays, idle, for the next one."""
        with _one_at_a_time:
            self._search([problem], Progress(1, shown=False))
            self._handle._worker.unload()

    def tune(self, problems: Sequence[Problem], shown: bool | None) -> TuningReport:
        handle, start, compiles = self._handle, time.monotonic(), self._handle.stats.compiles
        unique: dict[str, Problem] = {}
        for problem in problems:
            unique.setdefault(problem.key, problem)
        costliest_first = sorted(unique.values(), key=lambda problem: (-problem.flops, -problem.traffic))
        progress, interrupted = Progress(len(unique), shown), False
        with _one_at_a_time:
            try:
                for first in range(0, len(unique), _PROBLEMS_COMPILED_TOGETHER):
                    self._search(costliest_first[first : first + _PROBLEMS_COMPILED_TOGETHER], progress)
            except KeyboardInterrupt:
                interrupted = True
            finally:
                handle._worker.stop()
                progress.close()
            handle._store.flush()
        report = TuningReport(
            target=handle.target.identity.name,
            problems=[self._finished[key] for key in unique if key in self._finished],
            seconds=time.monotonic() - start,
            compiles=handle.stats.compiles - compiles,
            unfinished=len(unique) - len(self._finished),
            save_error=handle._store.write_error,
        )
        if interrupted:
            raise TuningInterrupted(report)
        return report

    def _search(self, problems: Sequence[Problem], progress: Progress) -> None:
        if self._runtime.parallel_compiles > 1:
            progress.doing("compiling")
            self._precompile(problems)
        for problem in problems:
            report = Search(self._handle, problem, self._limits).run(
                self._favourites(problem), progress.doing
            )
            self._finished[problem.key] = report
            progress.finished(report)

    def _precompile(self, problems: Sequence[Problem]) -> None:
        # Under a budget most candidates may never run, so each problem gets one round of compiles.
        most = None if self._limits.budget_s == math.inf else self._runtime.parallel_compiles
        searches = [Search(self._handle, problem, self._limits) for problem in problems]
        work = [(search.problem, search.job(name)) for search in searches for name in search.pending()[:most]]
        if work:
            self._handle._worker.request("precompile", work, timeout_s=self._limits.timeout_s)

    def _favourites(self, problem: Problem) -> list[Name]:
        """The winners of the finished problems that are closest in arithmetic and traffic."""

        def distance(report: ProblemReport) -> float:
            pairs = ((problem.flops, report.problem.flops), (problem.traffic, report.problem.traffic))
            return sum(abs(math.log((ours + 1) / (theirs + 1))) for ours, theirs in pairs)

        recent = list(self._finished.values())[-_PROBLEMS_COMPILED_TOGETHER:]
        nearest = sorted(recent, key=distance)[:_NEIGHBOURS]
        return [name_of(report.tuned.solver, report.tuned.config) for report in nearest if report.tuned]
