"""Groups whose filters fill an odd number of half vectors, such as RegNet's of 24.

Each filter has two lanes, one for the even channels and one for the odd, so no lane is wasted.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import CpuConvSolver
from solvers.cpu.conv.nest import preparer
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.program import FIRST, OUT, SECOND, WORKSPACE, Program, Stage
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.epilogue import Epilogue, as_compiled, slots_of
from solvers.cpu.micro.walking import share, vectors
from solvers.cpu.sizing import LINE, ceil_div, round_up, useful_threads

_LANES, _HALF = 16, 8
_TILE_PIXELS = {3: 7, 5: 5}  # by a group's vectors
_BAND_BYTES, _LARGEST_BAND_BYTES = 96 << 10, 1 << 20
_FEWEST_BAND_PIXELS = 64

_NEEDS_FORM = mi.Refusal("needs a forward pass over two axes in fp32 and NHWC, without dilation")
_NEEDS_GROUPS = mi.Refusal("needs 16 lanes, and groups of 24 or 40 filters and an even number of channels")
_NEEDS_SHORT_ROWS = mi.Refusal("the rows under one filter do not fit in scratch")


class Axis(NamedTuple):
    size: int
    out_size: int
    taps: int
    stride: int
    pad: int


class Bands(NamedTuple):
    """A task is a band of an image's rows, for some of the groups."""

    h: Axis
    w: Axis
    groups: int
    channels: int  # of a group
    pitch: int  # of the padded rows in scratch
    bands: int
    group_parts: int
    w_slot: int


class Packing(NamedTuple):
    depth: int
    slot: int


def _pack(k: Builder, width: int) -> None:
    """A task is a group. Its filters are read and written as pairs of channels."""
    task, p = k.task(Packing)
    filters = width * _HALF
    source, target = (task.buffer(slot) + task.number * filters * p.depth for slot in (SECOND, p.slot))
    with k.loop(p.depth, step=2) as channel, k.loop(filters) as each:
        (target + (channel * filters + 2 * each)).store((source + (each * p.depth + channel)).load(2))


