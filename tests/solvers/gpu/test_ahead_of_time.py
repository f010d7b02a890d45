"""Every kernel compiles for NVIDIA and AMD with no card present, and into the code that was meant."""

import ctypes
from collections import defaultdict

import pytest

import gpu_cases
import miopen_py as mi
from gpu_cards import CARDS
from gpu_features import FEATURES
from solvers.gpu.conv import configs
from solvers.gpu.conv.planning import limits
from solvers.gpu.device import binding, cuda_driver
from solvers.gpu.device.compiler import Build
from solvers.gpu.device.hardware import H100

# One of each kernel. AMD cards are never given boxes, but those must compile all the same.
FOR_AMD = [
    "gather, fused, split",
    "box, patch, fused",
    "folded rows, backward",
    "weights, atomic",
    "weights, direct",
    "depthwise, backward",
    "depthwise, weights",
    "naive",
    "naive, weights",
]


def launches_of(problem, name, config):
    handle = gpu_cases.imaginary()
    return gpu_cases.program(handle, gpu_cases.admitted(handle, name, problem, config), problem).all_launches


@pytest.mark.parametrize("feature", FEATURES)
def test_for_sm_90_with_the_parameters_that_we_pass(feature, monkeypatch):
    monkeypatch.setattr(cuda_driver, "tensor_map", lambda *arguments: ctypes.create_string_buffer(128))
    for launch in launches_of(*FEATURES[feature]):
        binary = Build(launch.kernel, H100).compile()
        passed = binding.Parameters(launch, binary.metadata, defaultdict(lambda: (0, 0))).values
        assert [ctypes.sizeof(value) for value in passed] == gpu_cases.parameter_sizes(binary.asm["ptx"])
        assert binary.metadata.global_scratch_size == 0


@pytest.mark.parametrize("feature", [name for name, case in FEATURES.items() if "loads" in case[2]])
def test_shared_memory_is_within_its_estimate(feature):
    problem, name, config = FEATURES[feature]
    instance = configs.from_valid_config(config)
    staging, _ = gpu_cases.BY_NAME[name]._staged(problem.canonical(), instance, H100)
    (gemm,) = (launch for launch in launches_of(problem, name, config) if "gemm" in launch.function.__name__)
    estimate = limits.shared_bytes(staging.conv, instance, problem.fusion is not None, H100)
    assert Build(gemm.kernel, H100).compile().metadata.shared <= estimate


@pytest.mark.parametrize("feature", FOR_AMD)
def test_for_gfx942(feature):
    for launch in launches_of(*FEATURES[feature]):
        assert Build(launch.kernel, CARDS["gfx942"]).compile().asm["hsaco"].startswith(b"\x7fELF")


def test_the_amd_cases_cover_every_kernel():
    def kernels(features):
        return {launch.function for feature in features for launch in launches_of(*FEATURES[feature])}

    assert kernels(FOR_AMD) == kernels(FEATURES)


@pytest.mark.parametrize(
    ("batch", "direction", "copy_instruction"),
    [(128, "fwd", "cp.async.bulk.tensor"), (128, "wrw", "cp.async.bulk.tensor"), (8, "bwd", "cp.async.cg")],
)
def test_untuned_layers_feed_the_matrix_units_asynchronously(batch, direction, copy_instruction):
    problem = mi.ConvProblem(
        n=batch,
        c=256,
        k=256,
        size=(28, 28),
        filter=3,
        stride=2,
        pad=1,
        dtype="fp16",
        layout="NHWC",
        direction=direction,
    )
    solution = mi.find_convolution(problem, gpu_cases.imaginary())
    ptx = Build(launches_of(problem, solution.solver, solution.config)[0].kernel, H100).compile().asm["ptx"]
    assert copy_instruction in ptx
    assert "wgmma.mma_async" in ptx
    assert "ld.global" not in ptx
