"""A card that gets one kernel wrong, for a process in which Triton's interpreter is on."""

import warnings

import attrs
import numpy as np

import miopen_py as mi
from gpu_cards import CARDS
from solvers.gpu.device.interpreter import InterpreterRuntime
from solvers.gpu.device.verdicts import Verdicts
from solvers.gpu.target import GpuTarget


class Miscompiling(InterpreterRuntime):
    def __init__(self, kernel):
        super().__init__()
        self.kernel, self.submitted, self.is_capturing = kernel, 0, False

    def bind(self, launch, slots):
        if self.kernel in launch.function.__name__:
            launch = attrs.evolve(launch, programs=launch.programs - 1)
        return super().bind(launch, slots)

    def submit(self, launches, values):
        self.submitted += 1
        super().submit(launches, values)

    def capturing(self):
        return self.is_capturing


def _handle(directory, wrong_kernel):
    card = CARDS["sm_80"]
    identity, verdicts = mi.Identity(name="gpu:faulty"), Verdicts(directory, card)
    target = GpuTarget(card, Miscompiling(wrong_kernel), identity, verdicts=verdicts)
    return mi.Handle(target, ":memory:", environ={}, exclude=["vendor"])


def build(directory, wrong_kernel, problem, solver=None):
    """As a new process would. The warnings or the error, and whether building ran any kernel."""
    with (
        _handle(directory, wrong_kernel) as handle,
        warnings.catch_warnings(record=True, action="always") as said,
    ):
        try:
            mi.find_convolution(problem, handle, solver=solver).compile()
        except mi.Error as error:
            return [str(error)], handle.target.runtime.submitted > 0
        return [str(warning.message) for warning in said], handle.target.runtime.submitted > 0


def calls(directory, wrong_kernel, problem, captured):
    """For each call, inside a capture or not: whether it was right, and how many warnings came."""
    inputs, outcomes = problem.sample(np.random.default_rng(1)), []
    with _handle(directory, wrong_kernel) as handle:
        solution, runtime = mi.find_convolution(problem, handle), handle.target.runtime
        for runtime.is_capturing in captured:
            out = runtime.allocator(problem.operands[-1])().zero_()
            with warnings.catch_warnings(record=True, action="always") as said:
                solution(*map(runtime.upload, inputs.values()), out=out)
            outcomes.append((np.allclose(out, problem.reference(inputs)["out"], atol=1e-2), len(said)))
    return outcomes