def _stage_band(k: Builder, p: Bands, x: Pointer, top: Int, rows: Int, band: Pointer) -> None:
    """One group's channels, with the padding."""
    with k.loop(rows) as row, k.loop(p.pitch // p.channels) as column:
        h, w = top + row, column - p.w.pad
        target = band + (row * p.pitch + column * p.channels)
        for is_inside in k.branch((h >= 0) & (h < p.h.size) & (w >= 0) & (w < p.w.size)):
            source = x + (h * p.w.size + w) * p.groups * p.channels
            for at, lanes in vectors(k, p.channels):
                target[at] = ragged.load(source + at, lanes) if is_inside else k.zero()


def _sums(k: Builder, p: Bands, corners: list[Pointer], w: Pointer, width: int) -> list[list[Vec]]:
    sums, weights = [[Variable(k.zero()) for _ in range(width)] for _ in corners], Variable(w)
    with k.loop(k.max(p.h.taps, 1)) as row:
        start = row * p.pitch
        with k.loop(start + k.max(p.w.taps * p.channels, 1), start=start, step=2) as at:
            b = [weights.value[j * k.lanes] for j in range(width)]
            weights.value += width * k.lanes
            for corner, totals in zip(corners, sums, strict=True):
                pair = (corner + at).cast("fp64").load(1).spread(_HALF).convert("bitcast", "float", k.lanes)
                for total, vector in zip(totals, b, strict=True):
                    total.value += pair * vector
    return [[total.value for total in totals] for totals in sums]


def _convolve(k: Builder, width: int, fusion: mi.Fusion | None) -> None:
    task, p = k.task(Bands)
    height, filters, epilogue = _TILE_PIXELS[width], width * _HALF, Epilogue(task.buffers, "fp32", fusion)
    rest, group_part = divmod(task.number, p.group_parts)
    image, band = divmod(rest, p.bands)
    top, bottom = share(k, p.h.out_size, p.bands, band)
    pixels, spilled = (bottom - top) * p.w.out_size, k.stack(height * width * k.lanes)
    x = task.buffer(FIRST) + image * p.h.size * p.w.size * p.groups * p.channels
    first_group, stop_group = share(k, p.groups, p.group_parts, group_part)
    with k.loop(stop_group, start=first_group) as group:
        rows = (bottom - top - 1) * p.h.stride + p.h.taps
        _stage_band(k, p, x + group * p.channels, top * p.h.stride - p.h.pad, rows, task.scratch)
        w = task.buffer(p.w_slot) + group * filters * p.h.taps * p.w.taps * p.channels
        line, column = Variable(task.scratch), Variable(k.int(0))
        with k.loop(pixels, step=height) as first:
            corners = []
            for i in range(height):  # those past the end repeat the last
                corners.append((line.value + column.value * p.w.stride * p.channels).opaque())
                following = k.select(first + i + 1 < pixels, column.value + 1, column.value)
                wraps = following >= p.w.out_size
                line.value += k.select(wraps, k.int(p.h.stride) * p.pitch, 0)
                column.value = k.select(wraps, k.int(0), following)
            for i, totals in enumerate(_sums(k, p, corners, w, width)):
                for j, total in enumerate(totals):
                    spilled[(i * width + j) * k.lanes] = total
            with k.loop(k.min(pixels - first, height)) as row:
                pixel = (image * p.h.out_size + top) * p.w.out_size + first + row
                for j in range(width):
                    both, channel = spilled[(row * width + j) * k.lanes], group * filters + j * _HALF
                    total = both.shuffle(range(0, k.lanes, 2)) + both.shuffle(range(1, k.lanes, 2))
                    at = pixel * p.groups * filters + channel
                    task.buffer(OUT)[at] = epilogue(
                        total,
                        lambda bias: (bias + channel).load(_HALF),  # noqa: B023
                        lambda residual: (residual + at).load(_HALF),  # noqa: B023
                    )


def _pitch(p: mi.ConvProblem) -> int:
    return ((p.out_size[1] - 1) * p.stride[1] + p.filter[1]) * (p.c // p.groups)


def _band_bytes(p: mi.ConvProblem, rows: int) -> int:
    return 4 * (((rows - 1) * p.stride[0] + p.filter[0]) * _pitch(p) + LINE)


def _cycles(p: mi.ConvProblem) -> float:
    channels, width = p.c // p.groups, p.k // p.groups // _HALF
    steps = math.prod(p.filter) * channels / 2 * width / 2 + 4 * width + 6
    pixels = round_up(math.prod(p.out_size), _TILE_PIXELS[width])
    staging = _band_bytes(p, p.out_size[0]) / (4 * channels) * (4 + 4 * ceil_div(channels, _LANES))
    packing = 0 if p.constant_weights else math.prod(p.w_shape)
    return p.n * p.groups * (pixels * steps + staging + costs.TASK) + packing


class CpuPaired(CpuConvSolver):
    algorithm = "direct"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        p = problem
        if p.groups == 1 or ctx.target.lanes != _LANES or p.c // p.groups % 2:
            return _NEEDS_GROUPS
        if p.k / p.groups / _HALF not in _TILE_PIXELS:
            return _NEEDS_GROUPS
        if (p.direction, p.dtype, p.rank, max(p.dilation)) != ("fwd", "fp32", 2, 1) or not p.channels_last:
            return _NEEDS_FORM
        return _band_bytes(p, 1) <= _LARGEST_BAND_BYTES or _NEEDS_SHORT_ROWS

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return costs.wti(ctx, problem, _cycles(problem))

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        return 4 * math.prod(problem.w_shape)

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        p, threads = problem, useful_threads(ctx, _cycles(problem))
        (height, length), width = p.out_size, p.k // p.groups // _HALF
        bands = ceil_div(height, max(_BAND_BYTES // (4 * _pitch(p) * p.stride[0]), 1))
        # Whole rows leave each thread the part of the image that it had in the layer before.
        even = round_up(bands, threads // math.gcd(threads, p.n))
        if (
            even <= height
            and not (height % even and height < 8 * even)
            and height // even * length >= _FEWEST_BAND_PIXELS
        ):
            bands = even
        parts = min(threads // math.gcd(threads, p.n * bands), p.groups)
        h, w = map(Axis, p.size, p.out_size, p.filter, p.stride, p.pad)
        kernel, scratch = (
            routine(_convolve, width, as_compiled(p.fusion)),
            _band_bytes(p, ceil_div(height, bands)),
        )

        def packing(slot: int) -> Stage:
            return Stage(routine(_pack, width), Packing(math.prod(p.w_shape[1:]), slot), p.groups)

        def convolving(slot: int) -> Stage:
            return Stage(
                kernel,
                Bands(h, w, p.groups, p.c // p.groups, _pitch(p), bands, parts, slot),
                p.n * bands * parts,
            )

        run, prepared, fill = (
            Program(ctx.target.runtime, stages, scratch, threads > 1, slots_of(p.fusion))
            for stages in ([packing(WORKSPACE), convolving(WORKSPACE)], [convolving(SECOND)], [packing(OUT)])
        )
        nbytes = self.GetWorkspaceSize(ctx, p, config)
        prepare = preparer(fill, nbytes)
        return mi.Plan(
            run, run.kernels, prepare, prepared, run.launches, prepared.launches, prepared_bytes=nbytes
        )
