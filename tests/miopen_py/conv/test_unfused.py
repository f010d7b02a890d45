"""Fused problems through solvers that have no epilogue."""

import numpy as np
import pytest

import miopen_py as mi
import toys
from miopen_py.testing import assert_picks
from numpy_solvers import ByReference
from solvers.cpu import CpuUnfused

PLAIN = mi.ConvProblem(n=2, c=5, k=11, size=(7, 6), filter=3)


class PlainOnly(ByReference):
    problem_type = mi.ConvProblem


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_plain_plug_in_serves_every_fused_problem(layout, transposed):
    problem = PLAIN.replace(layout=layout, transposed=transposed).fuse(
        bias=True, residual=True, activation="elu"
    )
    handle = mi.Handle(db=":memory:", registry=mi.Registry([PlainOnly, CpuUnfused]))
    solution = assert_picks(problem, "CpuUnfused", handle)
    assert (solution.config["solver"], solution.workspace) == ("PlainOnly", 100)
    inputs = problem.sample(np.random.default_rng(0))
    expected = problem.reference(inputs)["out"]
    np.testing.assert_allclose(solution(inputs.pop("x"), inputs.pop("w"), **inputs), expected, atol=1e-5)


def test_a_fused_problem_follows_the_plain_record():
    handle = mi.Handle(db=":memory:", registry=mi.Registry.builtin(PlainOnly))
    fused = PLAIN.fuse(activation="relu")
    toys.record(handle, PLAIN, ("PlainOnly", 1.0), ("CpuNaive", 2.0))
    assert assert_picks(fused, "CpuUnfused", handle, source="find-db").config["solver"] == "PlainOnly"
    toys.record(handle, PLAIN, ("Removed", 1.0), ("CpuNaive", 2.0))
    assert assert_picks(fused, "CpuNaive", handle, source="find-db").time_ms is None


def test_a_failed_compile_is_remembered():
    attempts = []

    class Unbuildable(ByReference):
        def GetSolution(self, ctx, problem, config):
            attempts.append(1)
            raise RuntimeError("no")

    solution = mi.find_convolution(
        PLAIN.fuse(), mi.Handle(registry=mi.Registry([Unbuildable])), solver="Unbuildable"
    )
    for _ in range(2):
        with pytest.raises(mi.SolverError):
            solution.compile()
    assert attempts == [1]
