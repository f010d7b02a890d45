import warnings

import numpy as np
import pytest

import miopen_py as mi
import processes
from solvers import cpu
from solvers.cpu.jit.cache import KernelCache, kernel_cache
from solvers.cpu.jit.isa import host_isa
from solvers.cpu.jit.kernel import routine
from solvers.cpu.jit.program import OUT, Program, Stage
from solvers.cpu.jit.records import Task
from solvers.cpu.runtime import CpuRuntime


def store_constant(k, value):
    k.arguments(Task).buffer(OUT).store(k.zero(lanes=1) + value)


def run_constants(directory, bundled=()):
    """Runs two kernels as a new process would, and returns how many compiles that took."""
    runtime = CpuRuntime(KernelCache(host_isa(), directory, bundled), threads=1)
    for value in (3.0, 4.0):
        out = np.zeros(1, np.float32)
        Program(runtime, [Stage(routine(store_constant, value), (), 1)])(out, out, out, out)
        assert out[0] == value
    return runtime.compiles


def test_a_later_process_compiles_nothing(tmp_path):
    assert run_constants(tmp_path) == 3
    assert run_constants(tmp_path) == 0
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel"}


def test_a_bundled_cache_needs_no_writable_one(tmp_path):
    run_constants(tmp_path / "bundle")
    (tmp_path / "file").touch()
    with warnings.catch_warnings(action="error"):
        assert run_constants(tmp_path / "file" / "cache", bundled=(tmp_path / "bundle",)) == 0


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[: len(own) // 2],
        lambda own, other: own[:100] + bytes([own[100] ^ 1]) + own[101:],
        lambda own, other: other,
    ],
    ids=["empty", "truncated", "one bit", "another kernel"],
)
def test_a_damaged_cache_warns_once_and_mends_itself(tmp_path, damage):
    run_constants(tmp_path)
    contents = {path: path.read_bytes() for path in tmp_path.iterdir()}
    others = np.roll(list(contents), 1)
    for path, other in zip(contents, others, strict=True):
        path.write_bytes(damage(contents[path], contents[other]))
    with pytest.warns(mi.Warning, match="damaged") as caught:
        assert run_constants(tmp_path) == 3
    assert len(caught) == 1
    assert run_constants(tmp_path) == 0


def test_a_file_in_the_place_of_the_directory_is_left_alone(tmp_path):
    (tmp_path / "cache").write_text("mine")
    with pytest.warns(mi.Warning, match="cannot write") as caught:
        run_constants(tmp_path / "cache")
    assert len(caught) == 1
    assert (tmp_path / "cache").read_text() == "mine"


def test_a_read_only_cache_warns_once():
    setup = """
        import os, tempfile, warnings
        import numpy as np
        import miopen_py as mi
        problem = mi.ConvProblem(n=1, c=2, k=2, size=(4, 4), filter=1)
        x, w = np.ones(problem.x_shape, np.float32), np.ones(problem.w_shape, np.float32)
        mi.find_convolution(problem, mi.Handle(db=":memory:"))(x, w)
    """
    attempt = """
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            os.chmod(directory, 0o555)
            os.environ["MIOPEN_PY_CACHE"] = directory
            y = mi.find_convolution(problem, mi.Handle(db=":memory:"))(x, w)
            print(y.min(), y.max(), len(caught), "cannot write" in str(caught[0].message))
    """
    assert processes.run(setup, processes.DROP_PRIVILEGES, attempt).split() == ["2.0", "2.0", "1", "True"]


def test_handles_share_the_kernels_of_a_directory(tmp_path):
    def cache_of(name):
        return cpu.open_target(
            mi.TargetRequest(name="cpu", threads=1, cache_dir=tmp_path / name)
        ).runtime.cache

    assert cache_of("a") is cache_of("a") is kernel_cache(host_isa(), tmp_path / "a" / "cpu", ())
    assert cache_of("a") is not cache_of("b")
