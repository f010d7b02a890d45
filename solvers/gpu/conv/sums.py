"""Convolutions that give a norm its sums. A config names the convolution's solver, and holds its config."""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

import attrs

import miopen_py as mi
from miopen_py.internal import (
    NormGradientProblem,
    NormSumsProblem,
    StatisticsProblem,
    build_plan,
    reraise_interruption,
)
from solvers.gpu.conv import configs
from solvers.gpu.conv.gemm import GemmSolver
from solvers.gpu.conv.patches import GpuPatchGemm
from solvers.gpu.conv.planning import limits, sum_launches
from solvers.gpu.conv.planning.instance import Instance
from solvers.gpu.conv.planning.views import Sides
from solvers.gpu.conv.tiles import box
from solvers.gpu.device.program import Program

_EVERY_TILE = {"fwd": "GpuCkFwd", "bwd": "GpuCkBwd"}
_MOST_TRIALS = 12


def _config(solver: str, config: mi.Config) -> mi.Config:
    return {"solver": solver, "config": json.dumps(config, sort_keys=True)}


def _plain(ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> mi.Solution:
    return ctx.find(problem.conv, solver=config["solver"], config=json.loads(config["config"]))


def _pick(ctx: mi.Context, problem: NormSumsProblem) -> mi.Solution | None:
    try:
        return ctx.find(problem.conv)
    except mi.NoSolution:
        return None


class _SumsSolver(mi.Solver):
    target = "gpu"
    problem_type = (StatisticsProblem, NormGradientProblem)
    supports = frozenset({"pad_end"})

    def IsApplicable(self, ctx: mi.Context, problem: NormSumsProblem) -> bool | mi.Refusal:
        refusal = limits.index_refusal(problem.conv)
        return True if refusal is None else refusal

    def IsValidConfig(
        self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config
    ) -> bool | mi.Refusal:
        if config.keys() != {"solver", "config"} or not all(isinstance(v, str) for v in config.values()):
            return mi.Refusal("the config must have the texts `solver` and `config`")
        try:
            _plain(ctx, problem, config)
        except (mi.NoSolution, mi.BadSetting, ValueError, RecursionError) as error:
            reraise_interruption(error)
            return mi.Refusal(str(error))
        return True

    def GetTraits(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> mi.Traits:
        return _plain(ctx, problem, config).traits


class GpuSumsApart(_SumsSolver):
    """Any solver, and then a pass over its result."""

    algorithm = "unfused"

    def GetWti(self, ctx: mi.Context, problem: NormSumsProblem) -> float:
        return (mi.WTI_NAIVE + mi.WTI_CK) / 2

    def GetConfigs(self, ctx: mi.Context, problem: NormSumsProblem) -> Iterator[mi.Config]:
        if pick := _pick(ctx, problem):
            yield _config(pick.solver, pick.config)

    def GetWorkspaceSize(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> int:
        return max(_plain(ctx, problem, config).workspace, sum_launches.apart(problem).workspace)

    def GetSolution(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> mi.Plan:
        plain = _plain(ctx, problem, config)
        option, own = plain._choice.option, {o.name for o in problem.operands[len(problem.conv.operands) :]}
        first = build_plan(ctx, option.solver, problem.conv, option.config)
        second = Program(launches=sum_launches.apart(problem).launches).plan(ctx.target.runtime, problem)

        def both(run: Callable[..., Any]) -> Callable[..., None]:
            def call(images: Any, w: Any, out: Any, workspace: Any, **named: Any) -> None:
                others = {name: value for name, value in named.items() if name not in own}
                run(images, w, out, workspace[: option.workspace], **others)
                second.run(images, images, out, workspace, **named)  # w may be in a prepared form

            return call

        kernels = (*first.kernels, *second.kernels)
        return mi.Plan(
            both(first.run), kernels, first.prepare, first.run_prepared and both(first.run_prepared)
        )


class GpuSumsInEpilogue(_SumsSolver):
    """A matrix kernel sums its tiles before it stores them, which saves reading the result again."""

    algorithm = "implicit_gemm"

    def GetWti(self, ctx: mi.Context, problem: NormSumsProblem) -> float:
        """Where the convolution is faster by a kernel that cannot sum, only tuning can tell."""
        return mi.WTI_CK if next(self._like_the_pick(ctx, problem), None) else mi.WTI_UNKNOWN

    def GetConfigs(self, ctx: mi.Context, problem: NormSumsProblem) -> Iterator[mi.Config]:
        if default := next(self._like_the_pick(ctx, problem), None):
            yield default
        try:
            solver = ctx.find(problem.conv, solver=_EVERY_TILE[problem.conv.direction])._choice.option.solver
        except mi.NoSolution:
            return
        others = (_config(solver.name, config) for config in solver.GetConfigs(ctx, problem.conv))
        usable = (one for one in others if one != default and self.IsValidConfig(ctx, problem, one) is True)
        yield from itertools.islice(usable, _MOST_TRIALS)

    def _like_the_pick(self, ctx: mi.Context, problem: NormSumsProblem) -> Iterator[mi.Config]:
        pick = _pick(ctx, problem)
        if pick is None:
            return
        if not isinstance(pick._choice.option.solver, GemmSolver):
            if self.IsValidConfig(ctx, problem, config := _config(pick.solver, pick.config)) is True:
                yield config
            return
        name, instance = pick.solver, configs.from_valid_config(pick.config)
        if instance.tile.persistent:  # a lone program could not hide the sums behind another's loads
            tile = box(
                128, 128 if problem.sum_shape[1] > 64 else 64, 128 // mi.ITEM_SIZES[problem.conv.dtype], 4, 3
            )
            name, instance = (
                _EVERY_TILE[problem.conv.direction],
                instance._replace(
                    tile=tile, box=_halved(instance.box) if instance.tile.block_m > 128 else instance.box
                ),
            )
        for one in (instance, *_within_images(problem, instance)):
            if self.IsValidConfig(ctx, problem, config := _config(name, configs.to_config(one))) is True:
                yield config

    def IsValidConfig(
        self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config
    ) -> bool | mi.Refusal:
        if (valid := super().IsValidConfig(ctx, problem, config)) is not True:
            return valid
        option = _plain(ctx, problem, config)._choice.option
        if not isinstance(option.solver, GemmSolver | GpuPatchGemm):
            return mi.Refusal(f"{option.solver.name} has no matrix kernel of ours")
        launch = option.solver.program(ctx, problem.conv, option.config).launches[-1]
        if not sum_launches.parts_in_epilogue(problem, launch) or (
            launch.arguments.get("PERSISTENT") and isinstance(problem, NormGradientProblem)
        ):
            return mi.Refusal(
                "each program must write one tile of the result itself, within one sum's pixels"
            )
        return True

    def _parts(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> tuple[Program, int]:
        option: Any = _plain(ctx, problem, config)._choice.option
        plain = option.solver.program(ctx, problem.conv, option.config)
        launches, workspace = sum_launches.in_epilogue(problem, plain.launches[-1], option.workspace)
        return attrs.evolve(plain, launches=(*plain.launches[:-1], *launches)), workspace

    def program(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> Program:
        return self._parts(ctx, problem, config)[0]

    def GetWorkspaceSize(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> int:
        return self._parts(ctx, problem, config)[1]

    def GetSolution(self, ctx: mi.Context, problem: NormSumsProblem, config: mi.Config) -> mi.Plan:
        return self.program(ctx, problem, config).plan(ctx.target.runtime, problem)


def _halved(extents: Sides) -> Sides:
    return extents if math.prod(extents) <= 128 else (*extents[:-1], max(extents[-1] // 2, 1))


def _within_images(problem: NormSumsProblem, instance: Instance) -> Iterator[Instance]:
    """With the images of a box traded for more pixels along one axis, where those are all inside."""
    images = instance.tile.block_m // math.prod(instance.box)
    for axis, extent in reversed(list(enumerate(instance.box))):
        if problem.result.shape[1 + axis] % (extent * images) == 0:
            yield instance._replace(box=(*instance.box[:axis], extent * images, *instance.box[axis + 1 :]))


SOLVERS: tuple[type[mi.Solver], ...] = (GpuSumsInEpilogue, GpuSumsApart)
