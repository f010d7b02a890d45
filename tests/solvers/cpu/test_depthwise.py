"""Depthwise convolutions, and those of other narrow groups."""

import numpy as np
import pytest

import miopen_py as mi
from miopen_py.testing import assert_picks

LAYOUTS = ("NCHW", "NHWC")
DIRECTIONS = ("fwd", "bwd", "wrw")
# Groups, and the channels and filters of one.
GROUPINGS = [
    (1, 1, 1),
    (3, 1, 1),
    (16, 1, 1),
    (77, 1, 1),
    (20, 1, 2),
    (9, 3, 1),
    (7, 2, 2),
    (16, 4, 4),
    (5, 8, 8),
    (3, 2, 11),
]


def is_depthwise(solver):
    return solver.algorithm == "depthwise"


def narrow_problems(random_problems, count, **fields):
    for seed, (groups, c, k) in enumerate(GROUPINGS):
        yield from random_problems(seed, count, groups=groups, c=groups * c, k=groups * k, **fields)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("dtype", "count"), [("fp32", 12), ("fp16", 2), ("bf16", 2)])
def test_random_problems(bench, random_problems, direction, dtype, count):
    for problem in narrow_problems(random_problems, count, direction=direction, dtype=dtype):
        assert bench.check(problem, only=is_depthwise)


@pytest.mark.parametrize("lanes", [4, 16])
def test_other_vector_widths(make_bench, random_problems, lanes):
    bench = make_bench(lanes=lanes, threads=2)
    for problem in narrow_problems(random_problems, 4):
        assert bench.check(problem, only=is_depthwise)


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_problems(bench, random_problems, transposed):
    for problem in narrow_problems(random_problems, 3, direction="fwd", transposed=transposed):
        assert bench.check(problem.fuse(bias=True, residual=True, activation="relu"), only=is_depthwise)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 3, "c": 600, "k": 600, "groups": 600, "size": (15, 14), "filter": 3, "pad": 1},
        {"n": 2, "c": 40, "k": 40, "groups": 40, "size": (70, 131), "filter": 3, "pad": 1, "stride": 2},
        {"n": 2, "c": 152, "k": 152, "groups": 38, "size": (30, 29), "filter": 3, "pad": 1},
        {"n": 1, "c": 24, "k": 24, "groups": 24, "size": (9, 17, 20), "filter": 5, "pad": 2},
        {"n": 2, "c": 1, "k": 1, "size": (150, 900), "filter": 3, "pad": 1, "stride": (2, 1)},
        {"n": 1, "c": 1, "k": 1, "size": (40_000,), "filter": 11},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())).replace(" ", ""),
)
def test_problems_that_are_cut_into_many_pieces(bench, shape, direction, layout):
    assert bench.check(mi.ConvProblem(**shape, direction=direction, layout=layout), only=is_depthwise)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dilation", [2, 3, 4, 6])
def test_a_dilated_filter_slides_along_signals_of_unequal_length(bench, dilation, layout):
    rng = np.random.default_rng(dilation)
    for groups, c, k in GROUPINGS:
        size = tuple(rng.integers(7 * dilation, 10 * dilation, 2).tolist())
        geometry = {"filter": int(rng.choice([2, 3, 5])), "pad": 2 * dilation, "dilation": dilation}
        problem = mi.ConvProblem(
            n=1, c=groups * c, k=groups * k, groups=groups, size=size, **geometry, layout=layout
        )
        for each in (problem.replace(direction="bwd"), problem.fuse(bias=True, residual=True)):
            assert bench.check(each, only=is_depthwise)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_nan_stays_within_its_group_and_its_reach(bench, random_problems, direction):
    rng = np.random.default_rng(0)
    for problem in (p.canonical() for p in narrow_problems(random_problems, 3, direction=direction)):
        inputs = problem.sample(rng)
        activations = inputs["x" if "x" in inputs else "dy"]
        activations.flat[rng.integers(activations.size)] = np.nan
        expected = np.isnan(problem.reference(inputs)["out"])
        for solver, config in bench.candidates(problem):
            if is_depthwise(solver):
                result = bench.run(solver, config, problem, inputs)
                assert np.array_equal(np.isnan(result), expected), f"{config} on {problem!r}"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("groups", "c", "k", "vectors"),
    [
        (96, 96, 96, "groups"),
        (32, 32, 64, "groups"),
        (32, 128, 128, "channels"),
        (32, 96, 96, "groups"),
        (32, 256, 256, "filters"),
        (1, 1, 1, "pixels"),
    ],
)
def test_picks(groups, c, k, vectors, layout):
    problem = mi.ConvProblem(n=8, c=c, k=k, groups=groups, size=(28, 28), filter=3, pad=1, layout=layout)
    handle = mi.Handle(db=":memory:", threads=2, environ={"MIOPEN_PY_CPU_LANES": "8"})
    assert_picks(problem.fuse(bias=True), "CpuDepthwise", handle, source="wti")
    assert mi.find_convolution(problem, handle).config == {"vectors": vectors}
