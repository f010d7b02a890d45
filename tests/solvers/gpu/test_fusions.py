"""Models whose layers the GPU runs together: in Triton's interpreter, and replayed on a card."""

import pytest

import gpu_fusions

EXPECTED = [
    ("dense", "GpuProjection", True),
    ("excited", "GpuBottleneck", True),
    ("residual", "GpuPair", True),
    ("read early", "GpuPair", False),
    ("mlp", "GpuPair", True),
    ("normed", "GpuSums", True),
]


@pytest.mark.parametrize(("name", "solver", "is_used"), EXPECTED)
def test_in_the_interpreter(interpreter, name, solver, is_used):
    used = interpreter.submit(gpu_fusions.solvers_of, name, [(1, 16, 4, 4)]).result()
    assert (solver in " ".join(used)) == is_used


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "solver", "is_used"), [*EXPECTED, ("one head", "GpuCopy", False)])
def test_on_a_card(name, solver, is_used):
    shapes = [(2, 16, 32, 32)] * 4 + [(3, 16, 9, 21)] * 3
    assert (solver in " ".join(gpu_fusions.solvers_of(name, shapes))) == is_used
