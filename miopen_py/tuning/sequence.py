"""Searches problem after problem on one device, each helped by the winners before it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from miopen_py.contracts.problem import Problem
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.report import ProblemReport
from miopen_py.tuning.search import Search
from miopen_py.tuning.space import Name, name_of
from miopen_py.tuning.trials import Result
from miopen_py.tuning.worker import Worker

_NEIGHBOURS = 4
_WINDOW = 64  # problems whose kernels compile together, and whose winners are remembered


class SearchSequence:
    def __init__(self, worker: Worker, limits: Limits) -> None:
        self._worker, self._runtime, self._limits = worker, worker.engine.target.runtime, limits
        self._recent: deque[ProblemReport] = deque(maxlen=_WINDOW)

    def run(
        self,
        problems: Sequence[Problem],
        on_activity: Callable[[str], None] = lambda activity: None,
        on_result: Callable[[Result], None] = lambda result: None,
    ) -> Iterator[ProblemReport]:
        for first in range(0, len(problems), _WINDOW):
            window = problems[first : first + _WINDOW]
            if self._runtime.parallel_compiles > 1:
                on_activity("compiling")
                self._precompile(window)
            for problem in window:
                search = Search(self._worker, problem, self._limits, on_result)
                self._recent.append(report := search.run(self._favourites(problem), on_activity))
                yield report

    def _precompile(self, problems: Sequence[Problem]) -> None:
        # Under a budget most candidates may never run, so each problem gets one round of compiles.
        unlimited = self._limits.budget_s == math.inf
        most = None if unlimited else self._runtime.parallel_compiles
        searches = [Search(self._worker, problem, self._limits) for problem in problems]
        work = [
            (search.problem, search.job(name)) for search in searches for name in search.worth_trying()[:most]
        ]
        if work:
            self._worker.request("precompile", work, timeout_s=self._limits.timeout_s)

    def _favourites(self, problem: Problem) -> list[Name]:
        """The winners of the finished problems that are closest in arithmetic and traffic."""

        def distance(report: ProblemReport) -> float:
            pairs = ((problem.flops, report.problem.flops), (problem.traffic, report.problem.traffic))
            return sum(abs(math.log((ours + 1) / (theirs + 1))) for ours, theirs in pairs)

        nearest = sorted(self._recent, key=distance)[:_NEIGHBOURS]
        return [name_of(report.tuned.solver, report.tuned.config) for report in nearest if report.tuned]
