"""Runs a graph's steps: straight through, or replayed over buffers of their own."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch

from miopen_py.commands.buffer import CommandBuffer
from miopen_py.commands.command import Command
from miopen_py.handle import Handle
from miopen_py.torch import devices
from miopen_py.torch.fusing import Glue, Layer, Step
from miopen_py.torch.graph import Graph, Value
from miopen_py.torch.lowering import output_shape
from miopen_py.torch.pooling import max_pool2d

# Folded weights and bias, by `Layer.origin`.
Weights = dict[Hashable, tuple[Any, Any]]


class Runner:
    """Allocates as it goes, so any number of threads may use it."""

    def __init__(self, handle: Handle, graph: Graph, steps: Sequence[Step], weights: Weights) -> None:
        self.handle, self.graph, self.steps = handle, graph, steps
        self.layers = [step for step in steps if isinstance(step, Layer)]
        self.solutions = {layer: handle._dispatcher.find(layer.problem) for layer in self.layers}
        self.weights = {layer: self._folded(layer, weights) for layer in self.layers}
        if (device := devices.device_of(handle)).type == "cuda" and not handle.target.runtime.capturing():
            torch.cuda.current_stream(device).synchronize()  # other streams may read the weights
        self.last_reader = {value: step for step in steps for value in step.reads}
        self.last_reader |= dict.fromkeys(graph.outputs)  # type: ignore[arg-type]
        # Set once the weights are prepared.
        self.bound: dict[Layer, Any] = {}

    def _folded(self, layer: Layer, weights: Weights) -> tuple[Any, Any]:
        if layer.origin not in weights:
            w, bias = (t if t is None else devices.array(self.handle, t) for t in layer.folded())
            weights[layer.origin] = w, bias
        return weights[layer.origin]

    def is_current(self) -> bool:
        """Whether the picks are still the handle's."""
        picks = (
            (self.handle._dispatcher.find(layer.problem), used) for layer, used in self.solutions.items()
        )
        return all((pick.solver, pick.config) == (used.solver, used.config) for pick, used in picks)

    def bind(self) -> None:
        self.bound = {layer: self.solutions[layer].bind(self.weights[layer][0]) for layer in self.layers}

    def call_of(
        self, layer: Layer, tensors: dict[Value, torch.Tensor]
    ) -> tuple[Any, list[Any], dict[str, Any]]:
        def operand(value: Value) -> Any:
            return devices.operand(self.handle, tensors[value], layer.problem.channels_last)

        (w, bias), keywords = self.weights[layer], {"out": operand(layer.result)}
        if bias is not None:
            keywords["bias"] = bias
        if layer.residual is not None:
            keywords["residual"] = operand(layer.residual)
        if (shape := tensors[layer.x].shape) != layer.x.shape:
            return self.handle._dispatcher.find(layer.problem_for(shape)), [operand(layer.x), w], keywords
        if (bound := self.bound.get(layer)) is not None:
            return bound, [operand(layer.x)], keywords
        return self.solutions[layer], [operand(layer.x), w], keywords

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The inputs may have other sizes if the graph serves any."""
        tensors = dict(zip(self.graph.inputs, inputs, strict=True))
        for step in self.steps:
            if isinstance(step, Glue):
                tensors |= _run_glue(self.handle, step, tensors)
            else:
                problem = step.problem_for((x := tensors[step.x]).shape)
                tensors[step.result] = devices.empty(output_shape(problem), x, problem.channels_last)
                command, operands, keywords = self.call_of(step, tensors)
                command(*operands, **keywords)
            for value in step.reads:
                if self.last_reader[value] is step:
                    tensors.pop(value, None)
        return [
            _as_traced(value, tensors.get(value, value.constant), copy=False) for value in self.graph.outputs
        ]


class Replayer:
    """Prepared weights, and a command buffer over memory that values share once they are dead."""

    def __init__(self, runner: Runner, capture: str | None, device: torch.device) -> None:
        self._runner, self._device, self._lock = runner, device, threading.Lock()
        self._last = any(layer.problem.channels_last for layer in runner.layers)
        self._tensors: dict[Value, torch.Tensor] = {}
        self._blocks: dict[Value, torch.Tensor] = {}
        self._free: list[torch.Tensor] = []
        self._stream: Any = None
        self.commands = CommandBuffer(runner.handle, capture, min_size=2)
        for value in runner.graph.inputs:
            self._place(value)
        for step in runner.steps:
            for value in step.writes:
                self._place(value)
            if isinstance(step, Glue):
                self.commands.add(Command(partial(_run_glue_into, runner.handle, step, self._tensors)))
            else:
                command, operands, keywords = runner.call_of(step, self._tensors)
                self.commands.add(command, *operands, **keywords)
            dead = [value for value in dict.fromkeys(step.reads) if runner.last_reader[value] is step]
            self._free += [self._blocks[value] for value in dead]

    def _place(self, value: Value) -> None:
        needed = value.shape.numel() * value.dtype.itemsize
        fitting = [index for index, block in enumerate(self._free) if len(block) >= needed]
        if fitting:
            block = self._free.pop(min(fitting, key=lambda index: len(self._free[index])))
        else:
            block = torch.empty(needed, dtype=torch.uint8, device=self._device)
        strides = devices.strides(value.shape, self._last and len(value.shape) > 2)
        self._blocks[value] = block
        self._tensors[value] = block[:needed].view(value.dtype).as_strided(value.shape, strides)

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """While another thread has the buffers, or the caller records a graph, the runner serves."""
        graph = self._runner.graph
        if self._runner.handle.target.runtime.capturing() or not self._lock.acquire(blocking=False):
            return self._runner(inputs)
        try:
            self._follow_stream()
            for value, tensor in zip(graph.inputs, inputs, strict=True):
                self._tensors[value].copy_(tensor)
            self.commands.run()
            return [_as_traced(v, self._tensors.get(v, v.constant), copy=True) for v in graph.outputs]
        finally:
            self._lock.release()

    def _follow_stream(self) -> None:
        """The last call's kernels may still be using the buffers on another stream."""
        if (
            self._device.type == "cuda"
            and (stream := torch.cuda.current_stream(self._device)) != self._stream
        ):
            if self._stream is not None:
                stream.wait_stream(self._stream)
                for block in self._blocks.values():
                    block.record_stream(stream)
            self._stream = stream


def _run_glue(handle: Handle, glue: Glue, tensors: dict[Value, torch.Tensor]) -> dict[Value, torch.Tensor]:
    local = {value: tensors[value] for value in glue.reads}
    for node in glue.nodes:
        node.run(local, partial(max_pool2d, handle, node.function) if node.kind == "max_pool2d" else None)
    return {value: local[value] for value in glue.writes}


def _run_glue_into(handle: Handle, glue: Glue, tensors: dict[Value, torch.Tensor]) -> None:
    # A cast that autocast has cached would be freed under a CUDA graph.
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        for value, result in _run_glue(handle, glue, tensors).items():
            tensors[value].copy_(result)
    finally:
        torch.set_autocast_cache_enabled(cached)


def _as_traced(value: Value, tensor: Any, copy: bool) -> torch.Tensor:
    """An output in the memory format that the model itself gives."""
    order = sorted(range(len(value.strides)), key=lambda axis: -value.strides[axis] or -math.inf)
    if not (copy or value.constant is not None) and tensor.permute(order).is_contiguous():
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
