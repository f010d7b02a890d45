"""On the card: every solver against the float64 reference, with NaN-filled outputs and workspace."""

import pytest

import gpu_cases
import miopen_py as mi
from gpu_features import FEATURES
from solvers.gpu.conv import gemm

pytestmark = pytest.mark.gpu


def layer(**fields):
    usual = {
        "n": 8,
        "c": 136,
        "k": 264,
        "size": (9, 10),
        "filter": 3,
        "pad": 1,
        "dtype": "fp16",
        "layout": "NHWC",
    }
    return mi.ConvProblem(**usual | fields)


def test_each_path_through_the_kernels(card):
    valid = [
        (problem, gpu_cases.admitted(card, name, problem, config))
        for problem, name, config in FEATURES.values()
        if config.get("loads") != "box" or gpu_cases.context(card).target.hardware.has_copy_engine
    ]
    assert gpu_cases.faults(card, valid) == []


@pytest.mark.parametrize("name", gpu_cases.BY_NAME)
def test_random_problems(card, name):
    assert gpu_cases.faults(card, gpu_cases.random_cases(card, name, count=24, tiny=False)) == []


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"c": 3, "k": 40, "filter": 5, "stride": 2},
        {"c": 128, "k": 128, "groups": 16},
        {"c": 104, "k": 104, "groups": 13},
    ],
    ids=["dense", "stem", "grouped", "odd groups"],
)
def test_every_tile(card, monkeypatch, direction, fields):
    monkeypatch.setattr(gemm, "_HOPELESS", float("inf"))
    problem = layer(direction=direction, **fields)
    names = (
        ["GpuFewChannels", "GpuMergedGroups"]
        if fields
        else ["GpuCkFwd", "GpuCkBwd", "GpuWrwV3", "GpuWrwAtomic"]
    )
    cases = [(problem, option) for name in names for option in gpu_cases.options(card, name, problem)]
    assert len(cases) >= 4
    assert gpu_cases.faults(card, cases) == []


def test_every_tile_in_int8(card, monkeypatch):
    monkeypatch.setattr(gemm, "_HOPELESS", float("inf"))
    problem = layer(c=144, k=272, dtype="int8")
    offered = gpu_cases.options(card, "GpuCkFwd", problem)
    assert offered and gpu_cases.faults(card, [(problem, option) for option in offered]) == []


def test_activations_of_extreme_inputs():
    assert gpu_cases.extreme_activation_faults() == []


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_padding_at_the_far_end(card, direction):
    assert gpu_cases.faults(card, gpu_cases.far_padding_cases(card, direction)) == []


def test_every_activation(card):
    problems = [gpu_cases.fused(layer(n=2), name) for name in gpu_cases.ACTIVATIONS]
    cases = [(problem, gpu_cases.options(card, "GpuImplicitGemmFwd", problem)[0]) for problem in problems]
    assert gpu_cases.faults(card, cases) == []


@pytest.mark.parametrize("accuracy", ["strict", "tf32"])
def test_fp32_at_the_other_accuracies(accuracy):
    with mi.Handle("gpu", ":memory:", accuracy=accuracy) as handle:
        problems = [layer(dtype="fp32", direction=direction) for direction in ("fwd", "bwd", "wrw")]
        cases = [
            (problem, option)
            for problem in problems
            for name in gpu_cases.BY_NAME
            for option in gpu_cases.options(handle, name, problem)[:2]
        ]
        assert gpu_cases.faults(handle, cases) == []


def test_without_workspace():
    with mi.Handle("gpu", ":memory:", workspace_limit=0) as handle:
        names = ["GpuImplicitGemmFwd", "GpuImplicitGemmBwd", "GpuWrwV3", "GpuDepthwise"]
        cases = [case for name in names for case in gpu_cases.random_cases(handle, name, count=5, tiny=False)]
        assert gpu_cases.faults(handle, cases) == []


@pytest.mark.parametrize("name", ["GpuWrwAtomic", "GpuWrwV3", "GpuWrwTwoStage"])
def test_bf16_weight_gradients_meet_the_bound_at_every_split(card, name):
    problem = layer(n=32, c=64, k=64, size=(28, 28), dtype="bf16", direction="wrw")
    config = gpu_cases.options(card, name, problem)[0].config
    cases = [
        (problem, gpu_cases.admitted(card, name, problem, config | {"split": split}))
        for split in range(1, 129)
    ]
    assert gpu_cases.faults(card, cases) == []
