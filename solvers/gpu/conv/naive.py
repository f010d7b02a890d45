"""The last resort, for every valid problem."""

import math

import miopen_py as mi
from solvers.gpu.conv.base import GpuSolver
from solvers.gpu.conv.kernels.memory import Layout
from solvers.gpu.conv.kernels.naive import naive_data, naive_weights
from solvers.gpu.conv.planning.arguments import epilogue_arguments, pointer
from solvers.gpu.conv.planning.views import Conv, View, ceil_div
from solvers.gpu.device.launch import Fixed, Integer, Launch
from solvers.gpu.device.program import Program

_LANES = 128
_MOST_PROGRAMS = 1 << 20  # beyond this, each takes several turns


class GpuNaive(GpuSolver):
    algorithm = "naive"

    def IsApplicable(self, ctx: mi.Context, problem: mi.ConvProblem) -> bool:
        return True

    def GetWti(self, ctx: mi.Context, problem: mi.ConvProblem) -> float:
        return mi.WTI_NAIVE

    def program(self, ctx: mi.Context, problem: mi.ConvProblem, config: mi.Config) -> Program:
        conv = Conv.of(problem)
        groups = conv.groups
        filter_layout = _layout(conv.w, 1)._replace(outer=problem.k // groups)
        values = {
            "groups": groups,
            "stride": conv.stride,
            "pad": conv.pad,
            "dilation": conv.dilation,
            "LANES": _LANES,
        }
        elements = math.prod(problem.operands[2].shape)
        if conv.direction == "wrw":
            function, programs = naive_weights, elements
            values |= {
                "dy": pointer(conv.y),
                "x": pointer(conv.x),
                "dw": pointer(conv.w),
                "dy_layout": _layout(conv.y, groups),
                "x_layout": _layout(conv.x, groups),
                "dw_layout": filter_layout,
            }
        else:
            function, programs = naive_data, ceil_div(elements, _LANES)
            values |= {
                "source": pointer(conv.source),
                "filters": pointer(conv.w),
                "result": pointer(conv.result),
                **epilogue_arguments(problem.fusion, conv.result),
                "source_layout": _layout(conv.source, groups),
                "filter_layout": filter_layout,
                "result_layout": _layout(conv.result, groups),
                "BACKWARD": conv.direction == "bwd",
            }
        return Program(launches=(Launch(function, min(programs, _MOST_PROGRAMS), values),))


def _layout(view: View, groups: int) -> Layout:
    """With nothing fixed, so that one kernel serves both layouts and every size."""
    outer_stride, channel_stride, *strides = (
        Integer(stride, wide=True) for stride in (view.outer_stride, view.channel_stride, *view.strides)
    )
    channels = view.channels // groups
    return Layout(
        view.outer, view.sizes, channels, outer_stride, tuple(strides), channel_stride, Fixed(False), Fixed(1)
    )
