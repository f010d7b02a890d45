"""The kernels' logic, in Triton's interpreter. It must be switched on before Triton is imported."""

import pytest

import gpu_cases
import gpu_specialised
import miopen_py as mi
from gpu_features import FEATURES


@pytest.fixture
def faults(interpreter):
    return lambda cases: interpreter.submit(gpu_cases.interpreted_faults, cases).result()


@pytest.mark.parametrize("feature", FEATURES)
def test_each_path_through_the_kernels(faults, feature):
    assert faults([FEATURES[feature]]) == []


def test_the_plain_twins_of_specialised_tiles(faults):
    cases = [gpu_specialised.CASES[name] for name in ("strips, phases", "weights, atomic, empty slices")]
    assert faults([(problem.replace(n=1, c=8, k=8, size=(3, 6)), *rest) for problem, *rest in cases]) == []


@pytest.mark.parametrize("name", [name for name in gpu_cases.BY_NAME if name != "GpuNaive"])
def test_random_problems(faults, name):
    cases = gpu_cases.random_cases(gpu_cases.imaginary(), name, count=4, tiny=True)
    assert faults([(problem, name, option.config) for problem, option in cases]) == []


def test_activations_of_extreme_inputs(interpreter):
    assert interpreter.submit(gpu_cases.extreme_activation_faults).result() == []


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_padding_at_the_far_end(faults, direction):
    cases = gpu_cases.far_padding_cases(gpu_cases.imaginary(), direction)
    assert faults([(problem, option.solver.name, option.config) for problem, option in cases]) == []


def test_every_activation(faults):
    plain = mi.ConvProblem(n=1, c=2, k=4, size=(4, 4), filter=1)
    assert faults([(gpu_cases.fused(plain, name), "GpuNaive", {}) for name in gpu_cases.ACTIVATIONS]) == []
