"""Every applicable solver against the reference."""

import itertools

import numpy as np
import pytest

import miopen_py as mi
from solvers import cpu
from solvers.cpu.conv.layer import layer_of, trimmed_layer_of
from solvers.cpu.conv.winograd import cook_toom

DIRECTIONS = ("fwd", "bwd", "wrw")
LAYOUTS = ("NCHW", "NHWC")
PARAMETERS = {"power": {"alpha": 0.5, "beta": 0.7, "gamma": 1.5}, "tanh": {"alpha": 0.8, "beta": 1.7}}
ACTIVATIONS = "logistic tanh relu softrelu abs power clippedrelu leakyrelu elu gelu silu hardswish".split()


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("dtype", "count"), [("fp32", 150), ("fp16", 25), ("bf16", 25)])
def test_random_problems(bench, random_problems, direction, dtype, count):
    for problem in random_problems(count, count, direction=direction, dtype=dtype):
        assert "CpuNaive" in bench.check(problem)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_padding_that_differs_between_the_ends(bench, random_problems, direction):
    problems = random_problems(31, 70, direction=direction, uneven=True)
    problems += random_problems(32, 30, direction=direction, uneven=True, pad=0, filter=1)
    problems += random_problems(33, 8, direction=direction, uneven=True, pad=0, filter=6, stride=1)
    problems += random_problems(34, 8, direction=direction, transposed=True, dilation=3, output_pad=2)
    checked = set().union(*(bench.check(problem, configs=2) for problem in problems))
    fast = ("Depthwise", "Winograd", "Gemm") if direction == "wrw" else ("Depthwise", "Winograd", "Direct")
    assert {"CpuFft", *(f"Cpu{name}{'Wrw' * (direction == 'wrw')}" for name in fast)} <= checked


def test_int8_is_exact(bench, random_problems):
    for problem in random_problems(3, 60, direction="fwd", dtype="int8"):
        assert "CpuCkFwd" in bench.check(problem)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 1, "c": 333, "k": 70, "size": (9, 8)},
        {"n": 3, "c": 33, "k": 37, "size": (21, 30)},
        {"n": 1, "c": 80, "k": 64, "size": (4, 7, 9), "groups": 2},
    ],
)
def test_int8_winograd_is_exact(bench, shape, layout):
    problem = mi.ConvProblem(**shape, filter=3, pad=1, dtype="int8", layout=layout)
    assert next(cpu.CpuCkFwd().GetConfigs(bench.ctx, problem))["instance"].startswith("winograd")
    assert "CpuWinograd" in bench.check(problem, configs=8, only=lambda solver: solver.name != "CpuNaive")


@pytest.mark.parametrize("tile", [2, 4])
def test_int8_winograd_is_exact_where_its_transforms_are_largest(bench, tile):
    """Each image drives one transformed input to an end of its range, and each filter one weight."""
    transforms, _ = cook_toom.integer_transforms(tile)

    def extremes(matrix):
        signs = np.array([np.outer(h, w) for h in matrix for w in matrix])
        values = np.where(np.concatenate([signs, -signs]) > 0, 127, -128).astype(np.int8)
        return np.repeat(values[..., None], 3072, axis=-1)

    x, w = extremes(transforms.inputs), extremes(transforms.weights)
    problem = mi.ConvProblem(
        n=len(x), c=3072, k=len(w), size=x.shape[1:3], filter=3, dtype="int8", layout="NHWC"
    )
    config, inputs = {"instance": f"winograd{tile}x{tile}_share_input"}, {"x": x, "w": w}
    result = bench.run(cpu.CpuCkFwd(), config, problem, inputs)
    np.testing.assert_array_equal(result, problem.reference(inputs)["out"])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("channels", [3072, 14_001])
def test_int8_at_the_ends_of_its_range(bench, channels, layout):
    problem = mi.ConvProblem(n=1, c=channels, k=32, size=(14, 14), filter=3, dtype="int8", layout=layout)
    inputs = {"x": np.full(problem.x_shape, -128, np.int8), "w": np.full(problem.w_shape, -128, np.int8)}
    for solver, config in bench.candidates(problem):
        assert (bench.run(solver, config, problem, inputs) == channels * 9 * 128 * 128).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 2, "c": 1300, "k": 210, "size": (9, 11), "filter": 1},
        {"n": 3, "c": 70, "k": 900, "size": (31, 33), "filter": 1},
        {"n": 2, "c": 300, "k": 520, "size": (13, 13), "filter": 1, "stride": 2},
        {"n": 2, "c": 200, "k": 170, "size": (15, 14), "filter": 3, "pad": 1},
        {"n": 1, "c": 330, "k": 290, "size": (7, 7), "filter": 3, "pad": 1, "groups": 2},
        {"n": 2, "c": 150, "k": 160, "size": (19, 22), "filter": 3, "pad": 1, "stride": 2},
        {"n": 2, "c": 24, "k": 40, "size": (70, 150), "filter": 3, "pad": 1},
        {"n": 2, "c": 3, "k": 64, "size": (90, 101), "filter": 7, "pad": 3, "stride": 2},
        {"n": 2, "c": 5, "k": 40, "size": (50, 61), "filter": (9, 11), "pad": 4},
        {"n": 1, "c": 40, "k": 48, "size": (9, 18, 20), "filter": 3, "pad": 1},
        {"n": 2, "c": 48, "k": 40, "size": (3000,), "filter": 7, "pad": 27, "dilation": 9},
        {"n": 1, "c": 130, "k": 24, "size": (33, 33), "filter": 3, "pad": 24, "dilation": 24},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())).replace(" ", ""),
)
def test_problems_that_are_cut_into_many_pieces(bench, shape, direction, layout):
    problem = mi.ConvProblem(**shape, direction=direction, layout=layout)
    bench.check(problem, configs=8, only=lambda solver: solver.name != "CpuNaive")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("direction", ["fwd", "bwd"])
