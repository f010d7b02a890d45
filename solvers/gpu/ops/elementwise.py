"""Elementwise expressions and copies: whatever walks strided views."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import miopen_py as mi
from miopen_py.internal import CopyProblem, ElementwiseProblem, Term, View
from solvers.gpu.conv.planning.views import ceil_div, next_power_of_two
from solvers.gpu.device.launch import Fixed, Launch, Pointer
from solvers.gpu.device.program import Program
from solvers.gpu.ops.arguments import Indexing, expression, full_vector, lane_launch, rows_of
from solvers.gpu.ops.base import OperationSolver
from solvers.gpu.ops.kernels.copies import Margin, pad
from solvers.gpu.ops.kernels.elementwise import Strided, elementwise

_SHORTEST_TRANSPOSED = 16  # along a shorter axis, the cache gathers as well as a tile would
_TRANSPOSED_COLUMNS = 64
_TRANSPOSED_ELEMENTS = 2048  # of a tile, for each of the config's vectors


class GpuElementwise(OperationSolver):
    problem_type = ElementwiseProblem

    def program(self, ctx: mi.Context, problem: ElementwiseProblem, config: mi.Config) -> Program:
        inputs = {f"x{number}": view for number, view in enumerate(problem.inputs)}
        return Program(launches=(_elementwise_launch(problem, inputs, problem.expression, config),))


class GpuCopy(OperationSolver):
    problem_type = CopyProblem

    def program(self, ctx: mi.Context, problem: CopyProblem, config: mi.Config) -> Program:
        if problem.pad:
            return Program(launches=(_pad_launch(problem, config),))
        return Program(launches=(_elementwise_launch(problem, {"x": problem.source}, (), config),))


class _Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]  # of each tensor
    pad: tuple[int, int] = (0, 0)


def _fewest_axes(
    shape: Sequence[int], views: Sequence[View], pads: Sequence[tuple[int, int]] = ()
) -> list[_Axis]:
    """Without those of one element, and with neighbours joined wherever every view steps evenly over both."""
    axes: list[_Axis] = []
    for number, size in enumerate(shape):
        strides = tuple([view.strides[number] if size > 1 else 0 for view in views])
        margins = pads[number] if pads else (0, 0)
        if any(margins):
            axes.append(_Axis(size, strides, margins))
        elif size > 1 and axes and axes[-1][1:] == (tuple([size * stride for stride in strides]), (0, 0)):
            axes[-1] = _Axis(axes[-1].size * size, strides)
        elif size > 1:
            axes.append(_Axis(size, strides))
    return axes or [_Axis(1, (1,) * len(views))]


def _alignment(axes: Sequence[_Axis], along: _Axis, number: int, view: View) -> int:
    """A number that divides the start and the length of each of a view's rows along one axis."""
    return math.gcd(along.size, view.offset, *(axis.strides[number] for axis in axes if axis is not along))


def _transposed_axis(axes: Sequence[_Axis]) -> _Axis | None:
    """The one along which an input is contiguous that is not along the last."""
    for axis in axes[:-1]:
        crossing = (own == 1 < last for own, last in zip(axis.strides, axes[-1].strides, strict=True))
        if axis.size >= _SHORTEST_TRANSPOSED and any(crossing):
            return axis
    return None


def _elementwise_launch(
    problem: ElementwiseProblem | CopyProblem,
    inputs: Mapping[str, View],
    terms: Sequence[Term],
    config: mi.Config,
) -> Launch:
    tensors = {**inputs, "y": View.dense(problem.shape, problem.dtype)}
    views, indexing = list(tensors.values()), Indexing.of(problem)
    axes = _fewest_axes(problem.shape, views)
    last, across = axes[-1], _transposed_axis(axes)
    widest = full_vector(*(view.dtype for view in views))
    contiguous = [(number, view) for number, view in enumerate(views) if last.strides[number] == 1]
    aligned = math.gcd(widest, *(_alignment(axes, last, *tensor) for tensor in contiguous))
    if across is None:
        vector, rows = aligned, rows_of(aligned, config)
    else:
        vector = min(next_power_of_two(last.size), _TRANSPOSED_COLUMNS)
        rows = config["vectors"] * _TRANSPOSED_ELEMENTS // max(vector, 8)
    blocks = _Axis(ceil_div(last.size, vector), tuple([stride * vector for stride in last.strides]))
    order = [*(axis for axis in axes[:-1] if axis is not across), blocks, *([across] if across else [])]

    def strided(number: int, name: str) -> Strided:
        view, step = views[number], last.strides[number]
        factor, run = aligned if step == 1 else 1, 0
        if across and across.strides[number] == 1 < step:
            run = math.gcd(widest, _alignment(axes, across, number, view))
        strides = [axis.strides[number] if axis.size > 1 else 0 for axis in order]
        return Strided(
            Pointer(name, 0, view.dtype),
            indexing.integer(view.offset, factor),
            tuple([indexing.integer(stride, factor) for stride in strides]),
            Fixed(step) if step <= 1 else indexing.integer(step),
            Fixed(step == 0),
            Fixed(run),
        )

    *read, written = (strided(number, name) for number, name in enumerate(tensors))
    return lane_launch(
        elementwise,
        indexing.lanes([axis.size for axis in order], rows, vector),
        inputs=tuple(read),
        result=written,
        terms=expression(terms, problem.dtype),
        width=indexing.integer(last.size, aligned) if across else None,
    )


def _pad_launch(problem: CopyProblem, config: mi.Config) -> Launch:
    source, indexing = problem.source, Indexing.of(problem)
    axes = _fewest_axes(problem.shape, [source], problem.pad)
    last, vector = axes[-1], 1
    if last.strides == (1,) and not any(last.pad):
        vector = math.gcd(full_vector(source.dtype, problem.dtype), _alignment(axes, last, 0, source))
        axes[-1] = _Axis(last.size // vector, (vector,))
    margins = [
        Margin(indexing.integer(axis.pad[0]), indexing.integer(axis.size - 1)) if any(axis.pad) else None
        for axis in axes
    ]
    return lane_launch(
        pad,
        indexing.lanes([axis.size + sum(axis.pad) for axis in axes], rows_of(vector, config), vector),
        source=Pointer("x", 0, source.dtype),
        result=Pointer("y", 0, problem.dtype),
        offset=indexing.integer(source.offset, vector),
        strides=tuple([indexing.integer(axis.strides[0], vector) for axis in axes]),
        margins=tuple(margins),
        value=problem.value,
        MODE=problem.mode,
    )
