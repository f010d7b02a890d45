"""Solvers in the style of Composable Kernel: a list of instances, each accepting or refusing a problem."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import miopen_py as mi
from solvers.cpu.conv import implicit_gemm, winograd_plan
from solvers.cpu.conv.base import CpuConvSolver
from solvers.cpu.conv.blocking import Algorithm, Blocking, blocked_plan, round_up
from solvers.cpu.conv.layer import Layer, trimmed_layer_of
from solvers.cpu.conv.winograd_plan import Tiling
from solvers.cpu.jit.isa import Isa
from solvers.cpu.kernels.multiply import TileShape, default_tile

_LONGEST_EXACT_SUM = 3072  # channels; beyond that, a half-transformed output may overflow int32


class GemmInstance(NamedTuple):
    tile: TileShape
    shared: str

    def accepts(self, isa: Isa, layer: Layer) -> bool:
        is_shared_well = self.shared in (implicit_gemm.sharings(layer)[0], "none")
        return is_shared_well and suits(self.tile, isa, layer.filters)

    def blocking(self, ctx: mi.Context, layer: Layer) -> Blocking:
        return implicit_gemm.blocking_of(ctx, layer, self.tile, self.shared)

    def algorithm(self, ctx: mi.Context, blocking: Blocking) -> Algorithm:
        return implicit_gemm.algorithm_of(blocking, self.tile, ctx.target.lanes)


class ExactWinogradInstance(NamedTuple):
    """F(2x2) on int8. Its transforms have no fractions but halves, so integers carry it out exactly."""

    shared: str

    def accepts(self, isa: Isa, layer: Layer) -> bool:
        _, d, h, w = layer.axes
        if layer.dtype != "int8" or any(
            (axis.taps, axis.stride, axis.dilation) != (3, 1, 1) for axis in (h, w)
        ):
            return False
        tiles = math.prod(axis.out_size for axis in layer.axes) // 4
        pays = min(layer.channels, layer.filters) >= 32 and min(h.out_size, w.out_size) >= 4 and tiles >= 8
        is_exact = d.taps <= 3 and d.taps * layer.channels <= _LONGEST_EXACT_SUM
        return pays and is_exact and self.shared == ("input" if tiles < layer.filters else "weights")

    def blocking(self, ctx: mi.Context, layer: Layer) -> Blocking:
        cycles = implicit_gemm.cycles(layer, ctx.target.lanes) / 3
        return winograd_plan.blocking_of(ctx, Tiling(layer, 2, 2), self.shared, cycles)

    def algorithm(self, ctx: mi.Context, blocking: Blocking) -> Algorithm:
        return winograd_plan.algorithm_of(ctx, Tiling(blocking.layer, 2, 2), blocking)


def suits(tile: TileShape, isa: Isa, filters: int) -> bool:
    """Another tile has to suit the filters at least as well as the processor's usual one."""
    if not tile.fits(isa):
        return False
    vectors = round_up(filters, isa.lanes) // isa.lanes
    if tile.vectors == 1:
        return vectors == 1
    fills_registers = 2 * tile.rows * tile.vectors > isa.registers
    return tile == default_tile(isa) or (fills_registers and vectors % tile.vectors == 0)


TILES = (TileShape(8, 1), TileShape(6, 4), TileShape(8, 3), TileShape(6, 2), TileShape(4, 3))
_INSTANCES: dict[str, GemmInstance | ExactWinogradInstance] = {
    f"winograd2x2_share_{shared}": ExactWinogradInstance(shared) for shared in ("input", "weights")
}
_INSTANCES |= {
    f"tile{tile.rows}x{tile.vectors}_share_{shared}": GemmInstance(tile, shared)
    for tile in TILES
    for shared in ("input", "weights", "none")
}


class _InstanceSolver(CpuConvSolver):
    """The implicit GEMM's whole instance list. Config: the `instance`'s name. These serve int8."""

    algorithm = "implicit_gemm"
    direction: ClassVar[str]

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if problem.direction != self.direction:
            return mi.Refusal(f"needs direction {self.direction}")
        return implicit_gemm.applicability(problem)

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_CK

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        isa, layer = ctx.target.isa, trimmed_layer_of(problem)
        return ({"instance": name} for name, instance in _INSTANCES.items() if instance.accepts(isa, layer))

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return _INSTANCES[config["instance"]].blocking(ctx, trimmed_layer_of(problem)).workspace_bytes

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        instance = _INSTANCES[config["instance"]]
        blocking = instance.blocking(ctx, trimmed_layer_of(problem))
        return blocked_plan(ctx, blocking, instance.algorithm(ctx, blocking))


class CpuCkFwd(_InstanceSolver):
    direction = "fwd"


class CpuCkBwd(_InstanceSolver):
    direction = "bwd"
