"""GpuWinograd on the card. Its direct kernel would hide a fault, so each test knows whether that ran."""

import pytest

import gpu_cases
import gpu_winograd
from gpu_winograd import DATA, SHAPES, layer
from solvers.gpu.conv.winograd import solver

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])]


@pytest.fixture(autouse=True)
def skip_without_boxes(card):
    if not card.target.hardware.has_copy_engine:
        pytest.skip("needs a card with a copy engine")


@pytest.mark.parametrize("shape", SHAPES)
def test_the_transforms_alone_give_the_result(shape, direction):
    assert gpu_winograd.shape_outcome(shape, direction) == (True, False)


def test_only_hard_data_go_to_the_direct_kernel(direction):
    outcomes = {
        name: gpu_winograd.data_outcome(name, direction, c=128, k=128, size=(34, 50)) for name in DATA
    }
    assert outcomes == {name: (True, direction in hard) for name, (_, hard) in DATA.items()}


@pytest.mark.parametrize(("dtype", "layout"), [("fp16", "NCHW"), ("fp32", "NHWC")])
def test_a_large_mean_in_the_other_types(card, dtype, layout, direction):
    problem = layer(c=64, k=64, size=(20, 24), pad=0, dtype=dtype, layout=layout, direction=direction)
    inputs, space = gpu_winograd.random_inputs(problem), (1, 2) if problem.channels_last else (2, 3)
    images, centred = list(inputs)[:: -1 if direction == "wrw" else 1]
    inputs[images] += 5000 if dtype == "fp32" else 100
    inputs[centred] -= inputs[centred].mean(space, keepdims=True)
    # In fp32, PyTorch's own error on such data is 6e-4.
    assert gpu_winograd.run(card, problem, inputs)[0] < max(problem.tolerance("standard"), 3 * 6e-4)


def test_every_tile(card, monkeypatch, direction):
    monkeypatch.setattr(solver, "_HOPELESS", float("inf"))
    problem = layer(c=136, k=264, size=(19, 22), direction=direction)
    inputs = gpu_winograd.random_inputs(problem)
    configs = [
        each.config
        for each in gpu_cases.options(card, "GpuWinograd", problem)
        if each.config["outputs"] == "4x4"
    ]
    assert len(configs) >= 5
    for config in configs:
        error, direct = gpu_winograd.run(card, problem, inputs, config)
        assert error < problem.tolerance("standard") and not direct, config
