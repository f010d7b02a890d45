"""On the card: tuning, its faults, and shipping its result."""

import pytest

import miopen_py as mi
import processes
from command_line import data
from gpu_plugins import HugeTemporary, HugeWorkspace, OutOfBounds
from miopen_py.testing import check_solver

pytestmark = pytest.mark.gpu

# Channels first, so that a call is several launches through its workspace.
PROBLEM = mi.ConvProblem(n=16, c=64, k=128, size=(16, 16), filter=3, pad=1, dtype="fp16")
GOOD = "GpuImplicitGemmFwd"


def registry(*plugins):
    builtin = {solver.name: type(solver) for solver in mi.Registry.builtin().solvers("gpu")}
    return mi.Registry([*plugins, builtin[GOOD]])


def outcomes(report):
    (problem,) = report
    return {failure.solver: (failure.outcome, failure.detail) for failure in problem.failures}


def test_running_out_of_memory_skips_that_trial_only():
    with mi.Handle("gpu", registry=registry(HugeWorkspace, HugeTemporary)) as handle:
        report = mi.tune([PROBLEM], handle)
        assert outcomes(report).keys() == {"HugeWorkspace", "HugeTemporary"}
        for outcome, detail in outcomes(report).values():
            assert outcome == "skipped" and "out of memory" in detail
        assert report.ok and report.measurements == 1
        assert mi.find_convolution(PROBLEM, handle).solver == GOOD


def test_a_plug_in_that_faults_the_card_is_recorded_and_the_run_goes_on():
    with mi.Handle("gpu", registry=registry(OutOfBounds)) as handle:
        assert mi.find_convolution(PROBLEM, handle).solver == "OutOfBounds"
        ((outcome, detail),) = outcomes(mi.tune([PROBLEM], handle)).values()
        assert outcome == "crashed" and "illegal memory access" in detail
        solution = mi.find_convolution(PROBLEM, handle)
        assert (solution.solver, solution.source) == (GOOD, "find-db")
        assert mi.tune([PROBLEM], handle).measurements == 0
        check_solver(type(handle.registry.solvers("gpu")[-1]), [PROBLEM], handle)


def test_a_bundle_runs_without_a_home_a_warning_a_measurement_or_a_compile(tmp_path):
    problems = [PROBLEM, PROBLEM.replace(direction="wrw", layout="NHWC")]
    with mi.Handle("gpu") as handle:
        tuned = mi.tune(problems, handle)
    assert tuned.ok and not any(problem.failures for problem in tuned)
    report = data("bundle", shipped := tmp_path / "shipped", "--target", "gpu")
    assert report["problems"] == 2 and report["kernels"] > 0

    (tmp_path / "file").touch()  # not even root can make a home below it
    environ = processes.environment(HOME=str(tmp_path / "file" / "home"), MIOPEN_PY_SYSTEM_DB=str(shipped))
    own = ("XDG_", "MIOPEN_PY_DB", "MIOPEN_PY_CACHE", "TRITON_")
    script = f"""
        import warnings, numpy as np, torch, miopen_py as mi
        warnings.simplefilter("error")
        handle = mi.Handle("gpu")
        for key in {[problem.key for problem in problems]}:
            solution = mi.find_convolution(problem := mi.ConvProblem.from_key(key), handle)
            inputs = problem.sample(np.random.default_rng(0))
            result = solution(*(torch.tensor(inputs[o.name], device="cuda") for o in problem.operands[:2]))
            expected = problem.reference(inputs)["out"]
            np.testing.assert_allclose(result.cpu(), expected, atol=3e-3 * abs(expected).max())
            print(solution.source, solution.time_ms < 1)
        print(handle.stats.compiles, handle.stats.measurements)
    """
    output = processes.run(script, env={k: v for k, v in environ.items() if not k.startswith(own)})
    assert output.split() == ["find-db", "True", "find-db", "True", "0", "0"]
