"""The base of the solvers that run a convolution on the matrix kernels."""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import ClassVar, NamedTuple

import miopen_py as mi
from solvers.gpu.conv import configs, tiles
from solvers.gpu.conv.base import GpuSolver
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.program import Program
from solvers.gpu.planning import estimate, limits
from solvers.gpu.planning.assembly import assemble
from solvers.gpu.planning.boxes import choose_box
from solvers.gpu.planning.copy_launches import clear_launch
from solvers.gpu.planning.gemm_launches import gemm_launch
from solvers.gpu.planning.instance import Instance, Tile
from solvers.gpu.planning.routes import STAGINGS, Route, is_1x1, stage
from solvers.gpu.planning.shape import GemmShape, gemm_shape
from solvers.gpu.planning.staging import Staging
from solvers.gpu.planning.strips import strip_fault
from solvers.gpu.planning.views import PIXEL_VECTOR

_PRECISIONS = {"strict": "ieee", "standard": "tf32x3", "tf32": "tf32"}  # of fp32 products, by accuracy
_TRAITS = {
    (precision, repeatable): mi.Traits(deterministic=repeatable, accuracy=accuracy, capturable=True)
    for accuracy, precision in _PRECISIONS.items()
    for repeatable in (False, True)
}
_SHORTEST_SLICE = 4  # steps
_HOPELESS = 2.0  # times the best estimate: such instances are not worth a trial
_GOOD_FILL = 0.8  # of boxes with pixels: beyond it, gathered tiles are not even estimated


class Conditions(NamedTuple):
    """The part of a context that choosing an instance depends on."""

    hardware: Hardware
    accuracy: str
    deterministic: bool
    workspace_limit: int | None

    @classmethod
    def of(cls, ctx: mi.Context) -> "Conditions":
        return cls(ctx.target.hardware, ctx.accuracy, ctx.deterministic, ctx.workspace_limit)

    @property
    def filtered(self) -> bool:
        return self.deterministic or self.workspace_limit is not None

    def precision(self, problem: mi.ConvProblem) -> str:
        """The fastest that the accuracy allows."""
        return _PRECISIONS[self.accuracy] if problem.dtype == "fp32" and self.hardware.has_tf32 else "ieee"


