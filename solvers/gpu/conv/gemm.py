"""The base of the solvers that run a convolution on the matrix kernels."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, ClassVar

import miopen_py as mi
from solvers.gpu.conv import configs, tiles
from solvers.gpu.conv.base import GpuSolver
from solvers.gpu.conv.tiles import TileSet
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.program import Program
from solvers.gpu.planning import boxes, estimate, limits
from solvers.gpu.planning.assembly import assemble
from solvers.gpu.planning.copy_launches import clear_launch
from solvers.gpu.planning.gemm_launches import gemm_launch
from solvers.gpu.planning.instance import Instance, Tile
from solvers.gpu.planning.routes import Route, stage
from solvers.gpu.planning.staging import Staging
from solvers.gpu.planning.views import Conv, Sides

_ACCURACIES = {"ieee": "strict", "tf32x3": "standard", "tf32": "tf32"}
_SHORTEST_SLICE = 4  # steps
_HOPELESS = 2.5  # times the best estimate: such instances are not worth a trial

_Estimated = tuple[float, Instance]


class GemmSolver(GpuSolver):
    """Estimates its common tiles to find a default, and offers every tile that can run to tuning."""

    algorithm = "implicit_gemm"
    largest_split: ClassVar[int] = 128

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        raise NotImplementedError

    def tile_set(self, problem: mi.ConvProblem) -> TileSet:
        raise NotImplementedError

    def route(self, problem: mi.ConvProblem, tile: Tile, staging: str) -> Route:
        return Route(tile.loads, staging)

    def split_limit(self, problem: mi.ConvProblem) -> int:
        return 1 if problem.dtype == "int8" else self.largest_split

    def is_atomic(self, instance: Instance) -> bool:
        return False

    def partial_sums(self, problem: mi.ConvProblem, instance: Instance) -> int:
        """Slices of fp32 sums in the workspace. Atomic adds share one, as 16-bit sums would round each."""
        if self.is_atomic(instance):
            return int(problem.dtype != "fp32")
        return instance.split if instance.split > 1 else 0

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        refusal = self.problem_refusal(problem)
        if refusal is None:
            refusal = limits.index_refusal(problem)
        return True if refusal is None else refusal

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        default = self.default(ctx, problem)
        return mi.WTI_UNKNOWN if default is None else estimate.wti(problem, ctx.target.hardware, default[0])

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        default = self.default(ctx, problem)
        if default:
            yield configs.to_config(default[1])
        for instance in self.alternatives(ctx, problem):
            if not default or instance != default[1]:
                yield configs.to_config(instance)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        instance = configs.from_config(config)
        if isinstance(instance, mi.Refusal):
            return instance
        if instance.precision not in _precisions(problem, ctx.target.hardware):
            return mi.Refusal(f"the precision {instance.precision!r} is not one for this type and card")
        if instance.tile not in self._tiles(problem, instance.precision, every=True):
            return mi.Refusal("not one of the solver's tile instances")
        if instance.staging not in ("none", "inputs", "all"):
            return mi.Refusal("staging must be none, inputs or all")
        if not 1 <= instance.split <= self.split_limit(problem):
            return mi.Refusal(f"split must be between 1 and {self.split_limit(problem)}")
        if instance.box and instance.tile.loads != "box":
            return mi.Refusal("gathered loads take no box")
        refusal = self._refusal(ctx, problem, instance)
        return True if refusal is None else refusal

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return self._staged(problem, _instance(config)).workspace

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        return self._traits(_instance(config))

    def program(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Program:
        instance = _instance(config)
        staging, atomic = self._staged(problem, instance), self.is_atomic(instance)
        gemm = gemm_launch(staging.conv, instance, ctx.target.hardware, problem.fusion, atomic)
        return assemble(staging, [clear_launch(staging.conv.w), gemm] if atomic else [gemm], problem.fusion)

    @lru_cache(maxsize=64)  # noqa: B019  (solvers are few and stateless)
    def default(self, ctx: mi.Context, problem: mi.ConvProblem) -> _Estimated | None:
        """The common instance with the best estimate among those that the handle's filters allow."""
        precision = _precision(ctx, problem)
        common = self._tiles(problem, precision, every=False)
        for stagings in (_stagings, lambda problem, loads: ("none",)):
            candidates = self._estimated(ctx, problem, common, stagings, thorough=False)
            for seconds, instance in sorted(candidates):
                if self._is_usable(ctx, problem, instance):
                    return seconds, instance
        return None

    def alternatives(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterable[Instance]:
        """What tuning tries besides the default, the most promising first."""
        every = self._tiles(problem, _precision(ctx, problem), every=True)
        stagings = _stagings if ctx.workspace_limit is None else lambda *key: {*_stagings(*key), "none"}
        candidates = sorted(set(self._estimated(ctx, problem, every, stagings, thorough=True)))
        usable = [pair for pair in candidates if self._is_usable(ctx, problem, pair[1])]
        return [instance for seconds, instance in usable if seconds <= _HOPELESS * usable[0][0]]

    def splits(
        self, ctx: mi.Context, problem: mi.ConvProblem, waves: float, resident: int, thorough: bool
    ) -> Iterable[int]:
        """Splits worth estimating, given how many times the tiles fit into the card."""
        if problem.direction != "wrw" and waves < 1.5:
            return (1,)
        if thorough:
            splits = {int(waves * programs) for programs in range(1, min(resident, 3) + 1)}
            splits |= {1, 2, 3} if waves < 2 else {1} if waves < 4 else set()
        else:
            splits = {int(waves * min(resident, 3))} if problem.direction == "wrw" else {1, int(waves)}
        filtered = ctx.deterministic or ctx.workspace_limit is not None
        return splits | {1} if filtered else splits

    def _estimated(
        self,
        ctx: mi.Context,
        problem: mi.ConvProblem,
        tile_list: Iterable[Tile],
        stagings: Callable[[mi.ConvProblem, str], Iterable[str]],
        thorough: bool,
    ) -> Iterator[_Estimated]:
        hardware, precision = ctx.target.hardware, _precision(ctx, problem)
        for tile in tile_list:
            if tile.loads == "box" and not hardware.has_copy_engine:
                continue
            for staging in stagings(problem, tile.loads):
                conv, estimator = _estimator(problem, self.route(problem, tile, staging), hardware)
                if tile.strip and (conv.rank == 1 or limits.strip_fault(conv, tile)):
                    continue
                for box in _boxes(conv, tile, thorough):
                    unsplit = Instance(tile, box, 1, staging, precision)
                    count, steps = estimator.work(unsplit)
                    most = max(min(self.split_limit(problem), int(steps) // _SHORTEST_SLICE), 1)
                    waves = hardware.multiprocessors / count
                    splits = self.splits(ctx, problem, waves, estimator.resident(unsplit), thorough)
                    for split in {max(min(split, most), 1) for split in splits}:
                        instance = Instance(tile, box, split, staging, precision)
                        yield estimator.seconds(instance), instance

    def _tiles(self, problem: mi.ConvProblem, precision: str, every: bool) -> tuple[Tile, ...]:
        exact = problem.dtype == "fp32" and precision != "tf32"
        tile_set = tiles.EXACT_FP32 if exact else self.tile_set(problem)
        return tiles.scaled(tile_set.every if every else tile_set.common, problem.dtype)

    def _staged(self, problem: mi.ConvProblem, instance: Instance) -> Staging:
        route = self.route(problem, instance.tile, instance.staging)
        return stage(problem, route, self.partial_sums(problem, instance))

    def _traits(self, instance: Instance) -> mi.Traits:
        repeatable = instance.split == 1 or not self.is_atomic(instance)
        return mi.Traits(deterministic=repeatable, accuracy=_ACCURACIES[instance.precision], capturable=True)

    def _refusal(self, ctx: mi.Context, problem: mi.ConvProblem, instance: Instance) -> mi.Refusal | None:
        return limits.instance_refusal(self._staged(problem, instance), instance, ctx.target.hardware)

    def _is_usable(self, ctx: mi.Context, problem: mi.ConvProblem, instance: Instance) -> bool:
        limit = ctx.workspace_limit
        return (
            self._refusal(ctx, problem, instance) is None
            and (limit is None or self._staged(problem, instance).workspace <= limit)
            and (not ctx.deterministic or self._traits(instance).deterministic)
        )


class CkStyle(GemmSolver):
    """Lists every instance for tuning, and claims no estimate of its own."""

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_CK


@lru_cache(maxsize=64)
def _estimator(problem: mi.ConvProblem, route: Route, hardware: Hardware) -> tuple[Conv, Any]:
    staging = stage(problem, route, 0)
    return staging.conv, estimate.GemmEstimator(staging, hardware)


def _instance(valid_config: mi.Config) -> Instance:
    instance = configs.from_config(valid_config)
    assert isinstance(instance, Instance)
    return instance


def _boxes(conv: Conv, tile: Tile, thorough: bool) -> Iterable[Sides]:
    if tile.loads != "box":
        return ((),)
    return (boxes.best_box(conv, tile) if thorough else boxes.common_box(conv, tile),)


def _precisions(problem: mi.ConvProblem, hardware: Hardware) -> tuple[str, ...]:
    return tuple(_ACCURACIES) if problem.dtype == "fp32" and hardware.has_tf32 else ("ieee",)


def _precision(ctx: mi.Context, problem: mi.ConvProblem) -> str:
    """The fastest that the handle allows."""
    if problem.dtype != "fp32" or not ctx.target.hardware.has_tf32:
        return "ieee"
    return next(precision for precision, accuracy in _ACCURACIES.items() if accuracy == ctx.accuracy)


def _stagings(problem: mi.ConvProblem, loads: str) -> tuple[str, ...]:
    """The choices that can pay. Copies that gain nothing are left out whatever the choice."""
    if problem.channels_last:
        return ("all",)
    if loads == "gather":
        return ("inputs", "all")
    return ("inputs", "all") if max(*problem.filter, *problem.stride) == 1 else ("all",)
