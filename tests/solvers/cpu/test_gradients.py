"""Backward weights: its picks, and the split of its sum."""

import numpy as np
import pytest

import miopen_py as mi
from miopen_py.testing import assert_picks
from solvers import cpu

LAYOUTS = ("NCHW", "NHWC")
LARGE_3X3 = mi.ConvProblem(n=8, c=128, k=128, size=(28, 28), filter=3, pad=1, direction="wrw")


def handle(**settings):
    return mi.Handle(db=":memory:", threads=2, **settings)


def assert_right(bench, solver, configs, problem):
    inputs = problem.sample(np.random.default_rng(0))
    expected = problem.reference(inputs)["out"]
    for config in configs:
        result = bench.run(solver, config, problem, inputs).astype(np.float64)
        allowed = problem.tolerance("standard") * np.abs(expected).max()
        np.testing.assert_allclose(result, expected, rtol=0, atol=allowed, err_msg=str(config))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("changes", "settings", "solver"),
    [
        ({}, {}, "CpuWinogradWrw"),
        ({}, {"accuracy": "strict"}, "CpuGemmWrw"),
        ({"filter": 1, "pad": 0}, {}, "CpuGemmWrw"),
        ({"c": 3, "size": (224, 224)}, {}, "CpuGemmWrw"),
        ({"groups": 128}, {}, "CpuDepthwiseWrw"),
        ({"groups": 32}, {}, "CpuDepthwiseWrw"),
    ],
)
def test_picks(changes, settings, solver, layout):
    assert_picks(LARGE_3X3.replace(**changes, layout=layout), solver, handle(**settings), source="wti")


def test_a_small_gradient_is_split_unless_there_is_no_workspace():
    problem = LARGE_3X3.replace(c=32, k=16, size=(112, 112), filter=1, pad=0)
    free, limited = (mi.find_convolution(problem, handle(workspace_limit=limit)) for limit in (None, 0))
    assert free.config["split_k"] > 1
    assert free.workspace == free.config["split_k"] * 32 * 16 * 4
    assert (limited.solver, limited.config["split_k"], limited.workspace) == ("CpuGemmWrw", 1, 0)


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"c": 21, "k": 19, "filter": 3, "pad": 1},
        {"c": 40, "k": 18, "filter": 1, "groups": 2},
        {"c": 24, "k": 24, "filter": 3, "stride": 2, "groups": 24},
    ],
    ids=["dense", "pointwise", "depthwise"],
)
def test_any_split_serves_even_one_with_more_slices_than_pixels(bench, shape, layout, dtype):
    problem = mi.ConvProblem(n=3, size=(9, 7), **shape, layout=layout, dtype=dtype, direction="wrw")
    splitting = [pair for pair in bench.candidates(problem, configs=1) if "split_k" in pair[1]]
    assert len(splitting) >= 2
    for solver, config in splitting:
        assert_right(bench, solver, [{**config, "split_k": split} for split in (1, 2, 8, 256)], problem)


def test_the_order_in_which_slices_finish_changes_no_bit(make_bench):
    problem = LARGE_3X3.replace(c=8, k=16)
    inputs, config = problem.sample(np.random.default_rng(0)), {"vectors": "filters", "split_k": 16}
    benches = [make_bench(threads=threads) for threads in (1, 3, 3, 3)]
    assert len({bench.run(cpu.CpuGemmWrw(), config, problem, inputs).tobytes() for bench in benches}) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"c": 70, "k": 90, "size": (15, 14), "filter": 3, "pad": 1},
        {"c": 16, "k": 24, "size": (5, 9, 8), "filter": 3, "pad": 1, "stride": (2, 1, 1)},
    ],
    ids=["2d", "3d"],
)
def test_winograd_tiles_and_sharings(bench, shape, layout):
    problem = mi.ConvProblem(n=3, **shape, layout=layout, direction="wrw")
    configs = [
        {"tile_h": tile, "tile_w": tile, "shared": shared, "split_k": 2}
        for tile in (2, 4, 7)
        for shared in ("none", "dy")
    ]
    assert_right(bench, cpu.CpuWinogradWrw(), configs, problem)


def test_winograd_splits_a_sum_that_would_magnify_too_much_rounding(bench):
    solver, problem = cpu.CpuWinogradWrw(), LARGE_3X3.replace(n=256, c=64, k=64, size=(224, 224))
    configs = list(solver.GetConfigs(bench.ctx, problem))
    assert all(solver.IsValidConfig(bench.ctx, problem, config) for config in configs)
    refusal = solver.IsValidConfig(
        bench.ctx, problem, {"tile_h": 7, "tile_w": 7, "shared": "none", "split_k": 1}
    )
    assert "accuracy bound" in refusal.reason


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 40, "c": 20, "k": 33, "size": (7, 7), "filter": 7},
        {"n": 2, "c": 3, "k": 40, "size": (64, 48), "filter": 16, "stride": 16},
        {"n": 1, "c": 40, "k": 8, "size": (150, 150), "filter": 3, "dilation": 70},
        {"n": 1, "c": 40, "k": 8, "size": (80, 80), "filter": 3, "dilation": 70, "pad": 35},
        {"n": 2, "c": 64, "k": 1, "size": (40, 50), "filter": 3, "pad": 2},
        {"n": 3, "c": 1, "k": 1, "size": (900,), "filter": 11},
    ],
    ids=["one-output", "patches", "dilated", "dilated-padded", "one-filter", "one-channel"],
)
def test_unusual_shapes(bench, shape, layout):
    problem = mi.ConvProblem(**shape, layout=layout, direction="wrw")
    assert bench.check(problem, only=lambda solver: solver.name == "CpuGemmWrw")
