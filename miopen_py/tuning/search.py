"""The search for one problem: trials, a final among the closest, and the record."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from finddb import Outcome, Record, Trial
from miopen_py import provenance
from miopen_py.problem import Problem
from miopen_py.solver import WTI_NAIVE
from miopen_py.tuning import publishing, timing
from miopen_py.tuning.publishing import OUT_OF_BUDGET
from miopen_py.tuning.report import FailedTrial, Pick, ProblemReport
from miopen_py.tuning.space import Name, Space, name_of
from miopen_py.tuning.worker import Failure, Job

if TYPE_CHECKING:
    from miopen_py.handle import Handle

_FINALISTS, _FINALIST_RATIO, _FINAL_S = 4, 1.25, 2.0
# A trial that is running when the budget ends gets this long to finish.
_GRACE_S = 0.5
# The naive solver is left untried when its WTI predicts this long, and this many times the best.
_NAIVE_SLOW_MS, _NAIVE_HOPELESS_RATIO = 20.0, 5.0


Result = Trial | Record


@attrs.frozen
class Limits:
    budget_s: float
    timeout_s: float
    force: bool
    timeout_given: bool = False  # only then is a trial that timed out sooner tried again


class Search:
    def __init__(
        self,
        handle: Handle,
        problem: Problem,
        limits: Limits,
        on_result: Callable[[Result], None] = lambda result: None,
    ) -> None:
        self._on_result = on_result
        self._handle, self._store, self._worker = handle, handle._store, handle._worker
        self.problem, self._limits = problem, limits
        self._space = Space(handle._dispatcher.current_ranking(problem))
        self._trials = self._store.trials(problem.key)
        self._previous = self._store.record(problem.key)
        solvers = {option.solver.name: option.solver for option in self._space.options.values()}
        self._versions = {
            name: provenance.versions(handle.target, solver) for name, solver in solvers.items()
        }
        # Trials that stand for this search; with `force`, only its own.
        self._current = {name: trial for name, trial in self._trials.items() if self._stands(name, trial)}
        self._skipped: dict[Name, str] = {}
        self._owed = {self._space.untuned}
        self._measurements = 0
        self._deadline = math.inf
        self._complete = True

    def _stands(self, name: Name, trial: Trial) -> bool:
        limits = self._limits
        if limits.force or name not in self._space.options or trial.versions != self._versions[name[0]]:
            return False
        if trial.outcome != Outcome.TIMED_OUT:
            return True
        # Such a trial's time is the limit that it ran into.
        more_time = limits.timeout_given and limits.timeout_s * 1e3 > (trial.time_ms or 0)
        return trial.detail != OUT_OF_BUDGET and not more_time

    def pending(self, favourites: Sequence[Name] = ()) -> list[Name]:
        """What lacks a current trial, most promising first."""
        if self.problem.empty:
            return []
        earlier = (
            [name_of(entry.solver, entry.config) for entry in self._previous.entries]
            if self._previous
            else []
        )
        ordered = self._space.ordered([*earlier[:_FINALISTS], *favourites])
        untried = [name for name in ordered if name not in self._current]
        return sorted(untried, key=self._lateness)

    def _lateness(self, name: Name) -> tuple[float, bool]:
        """What used up a budget goes last, so that it cannot starve the rest run after run."""
        if name == self._space.untuned:
            return 0.0, False
        trial = self._trials.get(name)
        return trial.measured_at if trial and trial.detail == OUT_OF_BUDGET else 0.0, self._is_slow_naive(
            name
        )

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
                doubted = [other for other in self._passed() if other != name]
                self._owed.update(doubted)
                queue.extendleft(doubted)
        if self._measurements or self._record_is_outdated():
            self._publish(self._winner())
        return self._report()

    def _passed(self) -> dict[Name, float]:
        """Times of the current trials that passed, fastest first."""
        times = {
            n: t.time_ms
            for n, t in self._current.items()
            if t.outcome == Outcome.PASSED and t.time_ms is not None
        }
        return dict(sorted(times.items(), key=lambda item: item[1]))

    def _best_ms(self) -> float:
        return next(iter(self._passed().values()), math.inf)

    def _naive_estimate_ms(self) -> float:
        return self._handle.target.ideal_ms(self.problem.canonical()) / WTI_NAIVE

    def _is_slow_naive(self, name: Name) -> bool:
        return self._space.wtis[name[0]] == WTI_NAIVE and self._naive_estimate_ms() > _NAIVE_SLOW_MS

    def _is_hopeless_naive(self, name: Name) -> bool:
        hopeless = (
            self._is_slow_naive(name) and self._naive_estimate_ms() > _NAIVE_HOPELESS_RATIO * self._best_ms()
        )
        return hopeless and name != self._space.untuned

    def _is_owed(self, name: Name) -> bool:
        """Measured whatever the budget: the untuned pick, a doubted pass, and others until one passes."""
        return name in self._owed or not self._passed()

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
            timeout_s = min(timeout_s, max(self._deadline - time.monotonic(), 0) + _GRACE_S)
        result = self._request("measure", job, self._best_ms(), timeout_s=timeout_s)
        if not isinstance(result, Failure):
            fault = result.verdict.fault
            self._save(name, Outcome.WRONG if fault else Outcome.PASSED, result.time_ms, fault)
            return result.verdict.doubts_earlier
        if result.kind == "timed out" and timeout_s < self._limits.timeout_s:
            self._complete = False
            if name not in self._trials or self._trials[name].detail == OUT_OF_BUDGET:
                self._keep(name, self._trial(name, Outcome.TIMED_OUT, timeout_s * 1e3, OUT_OF_BUDGET))
                del self._current[name]  # it says nothing about the candidate
        else:
            self._blame(name, result)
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

    def _blame(self, name: Name, failure: Failure) -> None:
        if failure.kind == "skipped":
            self._skipped[name] = failure.detail
        else:
            limit_ms = self._limits.timeout_s * 1e3 if failure.kind == "timed out" else None
            self._save(name, Outcome(failure.kind), limit_ms, failure.detail)

    def _trial(self, name: Name, outcome: Outcome, time_ms: float | None, detail: str) -> Trial:
        job = self.job(name)
        facts = (job.config, outcome, time_ms, job.workspace, self._versions[job.solver], detail, time.time())
        return Trial(self._store.hardware, self.problem.key, job.solver, *facts)

    def _save(self, name: Name, outcome: Outcome, time_ms: float | None, detail: str) -> None:
        self._keep(name, self._trial(name, outcome, time_ms, detail))
        self._measurements += 1
        self._handle._counters.measurements += 1

    def _keep(self, name: Name, trial: Trial) -> None:
        self._trials[name] = self._current[name] = trial
        self._store.save(trial)
        self._on_result(trial)

    def _record_is_outdated(self) -> bool:
        """As after a run that was killed between its last trial and its record."""
        if self._previous is None:
            return bool(self._passed())
        recorded = {name_of(entry.solver, entry.config) for entry in self._previous.entries}
        # A solver loses its entry when the config in it is withdrawn.
        orphaned = {solver for solver, _ in self._passed()} - {
            name[0] for name in recorded & self._space.options.keys()
        }
        changed = bool(orphaned) or self._previous.basis != publishing.basis(self._trials)
        return bool(self._passed()) and (changed or (self._complete and not self._previous.complete))

    def _winner(self) -> Name | None:
        """The incumbent keeps its place unless a finalist beats it by more than the noise."""
        passed = self._passed()
        if not passed:
            return None
        incumbent, noise = self._incumbent(), timing.noise([])
        close = [name for name, time_ms in passed.items() if time_ms <= _FINALIST_RATIO * self._best_ms()]
        finalists = close[:_FINALISTS]
        if incumbent in close and incumbent not in finalists:
            finalists.append(incumbent)
        measurements = self._race(finalists) if len(finalists) > 1 else None
        if isinstance(measurements, Failure):
            alone = {name: self._race([name]) for name in finalists} if measurements.kind != "skipped" else {}
            for name, result in alone.items():
                if isinstance(result, Failure):
                    self._blame(name, result)
            if self._passed().keys() != passed.keys():
                return self._winner()
        elif measurements:
            noise = timing.noise(measurements)
            for name, times in zip(finalists, measurements, strict=True):
                self._keep(name, attrs.evolve(self._current[name], time_ms=min(times)))
            passed = self._passed()
        fastest = min(finalists, key=passed.__getitem__)
        if incumbent in finalists and passed[incumbent] <= passed[fastest] * (1 + noise):
            return incumbent
        return fastest

    def _incumbent(self) -> Name | None:
        """What this handle would pick without the present search."""
        recorded = [name_of(e.solver, e.config) for e in self._previous.entries] if self._previous else []
        standing = [] if self._limits.force else [name for name in recorded if name in self._space.options]
        return standing[0] if standing else self._space.untuned

    def _race(self, finalists: Sequence[Name]) -> list[list[float]] | Failure | None:
        """None if the budget leaves no time. One finalist runs alone only to find who spoilt a race."""
        limit_s = min(_FINAL_S, self._deadline - time.monotonic() + _GRACE_S)
        one_round_s = sum(self._passed()[name] for name in finalists) / 1e3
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
        trials, previous = store.trials(key) | self._current, store.record(key)
        complete = self._complete and not self._skipped
        ranked = [] if winner is None else [winner, *self._passed()]
        record = publishing.make_record(store.hardware, key, self._space, trials, previous, ranked, complete)
        if record.entries or previous is not None:
            store.save(record)
            self._on_result(record)

    def _report(self) -> ProblemReport:
        ranking = self._handle._dispatcher.ranking(self.problem)
        best = next(ranking.by_wti() if self.problem.empty else ranking.recorded(), None)
        tuned = untuned = None
        if best is not None and (self.problem.empty or best.time_ms is not None or self._passed()):
            tuned = Pick(best.option.solver.name, best.option.config, best.time_ms)
        if (name := self._space.untuned) is not None:
            job = self.job(name)
            same = tuned is not None and (tuned.solver, tuned.config) == (job.solver, job.config)
            untuned = tuned if same else Pick(job.solver, job.config, self._passed().get(name))
        failed = {
            n: (t.outcome.value, t.detail) for n, t in self._current.items() if t.outcome != Outcome.PASSED
        }
        failed |= {name: ("skipped", detail) for name, detail in self._skipped.items()}
        failures = [FailedTrial(name[0], self.job(name).config, *failure) for name, failure in failed.items()]
        return ProblemReport(self.problem, untuned, tuned, self._measurements, self._complete, failures)
