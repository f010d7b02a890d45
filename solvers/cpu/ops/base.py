"""What the solvers of the operations between convolutions have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import STRICT
from solvers.cpu.jit.program import Program, Slots, Stage
from solvers.cpu.sizing import useful_threads, wanted_tasks

# In a launch list the team is awake already, and each thread finds its half of the input in its own cache.
_WORTH_A_TASK_CYCLES = 4_000


class CpuOperationSolver(mi.Solver):
    """Takes every problem of its type, has no config, and runs from a native launch list."""

    def IsApplicable(self, ctx: mi.Context, problem: Any) -> bool | mi.Refusal:
        return True

    def GetTraits(self, ctx: mi.Context, problem: Any, config: mi.Config) -> mi.Traits:
        return STRICT

    def GetWti(self, ctx: mi.Context, problem: Any) -> float:
        return costs.wti(ctx, problem, self.cycles(problem, ctx.target.lanes))

    def cycles(self, problem: Any, lanes: int) -> float:
        """Of one core, with the operands in its caches."""
        raise NotImplementedError

    def tasks(self, ctx: mi.Context, problem: Any) -> int:
        cycles = self.cycles(problem, ctx.target.lanes)
        return wanted_tasks(max(min(ctx.threads, int(cycles / _WORTH_A_TASK_CYCLES)), 1), cycles)

    def plan(
        self,
        ctx: mi.Context,
        problem: Any,
        stages: Sequence[Stage],
        scratch_bytes: int = 0,
        constants: Sequence[float] = (),
    ) -> mi.Plan:
        parallel = useful_threads(ctx, self.cycles(problem, ctx.target.lanes)) > 1
        run = Program(ctx.target.runtime, stages, scratch_bytes, parallel, Slots.of(problem, constants))
        return mi.Plan(run, run.kernels, launches=run.launches)