class GemmSolver(GpuSolver):
    """Estimates its common tiles to find a default, and offers every tile that can run to tuning."""

    algorithm = "implicit_gemm"
    offers_alternatives: ClassVar[bool] = True

    def problem_refusal(self, problem: mi.ConvProblem) -> mi.Refusal | None:
        raise NotImplementedError

    def tile_set(self, problem: mi.ConvProblem) -> tiles.TileSet:
        raise NotImplementedError

    def route(self, problem: mi.ConvProblem, tile: Tile, staging: str) -> Route:
        return Route(tile.loads, staging)

    def split_limit(self, problem: mi.ConvProblem) -> int:
        return 1 if problem.dtype == "int8" else 128

    def splits(
        self, conditions: Conditions, weights: bool, fits: float, resident: int, thorough: bool
    ) -> set[int]:
        """Splits worth estimating, for tiles that would fit into the card `fits` times."""
        if fits < 0.3 and not weights:
            return {1}
        if thorough:
            splits = {int(fits * programs) for programs in range(1, min(resident, 3) + 1)}
            splits |= {1, 2, 3} if fits < 2 else {1} if fits < 4 else set()
        elif fits < 2:
            splits = {1, 3}
        else:
            splits = {int(fits), int(fits * min(resident, 3)) if weights else 1}
        return splits | {1} if conditions.filtered else splits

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
        conditions = Conditions.of(ctx)
        ranked = self._ranked(conditions, problem, False)
        for seconds, instance in ranked:
            # Staging an instance to judge it takes longer than all the estimates.
            if not conditions.filtered or self._is_usable(conditions, problem, instance):
                return estimate.wti(problem, conditions.hardware, seconds)
        return mi.WTI_COMPUTED_MIN

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        conditions = Conditions.of(ctx)
        default = next(self._usable(conditions, problem, thorough=False), None)
        if default is not None:
            yield configs.to_config(default)
        if self.offers_alternatives or default is None:
            for instance in self._usable(conditions, problem, thorough=True):
                if instance != default:
                    yield configs.to_config(instance)

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        instance, hardware = configs.from_config(config), ctx.target.hardware
        if isinstance(instance, mi.Refusal):
            return instance
        rounding_allowed = problem.dtype == "fp32" and hardware.has_tf32
        if instance.precision not in (_PRECISIONS.values() if rounding_allowed else ("ieee",)):
            return mi.Refusal(f"the precision {instance.precision!r} is not one for this type and card")
        if instance.tile not in self._tiles(problem, instance.precision, thorough=True):
            return mi.Refusal("not one of the solver's tile instances")
        if instance.staging not in STAGINGS:
            return mi.Refusal(f"staging must be one of {', '.join(STAGINGS)}")
        if not 1 <= instance.split <= self.split_limit(problem):
            return mi.Refusal(f"split must be between 1 and {self.split_limit(problem)}")
        refusal = self._staged(problem, instance, hardware)[1]
        return True if refusal is None else refusal

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return self._staged(problem, configs.from_valid_config(config), ctx.target.hardware)[0].workspace

    def GetTraits(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Traits:
        instance = configs.from_valid_config(config)
        return _TRAITS[instance.precision, self._is_repeatable(instance)]

    def program(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Program:
        instance, hardware = configs.from_valid_config(config), ctx.target.hardware
        staging, atomic = self._staged(problem, instance, hardware)[0], self.is_atomic(instance)
        gemm = gemm_launch(staging.conv, instance, hardware, problem.fusion, atomic)
        return assemble(staging, [clear_launch(staging.conv.w), gemm] if atomic else [gemm], problem.fusion)

    def _usable(self, conditions: Conditions, problem: mi.ConvProblem, thorough: bool) -> Iterator[Instance]:
        """The most promising first."""
        best = math.inf
        for seconds, instance in self._ranked(conditions, problem, thorough):
            if seconds > _HOPELESS * best:
                return
            if self._is_usable(conditions, problem, instance):
                best = min(best, seconds)
                yield instance

    @lru_cache(maxsize=64)  # noqa: B019  (solvers are few and stateless)
    def _ranked(
        self, conditions: Conditions, problem: mi.ConvProblem, thorough: bool
    ) -> list[tuple[float, Instance]]:
        hardware, precision = conditions.hardware, conditions.precision(problem)
        weights, split_limit = problem.direction == "wrw", self.split_limit(problem)
        boxes_suffice = False
        ranked = []
        *_, last_tile = tile_list = self._tiles(problem, precision, thorough)
        for tile in tile_list:
            if (boxes_suffice and tile.loads == "gather") or (
                tile.loads == "box" and not hardware.has_copy_engine
            ):
                continue
            if tile.persistent and not thorough and _has_residual(problem):
                continue  # a lone program would wait for each tile of the residual
            for staging in _stagings(conditions, problem, tile.loads, thorough):
                shape = gemm_shape(problem, self.route(problem, tile, staging))
                scalar = "scalar" in (shape.x_access, shape.y_access)
                if not _suits(shape, tile) or (scalar and not thorough and tile is not last_tile):
                    continue
                blocks, box = choose_box(shape, tile, thorough)
                gemm = estimate.GemmEstimate(shape, tile, blocks, box, problem.dtype, precision, hardware)
                most = min(split_limit, int(gemm.steps) // _SHORTEST_SLICE)
                if most <= 1 or tile.persistent or not (thorough or weights or tile.block_m == tile.block_n):
                    splits = {1}
                else:
                    fits = hardware.multiprocessors / gemm.tiles
                    splits = {
                        max(min(split, most), 1)
                        for split in self.splits(conditions, weights, fits, gemm.resident, thorough)
                    }
                for split in splits:
                    ranked.append((gemm.seconds(split), Instance(tile, box, split, staging, precision)))
                if tile.loads == "box" and not (
                    thorough or conditions.filtered or shape.copies or tile.strip
                ):
                    covered = blocks * (tile.block_k if weights else tile.block_m)
                    boxes_suffice |= shape.images * math.prod(shape.sizes) > _GOOD_FILL * covered
        return sorted(ranked)

    def _tiles(self, problem: mi.ConvProblem, precision: str, thorough: bool) -> tuple[Tile, ...]:
        exact = problem.dtype == "fp32" and precision != "tf32"
        return (tiles.EXACT_FP32 if exact else self.tile_set(problem)).scaled(problem.dtype, thorough)

    @lru_cache(maxsize=64)  # noqa: B019
    def _staged(
        self, problem: mi.ConvProblem, instance: Instance, hardware: Hardware
    ) -> tuple[Staging, mi.Refusal | None]:
        route = self.route(problem, instance.tile, instance.staging)
        staging = stage(problem, route, self.partial_sums(problem, instance))
        return staging, limits.instance_refusal(staging, instance, _has_residual(problem), hardware)

    def _is_repeatable(self, instance: Instance) -> bool:
        return instance.split == 1 or not self.is_atomic(instance)

    def _is_usable(self, conditions: Conditions, problem: mi.ConvProblem, instance: Instance) -> bool:
        staging, refusal = self._staged(problem, instance, conditions.hardware)
        return (
            refusal is None
            and (conditions.workspace_limit is None or staging.workspace <= conditions.workspace_limit)
            and (not conditions.deterministic or self._is_repeatable(instance))
        )


class CkStyle(GemmSolver):
    """Lists every instance for tuning, and claims no estimate of its own."""

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_CK


def _has_residual(problem: mi.ConvProblem) -> bool:
    return problem.fusion is not None and problem.fusion.residual


def _suits(shape: GemmShape, tile: Tile) -> bool:
    """A quick look for the commonest reasons that `limits` would refuse."""
    if tile.loads == "gather":
        return True
    if "scalar" in (shape.x_access, shape.y_access):
        return False
    if shape.groups > 1 and shape.direction != "wrw":
        depth, columns = (
            (shape.channels, shape.filters) if shape.direction == "fwd" else (shape.filters, shape.channels)
        )
        if depth % tile.block_k or columns % tile.block_n:
            return False
    if tile.persistent and shape.direction == "bwd" and max(shape.stride) > 1:
        return False
    return not tile.strip or strip_fault(tile, shape.rows) is None


def _stagings(conditions: Conditions, problem: mi.ConvProblem, loads: str, thorough: bool) -> Iterable[str]:
    """The choices that can pay. Untuned, only pointwise problems use channels-first tensors in place."""
    choices: tuple[str, ...] = ("all",)
    if not problem.channels_last:
        pixels_per_access = 8 if loads == "box" else PIXEL_VECTOR
        direct = (
            is_1x1(problem) and max(problem.stride) == 1 and math.prod(problem.size) % pixels_per_access == 0
        )
        if thorough and (direct or loads == "gather"):
            choices = ("inputs", "all")
        elif direct:
            choices = ("inputs",)
    return (*choices, "none") if conditions.workspace_limit is not None else choices
