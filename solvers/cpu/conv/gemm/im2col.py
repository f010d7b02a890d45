"""The convolution as an explicit GEMM, through columns in the workspace."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.conv import costs
from solvers.cpu.conv.base import NEEDS_DATA_DIRECTION, NEEDS_FLOAT, CpuConvSolver
from solvers.cpu.conv.gemm import im2col_kernel, implicit_gemm
from solvers.cpu.conv.gemm.im2col_kernel import Columns, Reach, SpreadWeights
from solvers.cpu.conv.layer import Axis, Layer, Strides, activation_strides, layer_of
from solvers.cpu.conv.nest import unshared_program
from solvers.cpu.conv.tensors import Axes, View
from solvers.cpu.jit import program
from solvers.cpu.jit.elements import ITEMSIZE
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.micro.epilogue import slots_of
from solvers.cpu.micro.pack import gather_routine, scatter_routine
from solvers.cpu.sizing import FITTED_THREADS, LINE, ceil_div, round_up, useful_threads

_MOST_PASSES = 128
_MOST_IMAGE_ELEMENTS = 256 << 20
_MOST_TAPS = 1 << 16
_MOST_CHANNELS = 4096
_SHORTEST_RUN = 8

_NEEDS_TAPS = mi.Refusal("a 1x1 filter needs no columns")
_NEEDS_ONE_GROUP = mi.Refusal("needs a single group")
_TOO_LARGE = mi.Refusal("the columns of one image would be too large")


class _Form(NamedTuple):
    """Columns of the "input" are unfolded and then multiplied; those of the "output", the reverse."""

    side: str
    pixels: tuple[int, ...]
    taps: int
    channels: int
    tap_stride: int
    pixel_stride: int
    run: int  # taps that a fold adds at once
    spreads_weights: bool  # into the workspace, as [channel][tap][filter]

    @property
    def image_elements(self) -> int:
        return math.prod(self.pixels) * self.pixel_stride


class CpuGemmIm2col(CpuConvSolver):
    """Config: whose `columns` the workspace holds.

    Columns of the output fill the vectors even when there are only a few filters.
    """

    algorithm = "gemm"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool | mi.Refusal:
        if problem.direction == "wrw":
            return NEEDS_DATA_DIRECTION
        if problem.dtype == "int8":
            return NEEDS_FLOAT
        if max(problem.filter) == 1:
            return _NEEDS_TAPS
        if problem.groups > 1:
            return _NEEDS_ONE_GROUP
        form = _form_of(problem, ctx.target.lanes)
        fits = form.taps <= _MOST_TAPS and form.image_elements <= _MOST_IMAGE_ELEMENTS
        return (fits and form.channels <= _MOST_CHANNELS) or _TOO_LARGE

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        lanes, form = ctx.target.lanes, _form_of(problem, ctx.target.lanes)
        cycles = _cycles(problem, form, lanes) + costs.WORKSPACE
        if (threads := useful_threads(ctx, cycles)) > FITTED_THREADS:
            product = _product_layer(problem, form, range(problem.n), problem.n)
            cycles += implicit_gemm.team_work(product, lanes).overhead(threads)
        return costs.wti(ctx, problem, cycles)

    def GetConfigs(self, ctx: mi.Context, problem: mi.ConvProblem) -> Iterator[mi.Config]:
        yield {"columns": _form_of(problem, ctx.target.lanes).side}

    def GetWorkspaceSize(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> int:
        form = _form_of(problem, ctx.target.lanes)
        spread = layer_of(problem).channels * form.pixel_stride * form.spreads_weights
        return 4 * (_images_per_pass(problem, form) * form.image_elements + spread)

    def GetSolution(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> mi.Plan:
        form = _form_of(problem, ctx.target.lanes)
        cycles = _cycles(problem, form, ctx.target.lanes)
        layer, per_pass = layer_of(problem), _images_per_pass(problem, form)
        stages: list[Stage] = []
        scratch_bytes = 4 * (im2col_kernel.RUN + 1) * round_up(form.channels, LINE) * (form.side == "output")
        if form.spreads_weights:
            first = per_pass * form.image_elements
            spread = SpreadWeights(
                layer.packed_weights(0, 0, form.tap_stride), form.channels, first, form.pixel_stride
            )
            stages.append(Stage(im2col_kernel.SPREAD_WEIGHTS, spread, layer.channels))
        for first_image in range(0, problem.n, per_pass):
            images = range(first_image, min(first_image + per_pass, problem.n))
            product = _product(ctx, _product_layer(problem, form, images, per_pass))
            move = _move_stage(problem, form, images)
            stages += [move, *product.stages] if form.side == "input" else [*product.stages, move]
            scratch_bytes = max(scratch_bytes, product.scratch_bytes)
        run = Program(
            ctx.target.runtime,
            stages,
            scratch_bytes,
            parallel=useful_threads(ctx, cycles) > 1,
            slots=slots_of(problem.fusion),
        )
        return mi.Plan(run, run.kernels, launches=run.launches)


@functools.lru_cache(maxsize=256)
def _form_of(p: mi.ConvProblem, lanes: int) -> _Form:
    taps, backward = math.prod(p.filter), p.direction == "bwd"
    if backward or (p.k < min(p.c, 2 * lanes) and max(p.stride) == 1):
        side, pixels, channels = ("output", p.out_size, p.c) if backward else ("output", p.size, p.k)
    else:
        side, pixels, channels = "input", p.out_size, p.c
    stride = channels if channels < lanes else round_up(channels, lanes)
    last = _real_axes(p)[-1]
    has_runs = backward and channels < lanes and p.dilation[last] == 1 and p.filter[last] >= _SHORTEST_RUN
    lie_spread = backward and stride == channels and (p.channels_last or channels == 1)
    run, spreads = p.filter[last] if has_runs else 1, side == "output" and not lie_spread
    return _Form(side, pixels, taps, channels, stride, round_up(taps * stride + lanes, LINE), run, spreads)


def _real_axes(p: mi.ConvProblem) -> list[int]:
    """An axis of one element is left out, since rows are what a task moves."""
    return [
        i
        for i, sides in enumerate(zip(p.size, p.out_size, p.filter, strict=True))
        if max(sides) > 1 or p.pad[i]
    ]


def _cycles(p: mi.ConvProblem, form: _Form, lanes: int) -> float:
    pixels, per_tap = p.n * math.prod(form.pixels), ceil_div(form.channels, lanes)
    others = p.c + p.k - form.channels
    converted = pixels * ceil_div(others, lanes) * (p.dtype != "fp32" or not p.channels_last)
    if form.side == "input":
        filters, depth = ceil_div(others, lanes), form.taps * form.channels
        unfolding = 2 * costs.move(pixels * form.taps * per_tap, p.channels_last)
        return (
            costs.multiply(pixels, filters, depth, form.taps)
            + unfolding
            + costs.move(depth * filters + converted, False)
        )
    vectors = ceil_div(form.taps * form.tap_stride, lanes)
    outputs = p.n * math.prod(p.size if p.direction == "bwd" else p.out_size) * per_tap
    runs = pixels * form.taps / form.run * (ceil_div(form.run * form.channels, lanes) + (form.run > 1))
    folding = runs * costs.FOLD + costs.move(pixels * vectors)
    return (
        costs.multiply(pixels, vectors, others)
        + folding
        + costs.move((1 + form.spreads_weights) * others * vectors + outputs + converted, False)
    )


def _images_per_pass(problem: mi.ConvProblem, form: _Form) -> int:
    """A pass's columns should stay in the L3 cache; but each pass packs the weights again."""
    elements = max(costs.L3_ELEMENTS, 4 * math.prod(problem.w_shape))
    return min(max(elements // form.image_elements, ceil_div(problem.n, _MOST_PASSES), 1), problem.n)


def _product(ctx: mi.Context, layer: Layer) -> Program:
    blocking = implicit_gemm.blocking_of(ctx, layer, "none")
    return unshared_program(ctx, blocking, implicit_gemm.algorithm_of(ctx, blocking))


def _product_layer(p: mi.ConvProblem, form: _Form, images: range, per_pass: int) -> Layer:
    layer, pixels = layer_of(p), math.prod(form.pixels)
    in_workspace = Strides(program.WORKSPACE, 0, 1)
    # Either way, the tensor that meets the GEMM has the columns' pixels.
    channels = layer.filters if form.side == "input" else layer.channels
    _, (image_stride, *_, pixel_stride) = activation_strides(channels, form.pixels, p.channels_last)
    batch = Axis(len(images), len(images), form.image_elements, image_stride)
    row = Axis(pixels, pixels, form.pixel_stride, pixel_stride)
    if form.side == "input":
        taps = Axis(layer.taps, 1, form.tap_stride, 0, layer.taps)
        output = layer.output._replace(first=images.start * image_stride)
        return layer._replace(axes=(Axis(), batch, taps, row), input=in_workspace, output=output)
    batch, row = (
        axis._replace(in_stride=axis.out_stride, out_stride=axis.in_stride) for axis in (batch, row)
    )
    spread = Strides(program.WORKSPACE, 0, form.pixel_stride, 1, first=per_pass * form.image_elements)
    return layer._replace(
        axes=(Axis(), Axis(), batch, row),
        filters=layer.taps * form.tap_stride,
        taps=1,
        input=layer.input._replace(first=images.start * image_stride),
        weights=spread if form.spreads_weights else layer.weights._replace(filter=1),
        output=in_workspace,
        fusion=None,
    )


def _move_stage(p: mi.ConvProblem, form: _Form, images: range) -> Stage:
    """Unfolds the input of some images, or folds their output."""
    unfolds = form.side == "input"
    is_x = unfolds or p.direction == "bwd"
    size = p.size if is_x else p.out_size
    channel_stride, (image_stride, *strides) = activation_strides(form.channels, size, p.channels_last)
    axes = [(Reach(1, 1, 1, 0, 0), 1, 0)] * 3
    for i in _real_axes(p):
        steps = (p.stride[i], p.dilation[i], -p.pad[i]) if is_x else (1, -p.dilation[i], p.pad[i])
        axes.append((Reach(form.pixels[i], p.filter[i], *steps), size[i], strides[i]))
    reaches, sides, side_strides = zip(*axes[-3:], strict=True)
    picture = View(
        program.FIRST if unfolds else program.OUT,
        ITEMSIZE[p.dtype],
        Axes(len(images), *sides),
        Axes(image_stride, *side_strides),
        channel_stride if form.channels > 1 else 1,
        group_stride=0,
        first=images.start * image_stride,
    )
    move = gather_routine(p.dtype) if unfolds else scatter_routine(p.dtype, p.fusion)
    parameters = Columns._make(
        [picture, *reaches, form.channels, form.tap_stride, form.pixel_stride, move, form.run > 1]
    )
    *rows, width = [reach.pixels for reach in reaches] if unfolds else sides
    tasks = len(images) * math.prod(rows) * ceil_div(width, im2col_kernel.RUN)
    return Stage(im2col_kernel.UNFOLD if unfolds else im2col_kernel.FOLD, parameters, tasks)
