"""A 1x1 convolution that concatenates, normalises, activates or gates its input while packing it."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import miopen_py as mi
from miopen_py.internal import ProjectionProblem, Term
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.isa import Isa
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.program import Stage
from solvers.cpu.jit.records import Table
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.walking import runs, share, vectors
from solvers.cpu.ops import formulas
from solvers.cpu.ops.base import CpuOperationSolver
from solvers.cpu.ops.fused import product
from solvers.cpu.ops.fused.product import BLOCK, Activation, Product, Weights, in_blocks
from solvers.cpu.sizing import ceil_div, round_up

_PACKED_BYTES = 192 << 10  # of a task's rows, which share the second cache with the weights
_PACK_CYCLES, _FAR_CYCLES = 4.0, 3.0  # for 16 inputs, and for 16 weights from beyond that cache


class Cut(NamedTuple):
    """A task has some whole tiles of rows, and some whole panels."""

    rows: int
    tile: int
    row_parts: int
    column_parts: int

    @property
    def most_rows(self) -> int:
        return ceil_div(ceil_div(self.rows, self.tile), self.row_parts) * self.tile


@functools.lru_cache(maxsize=256)
def cut_of(rows: int, c: int, k: int, isa: Isa, threads: int) -> Cut:
    tile, panels = (
        product.tile_heights(isa)[product.widest_group(isa) // isa.lanes - 1][0],
        ceil_div(k, BLOCK),
    )
    tiles = ceil_div(rows, tile)
    fewest = ceil_div(tiles, max(_PACKED_BYTES // (4 * round_up(c, BLOCK) * tile), 7))

    def with_columns_in(parts: int) -> Cut:
        return Cut(rows, tile, min(round_up(fewest, threads // math.gcd(threads, parts)), tiles), parts)

    def cycles(cut: Cut) -> float:
        width, rounds = (
            ceil_div(panels, cut.column_parts),
            ceil_div(cut.row_parts * cut.column_parts, threads),
        )
        height = max(rows * rounds / cut.row_parts, min(cut.most_rows, rows))
        return height * (width * BLOCK / isa.lanes / 2 + _PACK_CYCLES / BLOCK) + width * _FAR_CYCLES

    return min(
        [with_columns_in(p) for p in range(1, min(threads, panels) + 1) if threads % p == 0], key=cycles
    )


class Source(NamedTuple):
    slot: int
    offset: int
    pitch: int
    block_stride: int


class Gate(NamedTuple):
    slot: int = 0
    offset: int = 0
    pitch: int = 0
    pixels: int = 0


class Projection(NamedTuple):
    cut: Cut
    segments: int
    widths: Table
    sources: Table
    affine: Weights  # with the constants of what comes `before`
    gate: Gate
    project: Weights
    w_slot: int
    residual_slot: int
    y_slot: int
    table_bytes: int  # of the rows' offsets, which lie in scratch before the packed rows
    multiply: Routine


def _project(k: Builder, affine: bool, before: Activation, gated: bool) -> None:
    task, p = k.task(Projection)
    row_part, column_part = divmod(task.number, p.cut.column_parts)
    tiles = share(k, k.ceil_div(p.cut.rows, p.cut.tile), p.cut.row_parts, row_part)
    top, bottom = (k.min(tile * p.cut.tile, p.cut.rows) for tile in tiles)
    panels = share(k, k.ceil_div(p.project.outputs, BLOCK), p.cut.column_parts, column_part)
    left, right = (k.min(panel * BLOCK, p.project.outputs) for panel in panels)
    w, a, block_stride = task.buffer(p.w_slot), task.scratch.plus_bytes(p.table_bytes), (bottom - top) * BLOCK
    activate = product.activator(k, before, task.buffers.cast("word") + p.affine.constants)

    def parameter(row: int, channel: Int, lanes: Int | None) -> Vec:
        """A segment may start anywhere in a panel, and then the vector goes on in the next."""
        place, within = p.affine.column(w, channel) + row * BLOCK, BLOCK - (channel & BLOCK - 1)
        count = k.int(k.lanes) if lanes is None else lanes
        later = (place + (p.affine.stride - BLOCK)).load_first(k.select(count > within, count, 0))
        return k.select(k.first_lanes(k.min(within, count)), place.load_first(k.min(within, count)), later)

    for image, start, stop in runs(k, top, bottom, p.gate.pixels):
        first, channel, block = image * p.gate.pixels, Variable(k.int(0)), Variable(a)
        with k.loop(p.segments) as segment:
            source = Source._make(p.sources[4 * segment + field] for field in range(4))
            x, width = task.buffer(source.slot) + source.offset, p.widths[segment]
            for at, lanes in vectors(k, width):
                if affine:
                    shift, scale = (parameter(row, channel.value + at, lanes) for row in range(2))
                if gated:
                    place = p.gate.offset + image * p.gate.pitch + channel.value + at
                    gate = ragged.load(task.buffer(p.gate.slot) + place, lanes)
                column, packed = (
                    x + in_blocks(at, source.block_stride),
                    block.value + in_blocks(at, block_stride),
                )
                with k.loop(first + stop, start=first + start) as row:
                    value = ragged.load(column + row * source.pitch, lanes)
                    value = activate(value * scale + shift if affine else value)
                    packed[(row - top) * BLOCK] = value * gate if gated else value
            channel.value += width
            block.value += k.ceil_div(width, BLOCK) * block_stride
    with k.loop(bottom, start=top) as row:
        task.scratch.set_word(row - top, row * p.project.outputs)
    y, residual = (task.buffer(slot) + left for slot in (p.y_slot, p.residual_slot))
    rows = (a, block_stride, bottom - top, p.segments, p.widths.address)
    k.call(
        p.multiply, Product(*rows, w, p.project, task.buffers, left, right, y, task.scratch, BLOCK, residual)
    )


def stage(
    ctx: mi.Context,
    rows: int,
    sources: Sequence[Source],
    widths: Sequence[int],
    before: Term | None,
    **fields: Any,
) -> tuple[Stage, int]:
    """With its bytes of scratch. `fields` are those of a `Projection` that do not follow from the others."""
    channels = sum([round_up(width, BLOCK) for width in widths])
    cut = cut_of(rows, channels, fields["project"].outputs, ctx.target.isa, ctx.threads)
    tables = Table(widths), Table([field for source in sources for field in source])
    p = Projection(cut, len(widths), *tables, table_bytes=round_up(8 * cut.most_rows, 64), **fields)
    kernel = routine(_project, p.affine.outputs > 0, product.compiled(before), p.gate.pitch > 0)
    return Stage(kernel, p, cut.row_parts * cut.column_parts), p.table_bytes + 4 * cut.most_rows * channels


class CpuProjection(CpuOperationSolver):
    problem_type = ProjectionProblem

    def cycles(self, problem: ProjectionProblem, lanes: int) -> float:
        return (
            problem.n
            * problem.pixels
            * problem.c
            * (ceil_div(problem.k, lanes) * 0.55 + _PACK_CYCLES / BLOCK)
        )

    def GetSolution(self, ctx: mi.Context, problem: ProjectionProblem, config: mi.Config) -> mi.Plan:
        p, w_slot, y_slot = problem, len(problem.inputs), len(problem.operands) - 1
        before, after = (formulas.constants_of([term] if term else []) for term in (p.before, p.activation))
        project, scratch_bytes = stage(
            ctx,
            p.n * p.pixels,
            [Source(slot, view.offset, view.strides[0], BLOCK) for slot, view in enumerate(p.inputs)],
            p.widths,
            p.before,
            affine=Weights.of(p.layers.get("affine"), y_slot + 2),
            gate=Gate(w_slot + 1, 0, p.c, p.pixels) if p.gated else Gate(pixels=p.n * p.pixels),
            project=Weights.of(p.layers["project"], y_slot + 2 + len(before)),
            w_slot=w_slot,
            residual_slot=y_slot - 1,
            y_slot=y_slot,
            multiply=product.product_routine(p.activation, p.residual),
        )
        return self.plan(ctx, p, [project], scratch_bytes, before + after)
