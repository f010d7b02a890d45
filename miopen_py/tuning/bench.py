"""Builds, checks and times candidates in the present process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import attrs

from miopen_py import calls
from miopen_py.problem import Problem
from miopen_py.selection.screen import Option
from miopen_py.solver import Context, Plan
from miopen_py.tuning import timing
from miopen_py.tuning.checker import Checker, Verdict


@attrs.frozen
class Measurement:
    verdict: Verdict
    time_ms: float | None = None


class Bench:
    """One problem's operands. `compiling` surrounds work that no trial's timeout should cover."""

    def __init__(
        self,
        ctx: Context,
        problem: Problem,
        compiling: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self._ctx, self._runtime, self._compiling = ctx, ctx.target.runtime, compiling
        self._problem = problem.canonical()
        self._checker = Checker(self._runtime, self._problem)

    def check(self, option: Option, *, bound: bool = False) -> Verdict:
        return self._check(option, self._plan(option), bound)

    def measure(self, option: Option, to_beat_ms: float = math.inf) -> Measurement:
        """Checked before it is timed, again after it has run, and also the other way, bound or not."""
        plan, bound = self._plan(option), self._problem.timed_bound
        with self._launcher(option, plan, bound) as (launch, workspace):
            self._runtime.poison(workspace)
            verdicts = [self._checker.check(launch, option.traits.accuracy)]
            if verdicts[0].fault:
                return Measurement(verdicts[0])
            time_ms = timing.best_time(self._timer(launch), to_beat_ms)
            if plan.prepare is None or time_ms < to_beat_ms:  # else the check below is the second
                verdicts.append(self._checker.check(launch, option.traits.accuracy))
        if plan.prepare is not None and self._problem.bindable:
            verdicts.append(self._check(option, plan, not bound))
        worst = max(verdicts, key=lambda verdict: verdict.error)
        verdict = attrs.evolve(worst, doubts_earlier=any(verdict.doubts_earlier for verdict in verdicts))
        return Measurement(verdict, None if verdict.fault else time_ms)

    def _check(self, option: Option, plan: Plan, bound: bool) -> Verdict:
        with self._launcher(option, plan, bound) as (launch, workspace):
            self._runtime.poison(workspace)
            return self._checker.check(launch, option.traits.accuracy)

    def race(self, options: Sequence[Option], limit_s: float) -> list[list[float]]:
        """Interleaved measurements of candidates that have passed."""
        with ExitStack() as stack:
            timers = []
            for option in options:
                launch, _ = stack.enter_context(
                    self._launcher(option, self._plan(option), self._problem.timed_bound)
                )
                launch()
                timers.append(self._timer(launch))
            measurements = timing.interleaved(timers, limit_s)
        self._checker.restore()
        return measurements

    def _timer(self, launch: Callable[[], Any]) -> timing.Timer:
        measure = self._runtime.timer(launch)

        def timer() -> float:
            self._checker.restore_updated()
            return measure()

        return timer

    def _plan(self, option: Option) -> Plan:
        plan = calls.build_plan(self._ctx, option.solver, self._problem, option.config)
        with self._compiling():
            self._runtime.compile(plan.kernels)
        return plan

    @contextmanager
    def _launcher(self, option: Option, plan: Plan, bound: bool) -> Iterator[tuple[Callable[[], Any], Any]]:
        problem, run = self._problem, plan.run
        # Views of its own, so that a solver which reshapes one in place spoils no other's trial.
        views = {name: array.reshape(array.shape) for name, array in self._checker.arrays.items()}
        keywords = {name: views.get(name, value) for name, value in self._checker.keywords.items()}
        out = views[written.name] if (written := calls.result(problem)) else None
        if bound and problem.bindable:
            run = calls.plan_with_constant(self._runtime, problem, plan, views.pop(problem.bindable)).run
        arguments = [views[operand.name] for operand in calls.positional(problem) if operand.name in views]
        workspace = self._runtime.take_workspace(option.workspace)
        try:
            yield (lambda: run(*arguments, out, workspace, **keywords)), workspace
        except BaseException:
            self._checker.restore()
            raise
        finally:
            self._runtime.release_workspace(workspace)
