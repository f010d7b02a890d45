"""Builds, checks and times candidates in the present process."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import attrs

from miopen_py.contracts.choice import Option
from miopen_py.contracts.problem import Problem
from miopen_py.contracts.solver import Context, Plan
from miopen_py.execution import calls
from miopen_py.tuning import timing
from miopen_py.tuning.checker import Checker, Verdict


@attrs.frozen
class Measurement:
    verdict: Verdict
    time_ms: float | None = None


class Bench:
    """One problem's operands. `compiling` surrounds work that no trial's timeout should cover.

    For a ragged problem, `call` may give it fitted to another call than the typical one.
    """

    def __init__(
        self,
        ctx: Context,
        problem: Problem,
        compiling: Callable[[], AbstractContextManager[Any]] = nullcontext,
        call: Problem | None = None,
        sampled: bool = False,
    ) -> None:
        self._ctx, self._runtime, self._compiling = ctx, ctx.target.runtime, compiling
        self._problem = problem.canonical()
        self._checker = Checker(self._runtime, call or self._problem, sampled)

    def check(self, option: Option, *, bound: bool = False) -> Verdict:
        plan = self._plan(option)
        with self._trial(option, plan, bound) as trial:
            verdict = _worst([trial.check(), *trial.check_other_entry()])
        return self._with_harder_samples(verdict, option, plan, bound)

    def _with_harder_samples(self, verdict: Verdict, option: Option, plan: Plan, bound: bool) -> Verdict:
        # tf32 rounds the operands themselves, and so promises nothing where they cancel.
        for sample in () if option.traits.accuracy == "tf32" else self._checker.harder:
            if verdict.fault:
                break
            with self._checker.using(sample), self._trial(option, plan, bound) as trial:
                harder = trial.check()
            if harder.fault or harder.doubts_earlier:
                fault = harder.fault and f"on data with a large mean, {harder.fault}"
                doubts = verdict.doubts_earlier or harder.doubts_earlier
                verdict = Verdict(max(verdict.error, harder.error), fault, doubts)
        return verdict

    def measure(self, option: Option, to_beat_ms: float = math.inf) -> Measurement:
        """Checked before it is timed, again after it has run, and also the other way, bound or not."""
        plan, bound = self._plan(option), self._problem.timed_bound
        with self._trial(option, plan, bound) as trial:
            verdicts = [trial.check()]
            if verdicts[0].fault:
                return Measurement(verdicts[0])
            time_ms = timing.best_time(self._timer(trial.launch), to_beat_ms)
            verdicts += [trial.check(), *trial.check_other_entry()]
        if plan.prepare is not None and self._problem.bindable:
            with self._trial(option, plan, not bound) as trial:
                verdicts.append(trial.check())
        verdict = self._with_harder_samples(_worst(verdicts), option, plan, bound)
        return Measurement(verdict, None if verdict.fault else time_ms)

    def race(self, options: Sequence[Option], limit_s: float) -> list[list[float]]:
        """Interleaved measurements of candidates that have passed."""
        with ExitStack() as stack:
            timers = []
            for option in options:
                trial = stack.enter_context(
                    self._trial(option, self._plan(option), self._problem.timed_bound)
                )
                trial.launch()
                timers.append(self._timer(trial.launch))
            measurements = timing.interleaved(timers, limit_s)
        self._checker.restore()
        return measurements

    def _timer(self, launch: Callable[[], Any]) -> timing.Timer:
        # Not before each measurement: copying a table can take a thousand times longer than updating it.
        self._checker.restore_updated()
        return self._runtime.timer(launch)

    def _plan(self, option: Option) -> Plan:
        plan = calls.build_plan(self._ctx, option.solver, self._problem, option.config)
        with self._compiling():
            self._runtime.compile(plan.kernels)
        return plan

    @contextmanager
    def _trial(self, option: Option, plan: Plan, bound: bool) -> Iterator[_Trial]:
        problem, runtime, checker = self._problem, self._runtime, self._checker
        if bound and problem.bindable:
            plan = calls.plan_with_constant(runtime, problem, plan, checker.arrays[problem.bindable])
        arguments, out, keywords = checker.arguments(bound=bound)
        workspace = runtime.take_workspace(option.workspace)
        runtime.poison(workspace)
        run = partial(plan.run, *arguments, out, workspace, **keywords)
        check = partial(checker.check, accuracy=option.traits.accuracy)
        try:
            if plan.produce is None:
                yield _Trial(run, partial(check, run))
            else:
                produce = partial(plan.produce, *arguments, workspace, **keywords)
                yield _Trial(
                    produce, partial(check, lambda: runtime.copy(produce(), out)), lambda: [check(run)]
                )
        except BaseException:
            checker.restore()
            raise
        finally:
            runtime.release_workspace(workspace)


@attrs.frozen
class _Trial:
    """`launch` is what a caller who gives no `out` would run: the plan's `produce`, if it has one."""

    launch: Callable[[], Any]
    check: Callable[[], Verdict]
    check_other_entry: Callable[[], list[Verdict]] = list


def _worst(verdicts: list[Verdict]) -> Verdict:
    worst = max(verdicts, key=lambda verdict: verdict.error)
    return attrs.evolve(worst, doubts_earlier=any(verdict.doubts_earlier for verdict in verdicts))