@pytest.mark.parametrize(
    "shape",
    [
        {"c": 260, "k": 40, "size": (15, 22), "filter": 3, "pad": 1},
        {"c": 130, "k": 24, "size": (3, 14, 14), "filter": 3, "pad": 1},
        {"c": 3, "k": 19, "size": (20, 33), "filter": (7, 3), "pad": 2, "stride": (1, 2)},
    ],
)
def test_every_winograd_tile_leaves_half_of_the_error_bound(bench, shape, direction, layout):
    problem = mi.ConvProblem(n=2, **shape, direction=direction, layout=layout)
    inputs, solver = problem.sample(np.random.default_rng(0)), cpu.CpuWinograd()
    expected = problem.reference(inputs)["out"]
    tiles = [(2, 2), (4, 4), (7, 7), (1, 7), (5, 8)]
    configs = [{"tile_h": h, "tile_w": w, "shared": ("input", "weights", "none")[w % 3]} for h, w in tiles]
    valid = [config for config in configs if solver.IsValidConfig(bench.ctx, problem, config)]
    assert len(valid) >= 3
    for config in valid:
        error = np.abs(bench.run(solver, config, problem, inputs) - expected).max()
        assert error < 5e-5 * np.abs(expected).max(), config


@pytest.mark.parametrize("shared", ["weights", "input", "none"])
def test_a_valid_config_that_tuning_would_not_try_is_right_too(bench, random_problems, shared):
    problems = random_problems(21, 12, direction="bwd") + random_problems(22, 12, direction="fwd")
    problems += random_problems(23, 12, direction="fwd", filter=1, stride=1, pad=0, groups=1)
    configs = [{"shared": shared}, *({"shared": shared, "vectors": each} for each in ("filters", "pixels"))]
    for problem in (p.canonical() for p in problems):
        solver = next(s for s in (cpu.CpuGemm1x1(), cpu.CpuDirect()) if s.IsApplicable(bench.ctx, problem))
        inputs = problem.sample(np.random.default_rng(0))
        expected = problem.reference(inputs)["out"]
        valid = [config for config in configs if solver.IsValidConfig(bench.ctx, problem, config)]
        assert valid
        for config, bound in itertools.product(valid, (False, True)):
            error = np.abs(bench.run(solver, config, problem, inputs, bound) - expected).max()
            assert error <= 1e-5 * np.abs(expected).max(), f"{config} {bound=} on {problem!r}"


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_filters_whose_outer_taps_meet_only_padding(bench, direction):
    checked = 0
    for size, taps, stride, pad, dilation in itertools.product(
        (1, 2, 3), (2, 3, 4), (1, 2, 3), range(8), (1, 3, 4)
    ):
        if size + 2 * pad <= (taps - 1) * dilation:
            continue
        along_h = {"filter": (taps, 1), "stride": (stride, 1), "pad": (pad, 0), "dilation": (dilation, 1)}
        for width, layout in ((1, "NHWC"), (3, "NCHW")):
            problem = mi.ConvProblem(
                n=2, c=4, k=4, size=(size, width), **along_h, direction=direction, layout=layout
            )
            if trimmed_layer_of(problem) != layer_of(problem):
                checked += "CpuDirect" in bench.check(problem, configs=1)
    assert checked > 100


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width(make_bench, random_problems, lanes):
    bench = make_bench(lanes=lanes, threads=2)
    problems = random_problems(lanes, 40) + random_problems(lanes, 4, direction="fwd", dtype="int8")
    problems += [problem.fuse(bias=True, residual=True) for problem in random_problems(5, 6, direction="fwd")]
    for problem in problems + random_problems(lanes, 4, dtype="bf16"):
        bench.check(problem, configs=1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "count"), [("fp32", 50), ("bf16", 10)])
