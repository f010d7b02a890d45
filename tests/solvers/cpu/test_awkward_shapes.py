"""Kinds of layer that have a path of their own, and the cuts that many threads get."""

import pytest

import miopen_py as mi
from miopen_py.testing import assert_picks

LAYOUTS = ("NCHW", "NHWC")


def fast(solver):
    return solver.name != "CpuNaive"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("groups", [1, 2, 18])
def test_filters_that_cover_their_input(bench, layout, groups):
    problem = mi.ConvProblem(
        n=3, c=18, k=18, size=(5, 4), filter=(5, 4), stride=2, groups=groups, layout=layout
    )
    spreading = problem.replace(size=(1, 1), transposed=True)
    for each in (
        problem.fuse(bias=True),
        spreading.fuse(residual=True),
        spreading.replace(pad=1, output_pad=1),
    ):
        is_product = not any(each.pad) and (groups == 1 or layout == "NCHW")
        assert ("CpuGemm1x1" in bench.check(each)) == is_product
    assert "CpuGemm1x1" not in bench.check(spreading.fuse(bias=True))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"k": 1, "size": (9,), "filter": 600, "stride": 150, "pad": 70},
        {
            "k": 3,
            "size": (3, 70),
            "filter": (2, 9),
            "stride": 4,
            "pad": (0, 2),
            "output_pad": 3,
            "dtype": "bf16",
        },
        {"k": 1, "size": (2, 3, 1), "filter": (8, 11, 1)},
        {"k": 2, "size": (40, 1), "filter": (8, 1), "stride": (11, 1)},
    ],
)
def test_transposed_layers_to_a_few_channels(bench, shape, layout):
    problem = mi.ConvProblem(n=2, c=20, **shape, transposed=True, layout=layout)
    for each in (problem, problem.fuse(bias=True)):
        assert "CpuGemmIm2col" in bench.check(each, configs=1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 3, "c": 3, "size": (30, 44), "filter": 14, "stride": 14},
        {"n": 1, "c": 3, "size": (9, 23), "filter": (3, 5), "stride": (2, 6), "pad": (1, 0)},
        {"n": 2, "c": 4, "size": (90,), "filter": 8, "stride": 8, "groups": 2},
        {"n": 1, "c": 3, "size": (4, 8, 8), "filter": (2, 4, 4), "stride": (2, 4, 4)},
        {"n": 2, "c": 1, "size": (200,), "filter": 10, "stride": 5},
        {"n": 2, "c": 1, "size": (5, 41), "filter": 3, "pad": 1},
    ],
)
def test_patch_embeddings_and_stems(bench, shape, dtype, layout):
    for direction in ("fwd",) if dtype == "int8" else ("fwd", "wrw"):
        problem = mi.ConvProblem(**shape, k=36, dtype=dtype, layout=layout, direction=direction)
        assert bench.check(problem, only=lambda solver: solver.name in ("CpuDirect", "CpuGemmWrw"))


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_depthwise_layers_over_whole_images_and_over_long_pixels(bench, direction):
    for shape in (
        {"n": 9, "c": 40, "size": (5, 4), "filter": (5, 4)},
        {"n": 9, "c": 40, "size": (2, 3), "filter": 4, "pad": 1, "stride": 2},
        {"n": 2, "c": 2048, "size": (21,), "filter": 4, "pad": "causal", "dtype": "bf16"},
    ):
        problem = mi.ConvProblem(**shape, k=shape["c"], groups=shape["c"], layout="NHWC", direction=direction)
        assert bench.check(problem, only=lambda solver: solver.name == "CpuDepthwise")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_fused_depthwise_layers_of_whole_cache_lines(bench, dtype):
    problem = mi.ConvProblem(
        n=2, c=96, k=96, groups=96, size=(9, 17), filter=3, pad=1, dtype=dtype, layout="NHWC"
    )
    fused = problem.fuse(bias=True, residual=True, activation="silu")
    assert bench.check(fused, only=lambda solver: solver.name == "CpuDepthwise")


def test_a_transposed_layer_from_many_channels_sums_them_in_chunks(bench):
    problem = mi.ConvProblem(n=2, c=700, k=1, size=(9,), filter=600, stride=150, transposed=True)
    assert bench.check(problem, only=lambda solver: solver.name == "CpuGemmIm2col")


def test_a_last_axis_of_one_changes_no_pick():
    handle = mi.Handle(db=":memory:", threads=2)
    column = mi.ConvProblem(n=50, c=50, k=1, size=(3, 1), filter=(784, 1), transposed=True).fuse(bias=True)
    row = mi.find_convolution(column.replace(size=(1, 3), filter=(1, 784)), handle)
    assert assert_picks(column, row.solver, handle).wti == pytest.approx(row.wti)


@pytest.mark.parametrize("dtype", ["fp32", "int8"])
def test_sixteen_threads_get_right_results(make_bench, dtype):
    bench = make_bench(threads=16)
    for c, k, side, taps, stride in (
        (96, 200, 14, 3, 1),
        (40, 72, 30, 3, 1),
        (300, 40, 14, 1, 1),
        (64, 130, 14, 3, 2),
    ):
        shape = {"c": c, "k": k, "size": (side, side), "filter": taps, "stride": stride, "pad": "same"}
        for layout in LAYOUTS:
            bench.check(mi.ConvProblem(n=1, **shape, dtype=dtype, layout=layout), configs=4, only=fast)


@pytest.mark.parametrize("batch", [1, 8])
def test_resnet_keeps_sixteen_threads_busy(make_bench, batch):
    bench = make_bench(threads=16)
    for problem in set(mi.load_workload("resnet50", batch=batch, layout="NHWC")):
        solver, config = max(
            bench.candidates(problem, 1), key=lambda pair: pair[0].GetWti(bench.ctx, problem)
        )
        tasks = solver.GetSolution(bench.ctx, problem, config).run.stages[-1].tasks
        assert tasks / (tasks + -tasks % 16) >= 0.85, f"{problem.label()} has {tasks} tasks"
