"""Operations for the GPU's solvers, and checks that run on a card or in Triton's interpreter."""

import math
import random
from unittest import mock

import numpy as np

import miopen_py as mi
import operation_cases
from miopen_py.internal import (
    OPS,
    BottleneckProblem,
    ConcatProblem,
    CopyProblem,
    ElementwiseProblem,
    NormProblem,
    PairProblem,
    PoolProblem,
    ProjectionProblem,
    ReduceProblem,
    ResizeProblem,
    Term,
    View,
)
from miopen_py.tuning.bench import Bench
from solvers.gpu.ops import arguments
from solvers.gpu.ops.solvers import SOLVERS

_CONSTANTS = {"const": (1.5,), "clamp": (-0.5, 0.7), "power": (1.5, 0.5, 2.0), "softplus": (2.0, 3.0)}
SILU = Term("silu", (0,))


def one_term(op, dtype="fp32", size=64):
    term = Term(op, [0, 1][: OPS[op]], _CONSTANTS.get(op, ()))
    inputs = [View.dense((size,), dtype)] * max(OPS[op], 1)
    return ElementwiseProblem(shape=(size,), inputs=inputs, expression=[term], dtype=dtype)


def _transposed(shape, strides, dtype="bf16"):
    return CopyProblem(shape=shape, source=View(math.prod(shape), 0, strides, dtype), dtype="bf16")


_IMAGES = {"n": 2, "c": 24, "size": (7, 6), "dtype": "bf16"}
_SCALE = View(2 * 24, 0, (24, 0, 1), "bf16")
# What random problems seldom are: aligned throughout, so that kernels take whole vectors.
ALIGNED = [
    _transposed((2, 72, 24), (72 * 24, 1, 72)),
    _transposed((2, 64, 3), (64 * 3, 1, 64), "fp32"),
    CopyProblem(shape=(3, 5, 16), source=View.dense((3, 5, 16), "bf16"), pad=((2, 0), (1, 1), (0, 0))),
    ElementwiseProblem(
        shape=(2, 49, 24),
        inputs=(View.dense((2, 49, 24), "bf16"), _SCALE, View(98, 0, (49, 1, 0), "fp32")),
        expression=(Term("logistic", (1,)), Term("mul", (0, 3)), Term("sub", (4, 2))),
        dtype="bf16",
    ),
    ConcatProblem(rows=49, widths=(24, 8, 8), inputs=[View(49 * 32, 8, (32, 1), "fp16")] * 3, dtype="fp16"),
    PoolProblem(**_IMAGES, window=(3, 3), stride=(2, 2), pad=(1, 1)),
    PoolProblem(**_IMAGES, window=(7, 6), stride=(1, 1), pad=(0, 0), mode="avg"),
    ResizeProblem(**_IMAGES, out_size=(14, 12), scales=(0.5, 0.5)),
    ReduceProblem(outer=2, length=700, inner=24, op="mean", dtype="bf16"),
    ReduceProblem(outer=3, length=96, inner=1, op="sum", dtype="bf16"),
    NormProblem(n=20, pixels=1, c=96, groups=1, eps=1e-6, centred=False, activation=SILU, dtype="bf16"),
    NormProblem(n=2, pixels=150, c=40, groups=4, eps=1e-6, activation=SILU, dtype="bf16"),
    NormProblem(n=3, pixels=20, c=10, groups=2, eps=1e-6, measured=True),
    NormProblem(n=9, pixels=1, c=24, groups=1, eps=5.0, centred=False, floored=True),
]


def projection(n, pixels, widths, k, dtype="bf16", gap=0, **steps):
    views = [View(n * pixels * (width + gap) + gap, gap, (width + gap, 1), dtype) for width in widths]
    return ProjectionProblem(n=n, pixels=pixels, widths=widths, inputs=views, k=k, dtype=dtype, **steps)


