"""The two kinds of work that a lowered graph does, and the memory that they do it in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from miopen_py.contracts.problem import Problem
from miopen_py.execution.solution import BoundSolution, Solution
from miopen_py.graph.arrays import Array, Buffer, Shape
from miopen_py.graph.framework import Framework
from miopen_py.graph.operations import Convolution, Opaque, Unfit
from miopen_py.graph.weights import Weights
from miopen_py.handle import Handle
from miopen_py.problems.conv.problem import ConvProblem


def pick(handle: Handle, problem: Problem) -> Solution:
    """For the work between convolutions, which no mode measures, nor refuses for being untuned."""
    dispatcher = handle.engine.dispatcher
    return dispatcher.find(problem) if handle.mode == "fast" else dispatcher.find_unmeasured(problem)


class Slot(NamedTuple):
    """A dense operand."""

    buffer: Buffer
    offset: int
    shape: Shape


class Memory(dict[Buffer, Any]):
    """The flat tensors of one call. Those that are not `fixed` or constant are allocated at first use."""

    __slots__ = ("fixed", "framework", "views")

    def __init__(self, framework: Framework, fixed: Mapping[Buffer, Any], views: dict[Array, Any]) -> None:
        self.framework, self.fixed, self.views = framework, fixed, views

    def __missing__(self, buffer: Buffer) -> Any:
        flat = self.fixed.get(buffer, buffer.constant)
        return (
            self.setdefault(buffer, self.framework.empty(buffer.size, buffer.dtype)) if flat is None else flat
        )

    def operand(self, slot: Slot) -> Any:
        return self.framework.operand(self[slot.buffer], slot.offset, slot.shape)

    def tensor(self, array: Array) -> Any:
        if (tensor := self.views.get(array)) is None:
            tensor = self.framework.tensor(self[array.buffer], array)
            if array.buffer in self.fixed:
                self.views[array] = tensor
        return tensor

    def put(self, array: Array, tensor: Any) -> None:
        """A tensor with this geometry stays where it is, unless its buffer has a place."""
        framework, buffer = self.framework, array.buffer
        if tensor.stride() != array.strides:
            framework.copy(tensor, self.tensor(array))
        elif buffer in self.fixed:
            framework.copy(framework.flat(tensor, buffer.size), self.fixed[buffer])
        else:
            self[buffer] = framework.flat(tensor, buffer.size)


@attrs.define(eq=False, kw_only=True)
class Solve:
    """A problem, run by a solver. `convolution` brings its filters, if it is one."""

    handle: Handle
    problem: Problem
    operands: Sequence[Slot]
    keywords: Mapping[str, Slot]
    convolution: Convolution | None = None
    members: Mapping[str, ConvProblem]  # the convolutions that a chain runs, by their names
    weights: Weights
    solution: Solution = attrs.field(init=False)
    bound: BoundSolution | None = None
    frees: list[Buffer] = attrs.Factory(list)

    @property
    def buffers(self) -> list[Buffer]:
        return [slot.buffer for slot in (*self.operands, *self.keywords.values())]

    @property
    def name(self) -> str:
        return self.convolution.name if self.convolution else " + ".join(self.members) or self.problem.label()

    def pick(self) -> Solution:
        is_layer = self.convolution is not None and not self.convolution.linear
        return (
            self.handle.engine.dispatcher.find(self.problem) if is_layer else pick(self.handle, self.problem)
        )

    def filters(self) -> Any:
        assert self.convolution is not None
        return self.weights.folded(self.convolution.filters, self.solution.problem)  # type: ignore[arg-type]

    def command(self, memory: Memory) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        operands = [memory.operand(slot) for slot in self.operands]
        if (bound := self.bound) is None and self.convolution is not None:
            operands.append(self.filters())
        keywords = {name: memory.operand(slot) for name, slot in self.keywords.items()}
        return bound or self.solution, tuple(operands), keywords

    def run(self, memory: Memory) -> None:
        command, operands, keywords = self.command(memory)
        command(*operands, **keywords)
        for buffer in self.frees:
            memory.pop(buffer, None)


@attrs.define(eq=False)
class Call:
    """An opaque operation, run by the framework. An operand that is no `Array` is a constant tensor."""

    operation: Opaque
    operands: Sequence[Any]
    results: Sequence[Array] = ()
    frees: list[Buffer] = attrs.Factory(list)

    @property
    def buffers(self) -> list[Buffer]:
        return [array.buffer for array in (*self.operands, *self.results) if type(array) is Array]

    def evaluate(self, memory: Memory) -> list[Any]:
        given = [memory.tensor(operand) if type(operand) is Array else operand for operand in self.operands]
        framework = memory.framework
        # What copies in the model's layout may be a view in ours, of memory that is about to be reused.
        return [
            framework.clone(result) if any(framework.shares_memory(result, t) for t in given) else result
            for result in self.operation.function(*given)
        ]

    def run(self, memory: Memory) -> None:
        tensors = self.evaluate(memory)
        if [tensor.shape for tensor in tensors] != [array.shape for array in self.results]:
            raise Unfit(f"the size of what {self.operation.name} gives depends on a tensor's contents")
        for array, tensor in zip(self.results, tensors, strict=True):
            memory.put(array, tensor)
        for buffer in self.frees:
            memory.pop(buffer, None)


Work = Solve | Call
