"""Solvers in the style of Composable Kernel: a list of instances, each accepting or refusing a problem."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import miopen_py as mi
from solvers.cpu.conv import implicit_gemm
from solvers.cpu.conv.base import CpuConvSolver
from solvers.cpu.conv.blocking import round_up
from solvers.cpu.conv.layer import Layer, trimmed_layer_of
from solvers.cpu.jit.isa import Isa
from solvers.cpu.kernels.multiply import TileShape, default_tile


class Instance(NamedTuple):
    tile: TileShape
    shared: str

    def accepts(self, isa: Isa, layer: Layer) -> bool:
        is_shared_well = self.shared in (implicit_gemm.sharings(layer)[0], "none")
        return is_shared_well and suits(self.tile, isa, layer.filters)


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
_INSTANCES = {
    f"tile{tile.rows}x{tile.vectors}_share_{shared}": Instance(tile, shared)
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
        return implicit_gemm.applicability(trimmed_layer_of(problem))

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_CK

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        isa, layer = ctx.target.isa, trimmed_layer_of(problem)
        return ({"instance": name} for name, instance in _INSTANCES.items() if instance.accepts(isa, layer))

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return implicit_gemm.workspace_bytes(ctx, trimmed_layer_of(problem), *_INSTANCES[config["instance"]])

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        return implicit_gemm.plan(ctx, trimmed_layer_of(problem), *_INSTANCES[config["instance"]])


class CpuCkFwd(_InstanceSolver):
    direction = "fwd"


class CpuCkBwd(_InstanceSolver):
    direction = "bwd"
