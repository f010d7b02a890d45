"""One command of a command buffer: what it runs, on what, and whether that can be captured."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs

from miopen_py.contracts.problem import RaggedProblem
from miopen_py.contracts.solver import Plan
from miopen_py.contracts.target import Step, Target
from miopen_py.errors import BadOperand, BadSetting
from miopen_py.execution import calls, categories
from miopen_py.execution.solution import BoundSolution, Solution
from miopen_py.problems.operation import OperationProblem


@attrs.frozen
class Command:
    """Declares a function safe to capture: it does the same work on the same arrays at every call.

    On a GPU it must only launch kernels on the current stream, since replays skip its Python.
    """

    function: Callable[..., Any] = attrs.field()
    category: str = attrs.field(default="fusion", converter=categories.category)

    @function.validator
    def _callable(self, attribute: Any, value: Any) -> None:
        if not callable(value):
            raise BadSetting(f"a Command takes a function, not {value!r}")

    def __call__(self, *operands: Any, **keywords: Any) -> Any:
        return self.function(*operands, **keywords)


@attrs.frozen(eq=False, repr=False)
class BoundCommand:
    """A command with its operands. `obstacle` says why it can never be captured, if that is so."""

    command: Any
    operands: tuple[Any, ...]
    keywords: Mapping[str, Any]
    category: str | None = None
    obstacle: str | None = None
    workspace: int = 0
    # Takes the workspace.
    step: Callable[[Any], Step] | None = None
    is_native: bool = False  # whether that step has native records

    @classmethod
    def of(
        cls, target: Target, command: Any, operands: tuple[Any, ...], keywords: dict[str, Any]
    ) -> BoundCommand:
        """Solutions are compiled, and their operands checked, now."""
        if isinstance(command, Solution | BoundSolution):
            return _bound_solution(target, command, operands, keywords)
        if isinstance(command, Command):
            step = Step(partial(command.function, *operands, **keywords))
            return cls(command, operands, keywords, command.category, step=lambda workspace: step)
        if not callable(command):
            raise BadOperand(
                f"a command is a Solution, a Command or a function, not {type(command).__name__}"
            )
        return cls(command, operands, keywords, obstacle="a plain callable is never captured; see mi.Command")

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.operands, *self.keywords.values())

    def run(self) -> None:
        self.command(*self.operands, **self.keywords)

    def __repr__(self) -> str:
        command = getattr(self.command, "solution", getattr(self.command, "function", self.command))
        return f"<{getattr(command, 'solver', None) or getattr(command, '__name__', type(command).__name__)}>"


def _bound_solution(
    target: Target, command: Solution | BoundSolution, operands: tuple[Any, ...], keywords: dict[str, Any]
) -> BoundCommand:
    solution = command.solution if isinstance(command, BoundSolution) else command
    theirs = solution._ctx.target
    if theirs.device != target.device:
        raise BadOperand(
            f"a solution for {theirs.identity.name} cannot join a buffer of {target.identity.name}"
        )
    plan, problem, runtime = command._built(), solution.problem, theirs.runtime
    if isinstance(problem, RaggedProblem):
        return BoundCommand(
            command, operands, keywords, obstacle="each call checks the values of its operands"
        )
    passed: list[Any] = []
    bound = problem.bindable if isinstance(command, BoundSolution) else None
    check = calls.checked_call(
        runtime, problem, solution.solver, Plan(lambda *a, **k: passed.extend([a, k])), 0, bound
    )
    out = check(operands, keywords.get("out"), {name: v for name, v in keywords.items() if name != "out"})
    keywords = keywords if out is None else {**keywords, "out": out}
    category = categories.FUSION if isinstance(problem, OperationProblem) else categories.CONVOLUTION
    added = BoundCommand(command, operands, keywords, category)
    if problem.empty:
        return attrs.evolve(added, obstacle="the problem is empty")
    if not solution._running.traits.capturable:
        return attrs.evolve(added, obstacle=f"{solution.solver} does not declare itself capturable")
    arrays, named = passed[0][:-1], passed[1]
    given = [
        *operands,
        *(value for name, value in keywords.items() if hasattr(value, "shape") and value.shape),
    ]
    for array in (*arrays, *(value for name, value in named.items() if name not in problem.scalars)):
        if array is not None and not any(runtime.overlaps(array, original) for original in given):
            return attrs.evolve(added, obstacle="an operand is strided or unaligned, so each call copies it")

    def step(workspace: Any) -> Step:
        run, launches = (f and partial(f, *arrays, workspace, **named) for f in (plan.run, plan.launches))
        assert run is not None
        return Step(run, launches)

    workspace = solution._running.workspace
    return attrs.evolve(added, workspace=workspace, step=step, is_native=plan.launches is not None)
