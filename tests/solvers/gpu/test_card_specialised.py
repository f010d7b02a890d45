"""Specialised warps on the card. A hang or a race needs programs that take many tiles each."""

import attrs
import pytest

import gpu_cases
import miopen_py as mi
from gpu_specialised import CASES
from solvers.gpu.target import GpuTarget

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", CASES)
def test_each_path_with_few_programs_and_with_many(card, case):
    if card.target.hardware.architecture != "sm_90":
        pytest.skip("needs a Hopper card")
    problem, name, config = CASES[case]
    small = attrs.evolve(card.target.hardware, multiprocessors=2)
    with mi.Handle(GpuTarget(small, card.target.runtime, card.target.identity), ":memory:") as few:
        for handle in (few, card):
            assert (
                gpu_cases.faults(handle, [(problem, gpu_cases.admitted(handle, name, problem, config))]) == []
            )
