"""One problem's trials: which of the stored ones still stand, and each new one, saved as it ends."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import attrs

from finddb import Outcome, Record, Trial
from miopen_py.engine import Engine
from miopen_py.storage import provenance
from miopen_py.tuning.limits import Limits
from miopen_py.tuning.publishing import OUT_OF_BUDGET
from miopen_py.tuning.report import FailedTrial
from miopen_py.tuning.space import Name, Space
from miopen_py.tuning.worker import Failure

Result = Trial | Record


class Trials:
    """`current` are the trials that stand for this search; with `force`, only its own."""

    def __init__(
        self, engine: Engine, key: str, space: Space, limits: Limits, on_result: Callable[[Result], None]
    ) -> None:
        self._engine, self._key, self._space = engine, key, space
        self._limits, self._on_result = limits, on_result
        solvers = {option.solver.name: option.solver for option in space.options.values()}
        self._versions = {name: provenance.versions(engine.target, one) for name, one in solvers.items()}
        self.stored = engine.store.trials(key)
        self.current = {name: trial for name, trial in self.stored.items() if self._stands(name, trial)}
        self.skipped: dict[Name, str] = {}
        self.measurements = 0

    def _stands(self, name: Name, trial: Trial) -> bool:
        limits = self._limits
        if limits.force or name not in self._space.options or trial.versions != self._versions[name[0]]:
            return False
        if trial.outcome != Outcome.TIMED_OUT:
            return True
        # Such a trial's time is the limit that it ran into.
        more_time = limits.timeout_given and limits.timeout_s * 1e3 > (trial.time_ms or 0)
        return trial.detail != OUT_OF_BUDGET and not more_time

    def passed(self) -> dict[Name, float]:
        """Times of the current trials that passed, fastest first."""
        times = {
            name: trial.time_ms
            for name, trial in self.current.items()
            if trial.outcome == Outcome.PASSED and trial.time_ms is not None
        }
        return dict(sorted(times.items(), key=lambda item: item[1]))

    def best_ms(self) -> float:
        return next(iter(self.passed().values()), math.inf)

    def failures(self) -> list[FailedTrial]:
        failed = {
            n: (t.outcome.value, t.detail) for n, t in self.current.items() if t.outcome != Outcome.PASSED
        }
        failed |= {name: ("skipped", detail) for name, detail in self.skipped.items()}
        return [FailedTrial(n[0], self._space.options[n].config, *failure) for n, failure in failed.items()]

    def enter(self, name: Name, outcome: Outcome, time_ms: float | None, detail: str) -> None:
        self.current[name] = self._save(name, self._trial(name, outcome, time_ms, detail))
        self.measurements += 1
        self._engine.counters.measurements += 1

    def enter_failure(self, name: Name, failure: Failure) -> None:
        if failure.kind == "skipped":
            self.skipped[name] = failure.detail
        else:
            limit_ms = self._limits.timeout_s * 1e3 if failure.kind == "timed out" else None
            self.enter(name, Outcome(failure.kind), limit_ms, failure.detail)

    def enter_cut_short(self, name: Name, time_ms: float) -> None:
        """The budget's end says nothing about the candidate, so this replaces no verdict."""
        if name not in self.stored or self.stored[name].detail == OUT_OF_BUDGET:
            self._save(name, self._trial(name, Outcome.TIMED_OUT, time_ms, OUT_OF_BUDGET))
            self.current.pop(name, None)

    def retime(self, name: Name, time_ms: float) -> None:
        self.current[name] = self._save(name, attrs.evolve(self.current[name], time_ms=time_ms))

    def _trial(self, name: Name, outcome: Outcome, time_ms: float | None, detail: str) -> Trial:
        option = self._space.options[name]
        facts = (
            option.config,
            outcome,
            time_ms,
            option.workspace,
            self._versions[name[0]],
            detail,
            time.time(),
        )
        return Trial(self._engine.store.hardware, self._key, name[0], *facts)

    def _save(self, name: Name, trial: Trial) -> Trial:
        self.stored[name] = trial
        self._engine.store.save(trial)
        self._on_result(trial)
        return trial
