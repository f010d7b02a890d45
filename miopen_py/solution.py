"""A chosen solver and config, ready to call."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from miopen_py.calls import build_plan, checked_call, plan_with_constant
from miopen_py.errors import BadOperand, Error, SolverError, describe
from miopen_py.problem import Problem
from miopen_py.solver import Context, Plan, Traits

if TYPE_CHECKING:
    from miopen_py.selection.ranking import Choice


class Solution:
    """Immutable, and safe to call from many threads. Kernels compile at `compile()` or the first call."""

    __slots__ = ("__weakref__", "_call", "_choice", "_ctx", "_plan", "_problem", "_substitute", "_workspace")

    def __init__(
        self,
        ctx: Context,
        problem: Problem,
        choice: Choice,
        substitute: Callable[[Exception], Solution] | None = None,
    ) -> None:
        """`substitute` gives the solution to run instead if this solver cannot build its own."""
        self._ctx, self._problem, self._choice, self._substitute = ctx, problem, choice, substitute
        self._workspace = choice.option.workspace
        self._plan: Plan | None = None
        self._call: Callable[..., Any] | None = None

    @property
    def problem(self) -> Problem:
        return self._problem

    @property
    def solver(self) -> str:
        return self._choice.option.solver.name

    @property
    def algorithm(self) -> str:
        return self._choice.option.solver.algorithm

    @property
    def config(self) -> dict[str, Any]:
        return dict(self._choice.option.config)

    @property
    def source(self) -> str:
        """One of "find-db", "borrowed", "measured" and the heuristic's name."""
        return self._choice.source

    @property
    def wti(self) -> float:
        return self._choice.wti

    @property
    def workspace(self) -> int:
        """Bytes of scratch memory that each call takes."""
        return self._choice.option.workspace

    @property
    def time_ms(self) -> float | None:
        """None unless this problem was measured on this hardware."""
        return self._choice.time_ms

    @property
    def traits(self) -> Traits:
        return self._choice.option.traits

    def compile(self) -> Solution:
        """Build the kernels now; returns this solution."""
        if self._call is None:
            runtime = self._ctx.target.runtime
            plan = self._plan = self._build()
            self._call = checked_call(runtime, self._problem, self.solver, plan.run, self._workspace)
        return self

    def _build(self) -> Plan:
        if self._problem.empty:
            return Plan(lambda *operands, **keywords: None)
        option = self._choice.option
        try:
            plan = build_plan(self._ctx, option.solver, self._problem.canonical(), option.config)
            self._ctx.target.runtime.compile(plan.kernels)
        except Warning:  # one that the user turned into an error
            raise
        except Exception as error:
            if self._substitute is None:
                raise SolverError(f"{self.solver} could not build its kernel: {describe(error)}") from error
            try:
                other = self._substitute(error).compile()
            except Error as nothing_left:
                raise nothing_left from error
            assert other._plan is not None
            plan, self._workspace = other._plan, other._workspace
        return plan

    def __call__(self, *operands: Any, out: Any = None, **keywords: Any) -> Any:
        call = self._call or self.compile()._call
        assert call is not None
        return call(operands, out, keywords)

    def bind(self, constant: Any) -> BoundSolution:
        """Prepare constant weights once. Later changes to the array do not reach the result."""
        name = self._problem.bindable
        if name is None:
            raise BadOperand(f"{self._problem.label()} has no constant operand to bind")
        runtime = self._ctx.target.runtime
        plan = self.compile()._plan
        assert plan is not None
        run = plan_with_constant(runtime, self._problem, plan, constant)
        return BoundSolution(
            self, checked_call(runtime, self._problem, self.solver, run, self._workspace, name)
        )

    def __repr__(self) -> str:
        measured = "" if self.time_ms is None else f", time_ms={self.time_ms:.4g}"
        return (
            f"Solution(solver={self.solver!r}, config={self.config}, source={self.source!r}, "
            f"wti={self.wti:.3g}, workspace={self.workspace}{measured})"
        )


class BoundSolution:
    """A solution with its weights prepared: call it without them."""

    __slots__ = ("_call", "_solution")

    def __init__(self, solution: Solution, call: Callable[..., Any]) -> None:
        self._solution, self._call = solution, call

    @property
    def solution(self) -> Solution:
        return self._solution

    def __call__(self, *operands: Any, out: Any = None, **keywords: Any) -> Any:
        return self._call(operands, out, keywords)
