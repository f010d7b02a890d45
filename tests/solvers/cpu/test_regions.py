"""Wide padding is skipped, not multiplied."""

import numpy as np
import pytest

import miopen_py as mi
from solvers.cpu.conv.layer import Axis, trimmed_layer_of
from solvers.cpu.conv.regions import stretches
from solvers.cpu.conv.shape import shape_of


def shape(problem):
    return shape_of(trimmed_layer_of(problem.canonical()))


def is_gemm(solver):
    return solver.name in ("CpuDirect", "CpuCkFwd", "CpuCkBwd")


def test_the_stretches_of_a_dilated_axis():
    parts = stretches(Axis(in_size=65, out_size=65, taps=3, pad=36, dilation=36), skips_padding=True)
    found = [(part.first, part.stop, [tap for _, tap in part.taps]) for part in parts]
    assert found == [(0, 29, [1, 2]), (29, 36, [1]), (36, 65, [0, 1])]


def test_only_wide_padding_is_skipped():
    usual = mi.ConvProblem(n=8, c=256, k=256, size=(65, 65), filter=3, pad=1, layout="NHWC")
    assert not shape(usual).skips_padding
    atrous = shape(usual.replace(pad=36, dilation=36))
    assert atrous.reads_in_place
    assert atrous.share_left == pytest.approx((123 / 195) ** 2, rel=0.1)


@pytest.mark.parametrize("dilation", [24, 36])
def test_the_widest_layers_of_deeplab_take_no_large_winograd_cell(dilation):
    problem = mi.ConvProblem(n=8, c=2048, k=256, size=(65, 65), filter=3, pad=dilation, dilation=dilation)
    assert mi.find_convolution(problem, mi.Handle(db=":memory:")).solver == "CpuDirect"


def widely_padded(rng):
    rank = rng.choice([1, 2, 2, 3])

    def axes(low, high):
        return tuple(rng.integers(low, high + 1, rank).tolist())

    return mi.ConvProblem(
        n=int(rng.choice([1, 3, 20])),
        c=int(rng.choice([16, 34, 140])),
        k=int(rng.choice([6, 18, 50])),
        size=axes(1, (90, 20, 6)[rank - 1]),
        filter=axes(1, (6, 4, 3)[rank - 1]),
        stride=axes(1, rng.choice([1, 3])),
        pad=axes(0, (30, 10, 3)[rank - 1]),
        dilation=axes(1, (20, 8, 3)[rank - 1]),
        groups=int(rng.choice([1, 1, 2])),
        direction=str(rng.choice(["fwd", "bwd"])),
        layout=str(rng.choice(["NHWC", "NHWC", "NCHW"])),
        transposed=bool(rng.random() < 0.2),
    )


@pytest.mark.parametrize(("dtype", "count"), [("fp32", 120), ("bf16", 15), ("int8", 10)])
def test_random_problems_whose_padding_is_skipped(bench, dtype, count):
    rng = np.random.default_rng(count)
    while count:
        try:
            problem = widely_padded(rng).replace(dtype=dtype)
        except mi.BadProblem:
            continue
        if problem.flops < 2e8 and shape(problem).skips_padding:
            if problem.direction == "fwd" and dtype != "int8" and count % 2:
                problem = problem.fuse(bias=True, residual=True, activation="relu")
            assert bench.check(problem, only=is_gemm)
            count -= 1