def test_fused_problems(bench, random_problems, dtype, count, transposed):
    for problem in random_problems(7, count, direction="fwd", dtype=dtype, transposed=transposed):
        bench.check(problem.fuse(bias=True, residual=True, activation="relu"), configs=2)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape",
    [
        {"n": 2, "c": 1300, "k": 210, "size": (9, 11), "filter": 1},
        {"n": 3, "c": 70, "k": 900, "size": (31, 33), "filter": 1},
        {"n": 2, "c": 300, "k": 340, "size": (9, 8), "filter": 3, "pad": 1, "groups": 2},
        {"n": 1, "c": 2003, "k": 2003, "size": (4, 5), "filter": 3, "pad": 1, "groups": 2003},
        {"n": 1, "c": 1000, "k": 1000, "size": (5, 9), "filter": 3, "pad": 1, "stride": 2, "groups": 250},
        {"n": 2, "c": 24, "k": 24, "size": (41, 150), "filter": 3, "pad": 2, "dilation": 2, "groups": 24},
    ],
    ids=lambda shape: "-".join(map(str, shape.values())).replace(" ", ""),
)
def test_the_epilogue_is_applied_once_however_a_problem_is_cut(bench, shape, layout):
    problem = mi.ConvProblem(**shape, layout=layout).fuse(bias=True, residual=True, activation="relu")
    bench.check(problem, configs=4, only=lambda solver: solver.name != "CpuNaive")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [{"filter": 1}, {"filter": (6, 7)}, {"filter": 3, "groups": 16}], ids=str)
def test_an_activations_parameters_are_no_part_of_its_kernels(bench, shape, layout):
    plain = mi.ConvProblem(n=1, c=16, k=16, size=(12, 14), **shape, layout=layout)
    kernels = []
    for alpha, beta, gamma in ((9.0, 0.7, 1.5), (8.0, -0.4, 2.5)):
        problem = plain.fuse(activation="power", alpha=alpha, beta=beta, gamma=gamma)
        bench.check(problem, configs=1)
        plans = [
            solver.GetSolution(bench.ctx, problem, config) for solver, config in bench.candidates(problem, 1)
        ]
        kernels.append({kernel for plan in plans for kernel in plan.kernels})
    assert kernels[0] == kernels[1]


def test_an_unfused_pass_reads_the_parameters_at_run_time():
    handle, plain = mi.Handle(db=":memory:"), mi.ConvProblem(n=1, c=1, k=1, size=(4, 4), filter=1)
    x, w = np.full(plain.x_shape, -1, np.float32), np.ones(plain.w_shape, np.float32)
    compiles = []
    for alpha in (0.25, 0.5):
        problem = plain.fuse(activation="leakyrelu", alpha=alpha)
        assert (mi.find_convolution(problem, handle, solver="CpuUnfused")(x, w) == -alpha).all()
        compiles.append(handle.stats.compiles)
    assert compiles[0] == compiles[1]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(bench, activation):
    plain = mi.ConvProblem(n=1, c=1, k=1, size=(1, 2001), filter=1)
    problem = plain.fuse(activation=activation, **PARAMETERS.get(activation, {}))
    magnitudes = np.geomspace(1e-8, 300, 1000)
    x = np.concatenate([-magnitudes, magnitudes, [np.nan]]).astype(np.float32).reshape(problem.x_shape)
    inputs = {"x": x, "w": np.ones(problem.w_shape, np.float32), **problem.scalars}
    with np.errstate(all="ignore"):
        expected = problem.reference(inputs)["out"]
    solver, config = next(bench.candidates(problem))
    result = bench.run(solver, config, problem, inputs)
    np.testing.assert_allclose(
        result, expected, rtol=1e-5, atol=3e-7 if activation in ("gelu", "power") else 1e-30
    )


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_a_strict_solver_spreads_nan_only_to_dependent_outputs(bench, random_problems, direction):
    rng = np.random.default_rng(1)
    for problem in (p.canonical() for p in random_problems(11, 40, direction=direction)):
        inputs = problem.sample(rng)
        activations = inputs["x" if "x" in inputs else "dy"]
        activations.flat[rng.integers(activations.size)] = np.nan
        expected = np.isnan(problem.reference(inputs)["out"])
        for solver, config in bench.candidates(problem, configs=2):
            if solver.GetTraits(bench.ctx, problem, config).accuracy == "strict":
                result = bench.run(solver, config, problem, inputs)
                assert np.array_equal(np.isnan(result), expected), f"{solver.name} {config} on {problem!r}"


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_repeats_are_bit_identical(bench, direction):
    problem = mi.ConvProblem(n=4, c=48, k=80, size=(30, 30), filter=3, pad=1, direction=direction)
    inputs = problem.sample(np.random.default_rng(2))
    for solver, config in bench.candidates(problem):
        if solver.GetTraits(bench.ctx, problem, config).deterministic:
            assert len({bench.run(solver, config, problem, inputs).tobytes() for _ in range(3)}) == 1


def test_solver_names_are_unique():
    assert len({solver.name for solver in cpu.SOLVERS}) == len(cpu.SOLVERS)
