"""Runs a graph's steps straight through, allocating as it goes."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from miopen_py.execution.solution import Solution
from miopen_py.handle import Handle
from miopen_py.torch import arrays, devices, fusing, layouts
from miopen_py.torch.ahead import compile_together
from miopen_py.torch.fusing import Glue, Layer
from miopen_py.torch.glue import GlueRunner, Tensors
from miopen_py.torch.graph import Graph, Value
from miopen_py.torch.lowering import output_shape
from miopen_py.torch.session import Account

# Folded filters and bias, by `Layer.origin`.
Folded = dict[Hashable, tuple[Any, Any]]


class Schedule:
    """A graph's steps on one handle: their solutions, and which step is the last to read each value."""

    def __init__(self, handle: Handle, graph: Graph) -> None:
        self.handle, self.graph, self.steps = handle, graph, fusing.steps_of(graph)
        self.layers = [step for step in self.steps if isinstance(step, Layer)]
        self.glue = {step: GlueRunner(handle, step) for step in self.steps if isinstance(step, Glue)}
        self.accounts = {layer.weight.name: Account(handle, layer.problem) for layer in self.layers}
        self.last_reader = {value: step for step in self.steps for value in step.reads}
        for value in graph.outputs:
            self.last_reader.pop(value, None)
        self.solutions: dict[Layer, Solution] = {}
        self._picked_at: Hashable = None

    def pick(self) -> bool:
        """Looks the layers up, if the handle's picks may have changed. True if any has."""
        dispatcher = self.handle.engine.dispatcher
        # The mode "normal" would measure at every look-up.
        if (state := dispatcher.state()) == self._picked_at or (
            self.solutions and self.handle.mode == "normal"
        ):
            return False
        before, self.solutions = (
            self.solutions,
            {layer: dispatcher.find(layer.problem) for layer in self.layers},
        )
        self._picked_at = state
        compile_together(self.handle, self.solutions.values())
        return _chosen(before) != _chosen(self.solutions)

    def outputs(self, tensors: Tensors, copy: bool) -> list[torch.Tensor]:
        """In the memory formats that the model itself gives."""
        results: list[torch.Tensor] = []
        for value in self.graph.outputs:
            tensor = tensors.get(value, value.constant)
            # What copies in the model's layout may be a view in ours.
            must_copy = copy or any(torch._C._is_alias_of(tensor, other) for other in results)
            results.append(self._as_traced(value, tensor, must_copy))
        return results

    def _as_traced(self, value: Value, tensor: Any, copy: bool) -> torch.Tensor:
        strides = value.strides_at(tensor.shape)
        if not (copy or value.constant is not None) and tensor.permute(value.axis_order).is_contiguous():
            return tensor if tensor.stride() == strides else tensor.as_strided(tensor.shape, strides)
        out = tensor.new_empty_strided(tensor.shape, strides)
        return arrays.copy(self.handle, tensor, out) if value.constant is None else out.copy_(tensor)


def _chosen(solutions: dict[Layer, Solution]) -> list[tuple[str, Any]]:
    return [(solution.solver, solution.config) for solution in solutions.values()]


class _Call(NamedTuple):
    command: Any
    filters: tuple[Any, ...]  # none if the command is bound to them
    bias: Any


class Runner:
    """Any number of threads may use it."""

    def __init__(self, schedule: Schedule, calls: dict[Layer, _Call]) -> None:
        self.schedule, self._calls = schedule, calls
        handle = schedule.handle
        if (device := devices.device_of(handle)).type == "cuda" and not handle.target.runtime.capturing():
            torch.cuda.current_stream(device).synchronize()  # other streams may read the weights

    @classmethod
    def on_folded(cls, schedule: Schedule, folded: Folded) -> Runner:
        """It also takes inputs of other sizes, if the graph does. `folded` gains what it lacks."""
        calls = {}
        for layer, solution in schedule.solutions.items():
            if layer.origin not in folded:
                folded[layer.origin] = _fold(schedule.handle, layer)
            w, bias = folded[layer.origin]
            calls[layer] = _Call(solution, (w,), bias)
        return cls(schedule, calls)

    @classmethod
    def on_prepared(cls, schedule: Schedule, folded: Folded) -> Runner:
        """Filters that `folded` lacks are folded one at a time, and not kept."""
        bound: dict[Hashable, _Call] = {}  # a loop may run one layer many times
        for layer, solution in schedule.solutions.items():
            if (layer.origin, layer.problem) not in bound:
                w, bias = folded.get(layer.origin) or _fold(schedule.handle, layer)
                bound[layer.origin, layer.problem] = _Call(solution.bind(w), (), bias)
        return cls(schedule, {layer: bound[layer.origin, layer.problem] for layer in schedule.layers})

    def call_of(self, layer: Layer, tensors: Tensors) -> tuple[Any, list[Any], dict[str, Any]]:
        """The command, operands and keywords of a layer at the traced size."""

        def operand(value: Value) -> Any:
            return arrays.operand(self.schedule.handle, tensors[value], layer.problem.channels_last)

        (command, filters, bias), keywords = self._calls[layer], {"out": operand(layer.result)}
        if bias is not None:
            keywords["bias"] = bias
        if layer.residual is not None:
            keywords["residual"] = operand(layer.residual)
        return command, [operand(layer.x), *filters], keywords

    def __call__(
        self, inputs: Sequence[torch.Tensor], resized: dict[str, Account] | None = None
    ) -> list[torch.Tensor]:
        """`resized` receives the accounts of the layers that ran at another size than the traced one."""
        schedule = self.schedule
        tensors = dict(zip(schedule.graph.inputs, inputs, strict=True))
        for step in schedule.steps:
            if isinstance(step, Glue):
                tensors |= schedule.glue[step](tensors, resized is not None)
            else:
                self._run_layer(step, tensors, resized)
            for value in step.reads:
                if schedule.last_reader.get(value) is step:
                    tensors.pop(value, None)
        return schedule.outputs(tensors, copy=False)

    def _run_layer(self, layer: Layer, tensors: Tensors, resized: dict[str, Account] | None) -> None:
        x, handle = tensors[layer.x], self.schedule.handle
        problem = layer.problem_for(x.shape)
        tensors[layer.result] = layouts.empty(output_shape(problem), x, problem.channels_last)
        command, operands, keywords = self.call_of(layer, tensors)
        if resized is not None and problem is not layer.problem:
            layer.result.check_stands_for(tensors[layer.result])
            command, resized[layer.weight.name] = (
                handle.engine.dispatcher.find(problem),
                Account(handle, problem),
            )
        command(*operands, **keywords)


def _fold(handle: Handle, layer: Layer) -> tuple[Any, Any]:
    w, bias = layer.folded()
    return arrays.array(handle, w), None if bias is None else arrays.array(handle, bias)
