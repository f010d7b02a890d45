"""Opening the target, checking tensors, and the kernel cache, all without a card."""

import shutil
import warnings

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import gpu_cases
import miopen_py as mi
import processes
from gpu_features import FEATURES
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.device.cache import KernelCache
from solvers.gpu.device.compile_pool import fill_cache
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.hardware import H100
from solvers.gpu.device.interpreter import InterpreterRuntime


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_card_there_is_one_sentence():
    with pytest.raises(mi.Error, match=r"^the gpu target needs a card, but [^.\n]*$"):
        mi.Handle("gpu", ":memory:")


def test_without_the_extra_there_is_one_sentence():
    output = processes.run("""
        import sys
        sys.modules["triton"] = None
        import miopen_py as mi
        try:
            mi.Handle("gpu", ":memory:")
        except mi.Error as error:
            print(error)
    """)
    assert output.startswith("the gpu target needs Triton, which PyTorch's") and output.count("\n") == 1


def test_kernels_compile_without_a_home(tmp_path):
    (tmp_path / "file").touch()
    environ = processes.environment(HOME=str(tmp_path / "file" / "home"), TMPDIR=str(tmp_path))
    script = """
        from solvers.gpu.device.compiler import Build
        from solvers.gpu.device.hardware import H100
        from solvers.gpu.device.bounds import check_launch
        launch = check_launch(1, 1, "int32")
        print(Build(launch.kernel, H100).compile().kernel[1:4].decode())
    """
    assert processes.run(script, env={k: v for k, v in environ.items() if "TRITON" not in k}) == "ELF\n"
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@given(st.integers(0, 2**31 - 1), st.one_of(st.integers(1, 300), st.integers(1, 2**31 - 1)))
def test_division_by_multiplying(number, value):
    divisor = Divisor.of(value)
    assert -(2**31) <= divisor.multiplier < 2**31
    high = number * (divisor.multiplier % 2**32) >> 32
    assert (high + number) % 2**32 >> divisor.shift == number // value


class TestTensors:
    runtime = InterpreterRuntime()
    read = staticmethod(runtime.acceptor(mi.Operand("x", (2, 8), "fp16")))
    written = staticmethod(runtime.acceptor(mi.Operand("out", (2, 8), "fp16", "write")))

    @pytest.mark.parametrize(
        ("tensor", "message"),
        [
            (torch.zeros(2, 8).numpy(), "torch tensor on cpu, not ndarray"),
            (torch.zeros(2, 8, dtype=torch.half, device="meta"), "not one on meta"),
            (torch.zeros(2, 8), "type torch.float16"),
            (torch.zeros(8, 2, dtype=torch.half), r"shape \(2, 8\)"),
        ],
    )
    def test_the_wrong_tensor(self, tensor, message):
        with pytest.raises(mi.BadOperand, match=message):
            self.read(tensor)

    @pytest.mark.parametrize("view", [lambda flat: flat[1:17].view(2, 8), lambda flat: flat[::2].view(2, 8)])
    def test_an_awkward_view_is_copied_if_read_and_refused_if_written(self, view):
        tensor = view(torch.arange(32, dtype=torch.half))
        ready = self.read(tensor)
        assert ready.is_contiguous() and ready.data_ptr() % 16 == 0 and torch.equal(ready, tensor)
        with pytest.raises(mi.BadOperand, match="contiguous and aligned"):
            self.written(tensor)

    def test_overlap(self):
        flat = torch.zeros(32)
        assert self.runtime.overlaps(flat[::8], flat[24:])
        assert self.runtime.overlaps(flat[8:], flat[:9])
        assert not self.runtime.overlaps(flat[8:], flat[:8])

    def test_a_nan_is_the_largest_difference(self):
        values = torch.tensor([1.0, 9.0, torch.nan])
        assert self.runtime.largest_difference(values, torch.ones(3)) == (torch.inf, 2)


@pytest.fixture(scope="module")
def kernel():
    problem, name, config = FEATURES["naive"]
    handle = gpu_cases.imaginary()
    option = gpu_cases.admitted(handle, name, problem, config)
    return gpu_cases.program(handle, option, problem).launches[0].kernel


@pytest.fixture(scope="module")
def filled(kernel, tmp_path_factory):
    directory = tmp_path_factory.mktemp("kernels")
    fill_cache([kernel], H100, directory, processes=1)
    return directory


@pytest.fixture
def copy(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "copy")


class TestKernelCache:
    def test_another_process_fills_it_and_a_moved_copy_serves(self, kernel, copy, tmp_path):
        build = Build(kernel, H100)
        assert KernelCache(tmp_path / "empty", read_only=[copy]).load(build).kernel == build.compile().kernel

    def test_another_architecture_misses(self, kernel, copy):
        assert KernelCache(copy).load(Build(kernel, gpu_cases.RTX_3090)) is None

    @pytest.mark.parametrize("suffix", ["cubin", "json", "index"])
    def test_damage_gives_one_warning_and_is_repaired(self, kernel, copy, suffix):
        (part,) = copy.glob(f"*.{suffix}")
        part.write_bytes(part.read_bytes()[:40])
        cache, build = KernelCache(copy), Build(kernel, H100)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert cache.load(build) is None
            assert cache.load(build) is None
        assert ["damaged" in str(warning.message) for warning in caught] == [True]
        cache.store(build, build.compile())
        assert cache.load(build) is not None

    def test_an_unwritable_place_gives_a_warning(self, kernel, tmp_path):
        (tmp_path / "file").touch()
        build = Build(kernel, H100)
        with pytest.warns(mi.Warning, match="cannot keep compiled kernels"):
            KernelCache(tmp_path / "file" / "gpu").store(build, build.compile())
