"""Builds, checks and times candidates in the present process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import attrs

from miopen_py import calls
from miopen_py.problem import Problem
from miopen_py.selection.screen import Option
from miopen_py.tuning import timing
from miopen_py.tuning.checker import Checker, Verdict

if TYPE_CHECKING:
    from miopen_py.solver import Context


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
        with self._launcher(option, bound) as (launch, workspace):
            self._runtime.poison(workspace)
            return self._checker.check(launch, option.traits.accuracy)

    def measure(self, option: Option, to_beat_ms: float = math.inf) -> Measurement:
        with self._launcher(option, self._problem.timed_bound) as (launch, workspace):
            self._runtime.poison(workspace)
            verdict = self._checker.check(launch, option.traits.accuracy)
            if verdict.fault:
                return Measurement(verdict)
            time_ms = timing.best_time(self._timer(launch), to_beat_ms)
            if time_ms < to_beat_ms:
                # A would-be winner must also be right when it has run before.
                again = self._checker.check(launch, option.traits.accuracy)
                verdict = attrs.evolve(again, doubts_earlier=again.doubts_earlier or verdict.doubts_earlier)
            return Measurement(verdict, None if verdict.fault else time_ms)

    def race(self, options: Sequence[Option], limit_s: float) -> list[list[float]]:
        """Interleaved measurements of candidates that have passed."""
        with ExitStack() as stack:
            timers = []
            for option in options:
                launch, _ = stack.enter_context(self._launcher(option, self._problem.timed_bound))
                launch()
                timers.append(self._timer(launch))
            return timing.interleaved(timers, limit_s)

    def _timer(self, launch: Callable[[], Any]) -> timing.Timer:
        measure = self._runtime.timer(launch)

        def timer() -> float:
            self._checker.restore_updated()
            return measure()

        return timer

    @contextmanager
    def _launcher(self, option: Option, bound: bool) -> Iterator[tuple[Callable[[], Any], Any]]:
        checker, problem = self._checker, self._problem
        plan = calls.build_plan(self._ctx, option.solver, problem, option.config)
        with self._compiling():
            self._runtime.compile(plan.kernels)
        run, arguments = plan.run, checker.arguments
        if bound and problem.bindable:
            constant = checker.arrays[problem.bindable]
            run = calls.plan_with_constant(self._runtime, problem, plan, constant).run
            arguments = [array for array in arguments if array is not constant]
        workspace = self._runtime.take_workspace(option.workspace)
        try:
            yield (lambda: run(*arguments, checker.out, workspace, **checker.keywords)), workspace
        finally:
            self._runtime.release_workspace(workspace)
            checker.changed_input()
