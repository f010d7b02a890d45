"""Convolution through the FFT."""

import tracemalloc

import numpy as np
import pytest

import miopen_py as mi
from miopen_py.testing import assert_picks
from solvers.cpu.conv.fft.planning import tiles_of

LAYOUTS = ("NCHW", "NHWC")
DIRECTIONS = ("fwd", "bwd", "wrw")
LONG_FILTER = mi.ConvProblem(n=4, c=1, k=1, size=(100_000,), filter=2049, pad=1024)
SHAPES = {
    "signal": {"n": 2, "c": 1, "k": 1, "size": (3000,), "filter": 65, "pad": 80},
    "dilated": {"n": 3, "c": 6, "k": 4, "groups": 2, "size": (500,), "filter": 33, "dilation": 3},
    "multiplier": {"n": 2, "c": 5, "k": 15, "groups": 5, "size": (31, 45), "filter": (7, 6), "pad": (3, 9)},
    "column": {"n": 1, "c": 3, "k": 1, "size": (90, 4), "filter": (33, 1), "pad": (2, 1)},
    "wide": {"n": 2, "c": 40, "k": 36, "size": (10, 12), "filter": 6, "pad": 2},
    "volume": {"n": 1, "c": 2, "k": 3, "size": (12, 9, 20), "filter": (3, 4, 3), "pad": 1},
}


def is_fft(solver):
    return solver.name == "CpuFft"


def handle(**settings):
    return mi.Handle(db=":memory:", threads=2, **settings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("shape", SHAPES)
def test_shapes(bench, shape, direction, layout):
    for dtype in ("fp32", "fp16", "bf16"):
        problem = mi.ConvProblem(**SHAPES[shape], direction=direction, layout=layout, dtype=dtype)
        assert bench.check(problem, configs=4, only=is_fft)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_fused_problems(bench, transposed, layout):
    for shape in ("dilated", "multiplier"):
        problem = mi.ConvProblem(**SHAPES[shape], transposed=transposed, layout=layout)
        assert bench.check(problem.fuse(bias=True, residual=True, activation="relu"), only=is_fft)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("groups", [1, 12])
def test_threads_share_the_tiles_and_repeat_every_bit(bench, groups, direction):
    problem = mi.ConvProblem(n=5, c=12, k=12, groups=groups, size=(12_000,), filter=33, direction=direction)
    problem = problem.canonical()
    ((solver, config),) = (pair for pair in bench.candidates(problem, configs=1) if is_fft(pair[0]))
    assert tiles_of(problem, config["tile_spans"], bench.ctx.threads).threads > 1
    assert bench.check(problem, configs=1, only=is_fft)
    inputs = problem.sample(np.random.default_rng(0))
    assert len({bench.run(solver, config, problem, inputs).tobytes() for _ in range(2)}) == 1


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_it_is_the_pick_only_for_long_filters(direction):
    problem = LONG_FILTER.replace(direction=direction)
    assert_picks(problem, "CpuFft", handle(), source="wti")
    others = [
        (problem, handle(accuracy="strict")),
        (problem, handle(workspace_limit=1 << 10)),
        (problem.replace(c=64, k=64, size=(1000,), filter=33, pad=16), handle()),
        (mi.ConvProblem(n=8, c=96, k=96, groups=96, size=(56, 56), filter=7, direction=direction), handle()),
    ]
    assert not [each for each in others if mi.find_convolution(*each).solver in ("CpuFft", "CpuNaive")]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_its_arrays_all_lie_in_the_declared_workspace(bench, direction):
    problem = mi.ConvProblem(n=4, c=8, k=8, size=(90, 90), filter=15, direction=direction)
    ((solver, config),) = (pair for pair in bench.candidates(problem, configs=1) if is_fft(pair[0]))
    workspace = np.empty(solver.GetWorkspaceSize(bench.ctx, problem, config), np.uint8)
    operands = [np.ones(operand.shape, np.float32) for operand in problem.operands]
    run = solver.GetSolution(bench.ctx, problem, config).run
    tracemalloc.start()
    try:
        run(*operands, workspace)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < workspace.size / 10
