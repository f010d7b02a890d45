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


def test_editing_a_wrapped_plug_in_outdates_the_fused_trial():
    def plug_in(factor):
        class Scaled(PlainOnly):
            def GetSolution(self, ctx, problem, config):
                right = super().GetSolution(ctx, problem, config)
                return lambda x, w, out, workspace: right(x * np.float32(factor), w, out, workspace)

        return mi.Handle(registry=mi.Registry([Scaled, CpuUnfused]))

    outcomes = [mi.tune(PLAIN.fuse(bias=True), plug_in(factor)) for factor in (1.0, 2.5, 1.0000001)]
    assert [(report.measurements, report.ok) for report in outcomes] == [(1, True), (1, False), (1, True)]


def test_a_solver_proven_wrong_is_kept_from_related_problems():
    class Sevens(PlainOnly):
        def GetSolution(self, ctx, problem, config):
            return lambda x, w, out, workspace: out.fill(7)

    assert not mi.tune(PLAIN, mi.Handle(registry=mi.Registry([Sevens]))).ok
    handle = mi.Handle(registry=mi.Registry([Sevens, PlainOnly]))
    assert_picks(PLAIN.replace(constant_weights=True), "PlainOnly", handle)


def test_a_wrapper_that_raises_is_skipped():
    class Clumsy(ByReference):
        def ConfigToRun(self, solver, config):
            raise RuntimeError("no")

    handle = mi.Handle(db=":memory:", registry=mi.Registry([PlainOnly, Clumsy, CpuUnfused]))
    toys.record(handle, PLAIN, ("PlainOnly", 1.0))
    with pytest.warns(mi.PluginWarning, match="ConfigToRun failed"):
        assert_picks(PLAIN.fuse(), "CpuUnfused", handle, source="find-db")
