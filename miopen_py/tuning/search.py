"""The search for one problem: trials, a final among the closest, and the record."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from finddb import Outcome
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import WTI_NAIVE
from miopen_py.selection.ranking import Ranking
from miopen_py.tuning import final, publishing
from miopen_py.tuning.limits import GRACE_S, Limits
from miopen_py.tuning.publishing import OUT_OF_BUDGET
from miopen_py.tuning.report import Pick, ProblemReport
from miopen_py.tuning.space import Name, Space, name_of
from miopen_py.tuning.trials import Result, Trials
from miopen_py.tuning.worker import OUT_OF_MEMORY, Failure, Job, Worker

_FINAL_S = 2.0
# The naive solver is left untried when its WTI predicts this long, and this many times the best.
_NAIVE_SLOW_MS, _NAIVE_HOPELESS_RATIO = 20.0, 5.0


class Search:
    def __init__(
        self,
        worker: Worker,
        problem: Problem,
        limits: Limits,
        on_result: Callable[[Result], None] = lambda result: None,
    ) -> None:
        self._on_result = on_result
        self._engine, self._store, self._worker = worker.engine, worker.engine.store, worker
        self.problem, self._limits = problem, limits
        self._space = Space(self._ranking(), limits.requested)
        self._previous = self._store.record(problem.key)
        self._trials = Trials(worker.engine, problem.key, self._space, limits, on_result)
        self._owed = {self._space.untuned}
        self._deadline = math.inf
        self._complete = True

    def _ranking(self) -> Ranking:
        ranking = self._engine.dispatcher.current_ranking(self.problem)
        return ranking.only(self._limits.solvers) if self._limits.solvers else ranking

    def pending(self, favourites: Sequence[Name] = ()) -> list[Name]:
        """What lacks a current trial, most promising first."""
        if self.problem.empty:
            return []
        ordered = self._space.ordered([*self._recorded()[: final.FINALISTS], *favourites])
        untried = [name for name in ordered if name not in self._trials.current]
        return sorted(untried, key=self._lateness)

    def _lateness(self, name: Name) -> tuple[float, bool]:
        """What used up a budget goes last, so that it cannot starve the rest run after run."""
        if name == self._space.untuned:
            return 0.0, False
        trial = self._trials.stored.get(name)
        stopped_at = trial.measured_at if trial and trial.detail == OUT_OF_BUDGET else 0.0
        return stopped_at, self._is_slow_naive(name)

    def worth_trying(self) -> list[Name]:
        return [name for name in self.pending() if not self._is_hopeless_naive(name)]

    def job(self, name: Name) -> Job:
        return Job.of(self._space.options[name])

    def run(self, favourites: Sequence[Name], on_trial: Callable[[str], None]) -> ProblemReport:
        queue = deque(self.pending(favourites))
        while queue:
            name = queue.popleft()
            if self._is_hopeless_naive(name):
                continue
            if not self._may_start(name):
                self._complete = False
                break
            on_trial(name[0])
            if self._try(name):
                doubted = [other for other in self._trials.passed() if other != name]
                self._owed.update(doubted)
                queue.extendleft(doubted)
        if self._trials.measurements or self._record_is_outdated():
            self._publish(final.winner(self._trials, self._incumbent(), self._race))
        return self._report()

    def _recorded(self) -> list[Name]:
        """The entries of the record that this search began with, best first."""
        return [name_of(e.solver, e.config) for e in self._previous.entries] if self._previous else []

    def _naive_estimate_ms(self) -> float:
        return self._engine.target.ideal_ms(self.problem.canonical()) / WTI_NAIVE

    def _is_slow_naive(self, name: Name) -> bool:
        return self._space.wtis[name[0]] == WTI_NAIVE and self._naive_estimate_ms() > _NAIVE_SLOW_MS

    def _is_hopeless_naive(self, name: Name) -> bool:
        hopeless = (
            self._is_slow_naive(name)
            and self._naive_estimate_ms() > _NAIVE_HOPELESS_RATIO * self._trials.best_ms()
        )
        return hopeless and name != self._space.untuned

    def _is_owed(self, name: Name) -> bool:
        """Measured whatever the budget: the untuned pick, a doubted pass, and others until one passes."""
        return name in self._owed or not self._trials.passed()

    def _may_start(self, name: Name) -> bool:
        if self._deadline == math.inf:
            self._worker.start()
            self._deadline = time.monotonic() + self._limits.budget_s
            return self._limits.budget_s > 0 or self._is_owed(name)
        return time.monotonic() < self._deadline or self._is_owed(name)

    def _try(self, name: Name) -> bool:
        """Run and save one trial. Returns whether it cast doubt on those that passed before it."""
        job, timeout_s = self.job(name), self._limits.timeout_s
        if not self._is_owed(name):
            timeout_s = min(timeout_s, max(self._deadline - time.monotonic(), 0) + GRACE_S)
        result = self._request("measure", job, self._trials.best_ms(), timeout_s=timeout_s)
        if not isinstance(result, Failure):
            fault = result.verdict.fault
            self._trials.enter(name, Outcome.WRONG if fault else Outcome.PASSED, result.time_ms, fault)
            return result.verdict.doubts_earlier
        if result.kind == "timed out" and timeout_s < self._limits.timeout_s:
            self._complete = False
            self._trials.enter_cut_short(name, timeout_s * 1e3)
        else:
            self._trials.enter_failure(name, result)
        return False

    def _request(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """SIGKILL comes from outside, as when memory runs short, so that gets a second try."""
        for _ in range(2):
            result = self._worker.load(self.problem) or self._worker.request(
                method, *arguments, timeout_s=timeout_s
            )
            if not (isinstance(result, Failure) and result.killed):
                break
        return result

    def _record_is_outdated(self) -> bool:
        """As after a run that was killed between its last trial and its record."""
        if self._previous is None:
            return bool(self._trials.passed())
        recorded = set(self._recorded())
        # A solver loses its entry when the config in it is withdrawn.
        orphaned = {solver for solver, _ in self._trials.passed()} - {
            name[0] for name in recorded & self._space.options.keys()
        }
        changed = bool(orphaned) or self._previous.basis != publishing.basis(self._trials.stored)
        return bool(self._trials.passed()) and (changed or (self._complete and not self._previous.complete))

    def _incumbent(self) -> Name | None:
        """What this handle would pick without the present search."""
        standing = (
            [] if self._limits.force else [name for name in self._recorded() if name in self._space.options]
        )
        return standing[0] if standing else self._space.untuned

    def _race(self, finalists: Sequence[Name]) -> list[list[float]] | Failure | None:
        """None if the budget leaves no time. One finalist runs alone only to find who spoilt a race."""
        limit_s = min(_FINAL_S, self._deadline - time.monotonic() + GRACE_S)
        one_round_s = sum(self._trials.passed()[name] for name in finalists) / 1e3
        if len(finalists) == 1:
            limit_s = _FINAL_S
        elif limit_s < 3 * one_round_s and self._limits.budget_s < math.inf:
            return None
        limit_s = max(limit_s, 2.5 * one_round_s)
        jobs = [self.job(name) for name in finalists]
        return self._request("race", jobs, limit_s, timeout_s=self._limits.timeout_s + limit_s + one_round_s)

    def _publish(self, winner: Name | None) -> None:
        store, key = self._store, self.problem.key
        # Read again: another tuner, with other filters or solvers, may have added to both.
        trials, previous = store.trials(key) | self._trials.current, store.record(key)
        complete = self._complete and not self._trials.skipped
        ranked = [] if winner is None else [winner, *self._trials.passed()]
        too_large = [name for name, why in self._trials.skipped.items() if why.startswith(OUT_OF_MEMORY)]
        record = publishing.make_record(
            store.hardware, key, self._space, trials, previous, ranked, too_large, complete
        )
        if record.entries or previous is not None:
            store.save(record)
            self._on_result(record)

    def _report(self) -> ProblemReport:
        ranking = self._ranking()
        best = next(ranking.by_wti() if self.problem.empty else ranking.recorded(), None)
        tuned = untuned = None
        if best is not None and (self.problem.empty or best.time_ms is not None or self._trials.passed()):
            tuned = Pick(best.option.solver.name, best.option.config, best.time_ms)
        if (name := self._space.untuned) is not None:
            job = self.job(name)
            same = tuned is not None and (tuned.solver, tuned.config) == (job.solver, job.config)
            untuned = tuned if same else Pick(job.solver, job.config, self._trials.passed().get(name))
        return ProblemReport(
            self.problem, untuned, tuned, self._trials.measurements, self._complete, self._trials.failures()
        )
