"""Replays a graph's steps as a command buffer, over one arena that values share once they are dead."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from miopen_py.api import CommandBuffer
from miopen_py.contracts.problem import Operand
from miopen_py.torch import arrays, layouts
from miopen_py.torch.fusing import Glue
from miopen_py.torch.graph import Value
from miopen_py.torch.running import Runner, Schedule

_ALIGNMENT = 512  # as PyTorch's allocator has it on a GPU


class Replayer:
    def __init__(self, runner: Runner, capture: str | None) -> None:
        self.runner, self._lock = runner, threading.Lock()
        schedule = runner.schedule
        self._schedule, self._runtime = schedule, schedule.handle.target.runtime
        self._stream: Any = None
        offsets, size = placed(schedule)
        # NumPy, unlike PyTorch, asks for huge pages.
        arena = self._runtime.allocator(Operand("arena", (max(size, 1),), "int8", "write"))()
        self._arena = arena if isinstance(arena, torch.Tensor) else torch.from_numpy(arena)
        orders = _orders(schedule)
        self._tensors = {value: self._view(value, start, orders[value]) for value, start in offsets.items()}
        self.commands = CommandBuffer(schedule.handle, capture, min_size=2)
        for step in schedule.steps:
            if isinstance(step, Glue):
                self.commands.add(schedule.glue[step].command(self._tensors))
            else:
                command, operands, keywords = runner.call_of(step, self._tensors)
                self.commands.add(command, *operands, **keywords)

    def _view(self, value: Value, start: int, order: list[int]) -> torch.Tensor:
        block = self._arena[start : start + value.nbytes].view(value.dtype)
        return block.as_strided(value.shape, layouts.strides_in(value.shape, order))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """While another thread has the buffers, or the caller records a graph, the runner serves."""
        if self._runtime.capturing() or not self._lock.acquire(blocking=False):
            return self.runner(inputs)
        try:
            if self._arena.is_cuda:
                self._follow_stream()
            for value, tensor in zip(self._schedule.graph.inputs, inputs, strict=True):
                arrays.copy(self._schedule.handle, tensor, self._tensors[value])
            self.commands.run()
            return self._schedule.outputs(self._tensors, copy=True)
        finally:
            self._lock.release()

    def _follow_stream(self) -> None:
        """The last call's kernels may still be using the buffers on another stream."""
        if (stream := torch.cuda.current_stream(self._arena.device)) != self._stream:
            if self._stream is not None:
                stream.wait_stream(self._stream)
                self._arena.record_stream(stream)
            self._stream = stream


def _orders(schedule: Schedule) -> dict[Value, list[int]]:
    """A layer's operands lie as it needs them, and other values as the model itself has them."""
    values = [*schedule.graph.inputs, *(value for step in schedule.steps for value in step.writes)]
    orders = {value: value.axis_order for value in values}
    is_last = any(layer.problem.channels_last for layer in schedule.layers)
    for step in schedule.steps:
        for value in step.reads if isinstance(step, Glue) else (*step.reads, *step.writes):
            # Glue mostly mixes the images that it reads with a layer's.
            if not isinstance(step, Glue) or (len(value.shape) > 3 and orders[value][1] == 1):
                orders[value] = layouts.axis_order(len(value.shape), is_last)
    return orders


def placed(schedule: Schedule) -> tuple[dict[Value, int], int]:
    """Each value's offset, and the arena's size. The largest go first, each as low as it fits."""
    position = {step: index for index, step in enumerate(schedule.steps)}
    born = dict.fromkeys(schedule.graph.inputs, -1)
    born |= {value: position[step] for step in schedule.steps for value in step.writes}
    dies = {value: position[step] for value, step in schedule.last_reader.items()}
    dies |= dict.fromkeys(schedule.graph.outputs, len(position))
    # The ranges of bytes that are in use during each step.
    taken: dict[int, list[tuple[int, int]]] = {index: [] for index in range(-1, len(position) + 1)}
    offsets, size = {}, 0
    for value in sorted(born, key=lambda value: -value.nbytes):
        life = range(born[value], dies.get(value, born[value]) + 1)
        start, needed = 0, value.nbytes + -value.nbytes % _ALIGNMENT
        for first, end in sorted({used for index in life for used in taken[index]}):
            if start + needed <= first:
                break
            start = max(start, end)
        for index in life:
            taken[index].append((start, start + needed))
        offsets[value], size = start, max(size, start + needed)
    return offsets, size