_NORMED = {"affine": True, "before": Term("relu", (0,))}
PROJECTIONS = [
    projection(2, 70, [64, 32, 32], 128, activation=SILU, **_NORMED),
    projection(1, 131, [24, 48, *[8] * 9], 21, "fp16", gap=8, affine=True, before=Term("sigmoid", (0,))),
    projection(3, 49, [144], 24, gated=True, residual=True),
    projection(2, 130, [8, 72], 136, "fp16", gap=16, gated=True, **_NORMED),
    projection(1, 1, [8] * 40, 1),
    projection(1, 200, [96], 40, residual=True, **_NORMED),
]


def bottleneck(n, size, c, squeezed, k, taps, stride=1, pad=None, dtype="bf16", residual=False):
    steps = (None, SILU, Term("leakyrelu", (0,), (0.3,)), Term("hardsigmoid", (0,)), SILU if k % 2 else None)
    pads = {"pad": (taps // 2,) * 2, "pad_end": pad or (taps // 2,) * 2}
    window = {"filter": (taps, taps), "stride": (stride, stride), "dilation": (1, 1), **pads}
    widths = {"c": c, "hidden": c, "squeezed": squeezed, "k": k, "expands": False}
    return BottleneckProblem(
        n=n, size=size, **widths, **window, activations=steps, residual=residual, dtype=dtype
    )


BOTTLENECKS = [
    bottleneck(2, (5, 9), 8, 3, 8, 3, residual=True),
    bottleneck(2, (4, 3), 136, 34, 5, 3, 2, (0, 2), "fp16"),
]


_RELU = Term("relu", (0,))
PAIRS = [
    PairProblem(
        rows=150, c=64, hidden=256, k=64, shortcut=True, between=_RELU, keeps_wide=True, activation=_RELU
    ),
    PairProblem(rows=131, c=96, hidden=200, k=88, between=Term("gelu", (0,)), residual=True),
    PairProblem(rows=3, c=8, hidden=8, k=136, between=Term("sigmoid", (0,)), keeps_wide=True, dtype="fp16"),
]


def random_problems(make, count, most_elements=math.inf):
    """That many of each type."""
    problems = []
    for seed, dtype in enumerate(("fp32", "fp16", "bf16")):
        drawn = operation_cases.cases(make, 10 * count, dtype, seed)
        problems += [problem for problem in drawn if problem.operands[0].size <= most_elements][:count]
    return problems


def options(handle, problem):
    """Every config of every solver that takes the problem, the default pick's first."""
    picked, filters = mi.find_convolution(problem, handle).solver, handle.engine.filters
    solvers = [type_() for type_ in SOLVERS if type_.problem_type is type(problem)]
    solvers.sort(key=lambda solver: solver.name != picked)
    return [o for s in solvers if filters.refusal(s, problem) is None for o in filters.options(s, problem)]


def faults(problems, wide=False):
    """Every other problem runs on its default pick, and the rest on any solver and config."""
    rng, found = random.Random(0), []
    with (
        mi.Handle("gpu", ":memory:") as handle,
        mock.patch.object(arguments, "NARROW_LIMIT", 0 if wide else arguments.NARROW_LIMIT),
    ):
        ctx, cases = handle.engine.context, []
        for number, problem in enumerate(problems):
            offered = options(handle, problem)
            cases.append((problem, rng.choice(offered) if number % 2 else offered[0]))
        plans = [option.solver.GetSolution(ctx, problem, option.config) for problem, option in cases]
        ctx.target.runtime.compile([kernel for plan in plans for kernel in plan.kernels])
        for problem, option in cases:
            if fault := Bench(ctx, problem).check(option).fault:
                found.append(f"{option.solver.name} {option.config} on {problem.key}: {fault}")
    return found


def result_and_reference(problem, **inputs):
    with mi.Handle("gpu", ":memory:") as handle:
        runtime = handle.target.runtime
        inputs = {name: np.asarray(values, np.float32) for name, values in inputs.items()}
        result = mi.find_convolution(problem, handle)(*map(runtime.upload, inputs.values()))
        return result.cpu().numpy(), problem.reference(inputs)["y"]
