import os
import tempfile
from pathlib import Path

import pytest

import miopen_py as mi
import processes
import toys
from command_line import data, invoke

PROBLEMS = [
    mi.ConvProblem(n=2, c=32, k=32, size=(24, 24), filter=3, pad=1, layout="NHWC"),
    mi.ConvProblem(n=2, c=32, k=64, size=(12, 12), filter=1, layout="NHWC"),
]


@pytest.fixture
def tuned():
    handle = mi.Handle(threads=3)
    for problem in PROBLEMS:
        runner_up = mi.get_solutions(problem, handle)[1]
        toys.record(handle, problem, (runner_up.solver, 1.0, runner_up.config))
    return handle


def test_it_runs_read_only_homeless_and_on_fewer_cores_with_no_compile(tuned):
    with tempfile.TemporaryDirectory() as parent:
        os.chmod(parent, 0o755)
        report = data("bundle", shipped := Path(parent, "shipped"), "--threads", 3)
        assert (report["records"], report["problems"], report["kernels"] > 0) == (2, 2, True)
        before = {path: path.stat().st_mtime_ns for path in shipped.rglob("*")}
        imports = """
            import os, warnings, numpy as np, miopen_py as mi, finddb.database, solvers.cpu.jit.compiler
            warnings.simplefilter("error")
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            handle = mi.Handle()
            handle.target.versions, mi.get_solutions(mi.ConvProblem(n=1, c=1, k=1, size=1, filter=1), handle)
            handle.close(), np.random.default_rng()
        """
        work = f"""
            for key in {[problem.key for problem in PROBLEMS]}:
                solution = mi.find_convolution(problem := mi.ConvProblem.from_key(key), handle)
                inputs = problem.sample(np.random.default_rng(0))
                for y in (solution(inputs["x"], inputs["w"]), solution.bind(inputs["w"])(inputs["x"])):
                    np.testing.assert_allclose(y, problem.reference(inputs)["out"], atol=1e-3)
                print(solution.source)
            print(handle.stats.compiles, handle.stats.measurements)
        """
        environ = processes.environment(HOME="/nonexistent", MIOPEN_PY_SYSTEM_DB=str(shipped))
        environ = {
            k: v for k, v in environ.items() if not k.startswith(("XDG_", "MIOPEN_PY_DB", "MIOPEN_PY_CACHE"))
        }
        output = processes.run(imports, "import numpy.testing", processes.DROP_PRIVILEGES, work, env=environ)
        assert output.split() == ["borrowed", "borrowed", "0", "0"]
        assert {path: path.stat().st_mtime_ns for path in shipped.rglob("*")} == before


def test_it_replaces_a_bundle_and_nothing_else(tuned, tmp_path):
    options = ("--threads", 1, "--exclude", ",".join(s.name for s in tuned.registry.solvers("cpu")[:-1]))
    for _ in range(2):
        invoke("bundle", tmp_path / "out", *options)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    (tmp_path / "working").mkdir()
    (tmp_path / "working" / "find.db").write_text("mine")
    for occupied in ("out", "working"):
        assert "neither empty nor a bundle" in invoke("bundle", tmp_path / occupied, status=1).stderr
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"


def test_nothing_tuned_is_an_error_that_leaves_nothing(tmp_path):
    assert "tune first" in invoke("bundle", tmp_path / "out", status=1).stderr
    assert not list(tmp_path.iterdir())
