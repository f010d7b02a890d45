"""Solvers in the style of Composable Kernel: a list of instances, each accepting or refusing a problem."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import miopen_py as mi
from solvers.cpu.conv.base import CpuConvSolver, validity
from solvers.cpu.conv.blocking import Blocking
from solvers.cpu.conv.gemm import implicit_gemm
from solvers.cpu.conv.layer import Layer, trimmed_layer_of
from solvers.cpu.conv.nest import Algorithm, blocked_plan
from solvers.cpu.conv.winograd import planning
from solvers.cpu.conv.winograd.planning import Tiling
from solvers.cpu.conv.winograd.tiles import has_exact_tiles
from solvers.cpu.jit.isa import Isa
from solvers.cpu.micro.multiply import default_tile
from solvers.cpu.micro.product import TileShape
from solvers.cpu.sizing import FITTED_THREADS, ceil_div, round_up

_FEWEST_CHANNELS, _FEWEST_TILES = 32, 8


class GemmInstance(NamedTuple):
    tile: TileShape
    shared: str

    def accepts(self, isa: Isa, layer: Layer) -> bool:
        return suits(self.tile, isa, layer.filters)

    def can_win(self, layer: Layer) -> bool:
        return self.shared in (implicit_gemm.sharings(layer, FITTED_THREADS)[0], "none")

    def blocking(self, ctx: mi.Context, layer: Layer) -> Blocking:
        return implicit_gemm.blocking_of(ctx, layer, self.shared, self.tile)

    def algorithm(self, ctx: mi.Context, blocking: Blocking) -> Algorithm:
        return implicit_gemm.algorithm_of(ctx, blocking, self.tile)


class ExactWinogradInstance(NamedTuple):
    """F(`tile` x `tile`) on int8, in integers that make it exact."""

    tile: int
    shared: str

    def accepts(self, isa: Isa, layer: Layer) -> bool:
        return layer.dtype == "int8" and has_exact_tiles(layer)

    def can_win(self, layer: Layer) -> bool:
        n, d, h, w = (axis.out_size for axis in layer.axes)
        tiles = n * d * ceil_div(h, self.tile) * ceil_div(w, self.tile)
        pays = min(layer.channels, layer.filters) >= _FEWEST_CHANNELS and min(h, w) > self.tile
        shared = "input" if 3 * tiles < 2 * layer.filters * layer.axes[1].taps else "weights"
        return pays and tiles >= _FEWEST_TILES and self.shared == shared

    def blocking(self, ctx: mi.Context, layer: Layer) -> Blocking:
        cycles = implicit_gemm.cycles(layer, ctx.target.lanes) / 3
        return planning.blocking_of(ctx, Tiling(layer, self.tile, self.tile), self.shared, cycles)

    def algorithm(self, ctx: mi.Context, blocking: Blocking) -> Algorithm:
        return planning.algorithm_of(ctx, Tiling(blocking.layer, self.tile, self.tile), blocking)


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
    f"winograd{tile}x{tile}_share_{shared}": ExactWinogradInstance(tile, shared)
    for tile in (4, 2)
    for shared in ("input", "weights")
}
_INSTANCES |= {
    f"tile{tile.rows}x{tile.vectors}_share_{shared}": GemmInstance(tile, shared)
    for tile in TILES
    for shared in ("input", "weights", "none")
}


class _InstanceSolver(CpuConvSolver):
    """The implicit GEMM's whole instance list. Config: the `instance`'s name."""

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
        for name, instance in _INSTANCES.items():
            if instance.accepts(isa, layer) and instance.can_win(layer):
                yield {"instance": name}

    def IsValidConfig(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> bool | mi.Refusal:
        if not (verdict := validity(config, instance=list(_INSTANCES))):
            return verdict
        accepts = _INSTANCES[config["instance"]].accepts(ctx.target.isa, trimmed_layer_of(problem))
        return accepts or mi.Refusal("this instance does not take this problem")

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
