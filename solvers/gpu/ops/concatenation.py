"""Concatenation: each lane of the result looks for the input that holds its column."""

import itertools
import math
from collections.abc import Iterator, Sequence

import miopen_py as mi
from miopen_py.internal import ConcatProblem
from solvers.gpu.device.launch import Launch, Pointer
from solvers.gpu.device.program import Program
from solvers.gpu.ops.arguments import Indexing, full_vector, lane_launch, rows_of
from solvers.gpu.ops.base import OperationSolver
from solvers.gpu.ops.kernels.copies import Part, concatenate

_PART_COUNTS = (2, 8, 16)  # a launch repeats its last input up to one of these, so that few kernels serve all


class GpuConcat(OperationSolver):
    problem_type = ConcatProblem

    def work(self, problem: ConcatProblem) -> tuple[int, int]:
        return problem.traffic, len(list(_batches(problem)))

    def program(self, ctx: mi.Context, problem: ConcatProblem, config: mi.Config) -> Program:
        return Program(launches=tuple(_launch(problem, numbers, config) for numbers in _batches(problem)))


def _batches(problem: ConcatProblem) -> Iterator[Sequence[int]]:
    """Numbers of neighbouring inputs that have one type."""
    for _, run in itertools.groupby(range(len(problem.inputs)), lambda number: problem.inputs[number].dtype):
        while numbers := tuple(itertools.islice(run, _PART_COUNTS[-1])):
            yield numbers


def _launch(problem: ConcatProblem, numbers: Sequence[int], config: mi.Config) -> Launch:
    indexing, views = Indexing.of(problem), [problem.inputs[number] for number in numbers]
    *starts, width = itertools.accumulate((problem.widths[number] for number in numbers), initial=0)
    # Each tensor's name, type, offset, pitch and first column, with the result last.
    tensors = [
        (f"x{number}", view.dtype, view.offset - start, view.strides[0] * (problem.rows > 1), start)
        for number, view, start in zip(numbers, views, starts, strict=True)
    ]
    tensors.append(("y", problem.dtype, sum(problem.widths[: numbers[0]]), problem.y_shape[1], 0))
    widest = full_vector(views[0].dtype, problem.dtype)
    vector = math.gcd(widest, width, *(number for tensor in tensors for number in tensor[2:]))
    *parts, result = (
        Part(Pointer(name, 0, dtype), *(indexing.integer(number, vector) for number in placement))
        for name, dtype, *placement in tensors
    )
    parts += parts[-1:] * next(count - len(parts) for count in _PART_COUNTS if count >= len(parts))
    lanes = indexing.lanes((problem.rows, width // vector), rows_of(vector, config), vector)
    return lane_launch(concatenate, lanes, parts=tuple(parts), result=result)
