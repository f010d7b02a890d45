"""The operations between convolutions: in Triton's interpreter, and the same on a card."""

import attrs
import numpy as np
import pytest

import gpu_cases
import gpu_operation_cases as cases
import miopen_py as mi
import operation_cases
from miopen_py.internal import OPS, CopyProblem, NormProblem, PoolProblem, ReduceProblem, View
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.hardware import H100

ON_A_CARD = pytest.param("card", marks=pytest.mark.gpu)


@pytest.fixture(params=["interpreter", ON_A_CARD])
def place(request):
    return request.param


@pytest.fixture
def run(place, request):
    if place == "card":
        return lambda function, *arguments, **keywords: function(*arguments, **keywords)
    process = request.getfixturevalue("interpreter")
    return lambda *call, **keywords: process.submit(*call, **keywords).result()


def launches(problem):
    handle = gpu_cases.imaginary()
    option = cases.options(handle, problem)[0]
    return option.solver.program(handle.engine.context, problem, option.config).launches


@pytest.mark.parametrize("make", operation_cases.MAKERS)
def test_random_problems(run, place, make):
    problems = cases.random_problems(make, 8) if place == "card" else cases.random_problems(make, 3, 3000)
    # A norm of single elements gives zeros, beside which any rounding is an infinite relative error.
    problems = [p for p in problems if not (type(p) is NormProblem and p.pixels * p.c == p.groups)]
    assert len(problems) >= 8 and run(cases.faults, problems) == []


@pytest.mark.parametrize("wide", [False, True], ids=["32 bits", "64 bits"])
def test_aligned_problems(run, wide):
    assert run(cases.faults, cases.ALIGNED, wide) == []


def test_projections(run):
    assert run(cases.faults, cases.PROJECTIONS + cases.PROJECTIONS[::-1]) == []


def test_pairs(run, place):
    large = [attrs.evolve(problem, rows=100_003) for problem in cases.PAIRS] * (place == "card")
    assert run(cases.faults, cases.PAIRS + large + cases.PAIRS[::-1] * (place == "card")) == []


def test_bottlenecks(run, place):
    large = [cases.bottleneck(3, (70, 150), 48, 12, 24, 5), cases.bottleneck(40, (7, 7), 1152, 48, 192, 5, 2)]
    problems = cases.BOTTLENECKS + large * (place == "card")
    assert run(cases.faults, problems + problems[::-1] * (place == "card")) == []


def test_a_projection_waits_for_each_product_whose_operand_is_in_registers():
    ptx = Build(launches(cases.PROJECTIONS[0])[0].kernel, H100).compile().asm["ptx"]
    waits = {line.split()[1] for line in ptx.splitlines() if "wgmma.wait_group" in line}
    assert waits == {"0;"}


def test_every_term_on_ordinary_and_extreme_values(run):
    x = np.concatenate([np.linspace(-9, 9, 56), [np.nan, 0.0, 1e-20, -1e-20, 30, -30, 1e4, -1e4]])
    for op, arity in OPS.items():
        inputs = {"x0": x, "x1": np.roll(x, 5)} if arity == 2 else {"x0": x}
        result, expected = run(cases.result_and_reference, cases.one_term(op), **inputs)
        np.testing.assert_allclose(result, expected, rtol=2e-5, atol=2e-6, err_msg=op)


@pytest.mark.parametrize(
    "problem",
    [
        ReduceProblem(outer=2, length=3000, inner=4, op="max"),
        PoolProblem(n=2, c=4, size=(9, 9), window=(3, 3), stride=(2, 2), pad=(1, 1)),
    ],
    ids=lambda problem: problem.label(),
)
def test_nan_wins_a_maximum_and_padding_does_not(run, problem):
    x = -5 - np.random.default_rng(0).random(problem.operands[0].shape)
    x.flat[41] = np.nan
    np.testing.assert_array_equal(*run(cases.result_and_reference, problem, x=x))


@pytest.mark.parametrize(("pixels", "groups"), [(1, 1), (200, 2)])
def test_a_norm_keeps_the_variance_of_data_far_from_zero(run, pixels, groups):
    problem = NormProblem(n=1, pixels=pixels, c=24, groups=groups, eps=1e-5, affine=False)
    x = 3000 + np.random.default_rng(0).standard_normal(problem.y_shape)
    np.testing.assert_allclose(*run(cases.result_and_reference, problem, x=x), atol=2e-3)


def test_only_a_norm_within_rows_takes_one_pass():
    def pick(**sizes):
        return mi.find_convolution(NormProblem(eps=1e-5, **sizes), gpu_cases.imaginary()).solver

    assert pick(n=4096, pixels=1, c=320, groups=1) == pick(n=1, pixels=1, c=2, groups=1) == "GpuRowNorm"
    assert (
        pick(n=2, pixels=4096, c=320, groups=32) == pick(n=2, pixels=1, c=2**15, groups=1) == "GpuGroupNorm"
    )


def test_the_norms_of_a_decoder_share_their_kernels():
    layers = [(128, 1024), (256, 1024), (256, 512), (512, 512), (512, 256), (512, 128)]
    fields = {"n": 1, "groups": 32, "eps": 1e-6, "activation": cases.SILU, "dtype": "bf16"}
    problems = [NormProblem(pixels=side * side, c=c, **fields) for c, side in layers]
    kernels = {launch.kernel for problem in problems for launch in launches(problem)}
    assert len(kernels) <= 2 * len({kernel.function for kernel in kernels}) == 6


@pytest.mark.parametrize(
    "problem",
    [
        cases.one_term("add", "bf16", 4096),
        CopyProblem(shape=(96, 320), source=View(96 * 320, 0, (1, 96), "bf16"), dtype="bf16"),
        NormProblem(n=64, pixels=1, c=96, groups=1, eps=1e-6, dtype="bf16"),
        NormProblem(n=2, pixels=4096, c=320, groups=32, eps=1e-6, dtype="bf16"),
        ReduceProblem(outer=128, length=49, inner=1152, op="mean", dtype="bf16"),
        PoolProblem(n=2, c=64, size=(9, 9), window=(3, 3), stride=(2, 2), pad=(1, 1), dtype="bf16"),
    ],
    ids=lambda problem: problem.label(),
)
def test_usual_tensors_are_read_in_whole_vectors(problem):
    ptx = Build(launches(problem)[0].kernel, H100).compile().asm["ptx"]
    loads = {word for word in ptx.split() if word.startswith("ld.global")}
    assert loads == {"ld.global.v4.b32"}
