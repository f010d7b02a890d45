"""Sample operands on the device, and the verdict on what a kernel did to them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
import numpy as np

from miopen_py.contracts.problem import Operand, Problem
from miopen_py.contracts.target import Runtime
from miopen_py.execution import calls

# Past either limit the reference is computed for sampled outputs only.
WHOLE_REFERENCE_FLOPS = 8e9
WHOLE_REFERENCE_BYTES = 128 << 20
# Rounding errors are everywhere, so sampled outputs show them. Huge operands are not held twice.
_HARDER_WHOLE_FLOPS = 2e8
_HARDER_SAMPLE_BYTES = 1 << 30
_SAMPLED_FLOPS = 4e7
_FEWEST_SAMPLES, _MOST_SAMPLES = 32, 4096


@attrs.frozen
class Verdict:
    error: float  # the largest error over the largest reference value
    fault: str = ""  # empty for a pass
    # The check found an output that an earlier, sampled check had wrongly let pass.
    doubts_earlier: bool = False


class _Sample:
    """One set of inputs on the device, with what should come of them."""

    def __init__(
        self,
        runtime: Runtime,
        problem: Problem,
        inputs: dict[str, Any],
        rng: np.random.Generator,
        whole_flops: float,
    ) -> None:
        changed = [operand for operand in problem.operands if operand.access != "read"]
        self.expected: dict[Operand, _Whole | _Sampled]
        if problem._reference_cost <= whole_flops and _nbytes(problem) <= WHOLE_REFERENCE_BYTES:
            reference = problem.reference(inputs)
            self.expected = {o: _Whole(runtime, o, reference[o.name]) for o in changed}
        else:
            self.expected = {o: _Sampled(runtime, problem, o, inputs, rng) for o in changed if o.size}
        self.originals = {
            o.name: runtime.upload(inputs[o.name]) for o in problem.operands if o.access != "write"
        }
        operands = {operand.name for operand in problem.operands}
        self.numbers = {name: value for name, value in inputs.items() if name not in operands}


def _nbytes(problem: Problem) -> int:
    return sum(operand.nbytes for operand in problem.operands)


class Checker:
    """`arrays` holds the operands by name, and `arguments()` arranges them for a call."""

    def __init__(self, runtime: Runtime, problem: Problem, sampled: bool = False) -> None:
        """A `sampled` checker is the quickest to make: it has one sample, and never the whole reference."""
        self._runtime, self._problem = runtime, problem
        rng = np.random.default_rng(0)
        self._sample = _Sample(
            runtime, problem, problem.sample(rng), rng, -1 if sampled else WHOLE_REFERENCE_FLOPS
        )
        harder = (
            problem._harder_samples(rng) if not sampled and _nbytes(problem) <= _HARDER_SAMPLE_BYTES else ()
        )
        self.harder = [_Sample(runtime, problem, inputs, rng, _HARDER_WHOLE_FLOPS) for inputs in harder]
        self.arrays = {operand.name: runtime.allocator(operand)() for operand in problem.operands}
        self.out = self.arrays[written.name] if (written := calls.result(problem)) else None
        self.restore()

    @contextmanager
    def using(self, sample: _Sample) -> Iterator[None]:
        """Meanwhile the arrays hold one of the `harder` samples."""
        usual = self._sample
        try:
            self._sample = sample
            self.restore()
            yield
        finally:
            self._sample = usual
            self.restore()

    def arguments(self, *, bound: bool = False) -> tuple[list[Any], Any, dict[str, Any]]:
        """The positional operands, `out` and the keywords; if `bound`, without the bindable operand.

        They are new views, so that a solver which reshapes one in place spoils no other's trial.
        """
        positional, keywords = [], dict(self._sample.numbers)
        for name, operands in calls.parameters(self._problem).items():
            views = [self.arrays[operand.name].reshape(operand.shape) for operand in operands]
            value = views if operands[0].group else views[0]
            if operands[0].keyword:
                keywords[name] = value
            elif not (bound and name == self._problem.bindable):
                positional.append(value)
        return positional, None if self.out is None else self.out.reshape(self.out.shape), keywords

    def restore(self) -> None:
        for name, original in self._sample.originals.items():
            self._runtime.copy(original, self.arrays[name])

    def restore_updated(self) -> None:
        for operand in self._problem.operands:
            if operand.access == "update":
                self._runtime.copy(self._sample.originals[operand.name], self.arrays[operand.name])

    def check(self, call: Callable[[], Any], accuracy: str) -> Verdict:
        """Run `call` once, on a poisoned output. The read operands are intact again afterwards."""
        self.restore_updated()
        if self.out is not None:
            self._runtime.poison(self.out)
        call()
        self._runtime.synchronize()
        if fault := self._changed_input():
            return Verdict(math.inf, fault)
        verdicts = [
            expected.judge(self.arrays[operand.name], self._problem.tolerance(accuracy, operand))
            for operand, expected in self._sample.expected.items()
        ]
        return max(verdicts, key=lambda verdict: verdict.error, default=Verdict(0.0))

    def _changed_input(self) -> str:
        for operand in self._problem.operands:
            name = operand.name
            if operand.access == "read" and not self._runtime.equal(
                self.arrays[name], self._sample.originals[name]
            ):
                self.restore()
                return f"it changed {name}, which is read-only"
        return ""


def _verdict(operand: Operand, gap: float, index: int, largest: float, tolerance: float) -> Verdict:
    error = gap / largest if largest else math.inf if gap else 0.0
    if error <= tolerance:
        return Verdict(error)
    element = f"{operand.name}{[int(i) for i in np.unravel_index(index, operand.shape)]}"
    if math.isinf(gap):
        return Verdict(error, f"{element} is NaN, infinite or was never written")
    return Verdict(error, f"{element} has a relative error of {error:.2g}; the limit is {tolerance:.2g}")


class _Whole:
    def __init__(self, runtime: Runtime, operand: Operand, reference: np.ndarray) -> None:
        self._runtime, self._operand = runtime, operand
        self._largest = float(np.abs(reference).max(initial=0))
        exact = reference.astype(np.int64).astype(operand.dtype) if "int" in operand.dtype else None
        self._reference = runtime.upload(reference.astype(np.float32) if exact is None else exact)

    def judge(self, array: Any, tolerance: float) -> Verdict:
        gap, index = self._runtime.largest_difference(array, self._reference)
        return _verdict(self._operand, gap, index, self._largest, tolerance)


class _Sampled:
    """Checks random elements, and also wherever a result differs most from the last that passed.

    So a fault in one corner is found as long as two kernels do not share it.
    """

    def __init__(
        self,
        runtime: Runtime,
        problem: Problem,
        operand: Operand,
        inputs: dict[str, Any],
        rng: np.random.Generator,
    ) -> None:
        self._runtime, self._operand = runtime, operand
        self._reference_at = lambda indices: problem.reference_at(inputs, operand.name, indices)
        count = _SAMPLED_FLOPS * operand.size / max(problem._reference_cost, 1)
        random = rng.integers(0, operand.size, int(min(max(count, _FEWEST_SAMPLES), _MOST_SAMPLES)))
        self._indices = np.concatenate([[0, operand.size - 1], random, problem._probes(inputs, operand, rng)])
        self._values = self._reference_at(self._indices)
        self._witness: Any = None
        self._witness_tolerance = 0.0

    def judge(self, array: Any, tolerance: float) -> Verdict:
        # Against itself, an array differs only where it is not finite.
        _, index = self._runtime.largest_difference(array, array if self._witness is None else self._witness)
        self._indices = np.append(self._indices, index)
        self._values = np.append(self._values, self._reference_at(self._indices[-1:]))
        verdict = self._compare(array, tolerance)
        doubts = self._witness is not None and bool(
            self._compare(self._witness, self._witness_tolerance).fault
        )
        if doubts:
            self._witness = None
        if self._witness is None and not verdict.fault:
            self._witness, self._witness_tolerance = self._runtime.allocator(self._operand)(), tolerance
            self._runtime.copy(array, self._witness)
        return attrs.evolve(verdict, doubts_earlier=doubts)

    def _compare(self, array: Any, tolerance: float) -> Verdict:
        gaps = np.nan_to_num(
            np.abs(self._runtime.gather(array, self._indices) - self._values), nan=np.inf, posinf=np.inf
        )
        worst = int(gaps.argmax())
        largest = float(np.abs(self._values).max())
        return _verdict(self._operand, float(gaps[worst]), int(self._indices[worst]), largest, tolerance)
