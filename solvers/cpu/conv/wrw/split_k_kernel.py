"""What all backward-weights kernels share: a sum over the pixels that is split into slices.

They run in the nest of `conv.nest_kernel`, with its roles changed: its box is a run of channels,
its chunks are the boxes of pixels in one slice, and its groups are each slice's groups in turn.
With several slices, each writes a whole fp32 gradient to the workspace, and `add_slices_routine`
adds those in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from solvers.cpu.conv.nest_kernel import Cut, NestStep, box_at
from solvers.cpu.conv.tensors import Box, Span
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Variable
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.values import Int, Vec
from solvers.cpu.micro import ragged


class Part(NamedTuple):
    """What one step adds to its sums."""

    group: Int
    pixels: Box
    channels: Span


class Slices(NamedTuple):
    n: Cut
    d: Cut
    h: Cut
    w: Cut
    boxes: Cut  # into slices
    groups: int

    @contextmanager
    def part(self, k: Builder, step: NestStep) -> Iterator[Part]:
        """Skips the steps that lie past the end of the last slice."""
        slice, group = divmod(step.group, self.groups)
        number = slice * self.boxes.size + step.channels.first
        with k.when(number < self.boxes.length):
            pixels = box_at(k, (self.n, self.d, self.h, self.w), number)
            yield Part(group, pixels, Span(step.box.first.w, step.box.cells.w))


class Partials(NamedTuple):
    slices: int
    elements: Cut  # of one gradient, into tasks


def add_slices_routine(dtype: str) -> Routine:
    return routine(_add_slices, dtype)


def _add_slices(k: Builder, dtype: str) -> None:
    task, p = k.task(Partials)
    span = p.elements.span(k, task.number)
    partials = task.buffer(program.WORKSPACE) + span.first
    result = task.buffer(program.OUT, dtype) + span.first
    left = k.int(span.length) % k.lanes

    def total_at(element: Int, lanes: Int | None) -> Vec:
        total = Variable(k.zero())
        with k.loop(p.slices) as slice:
            place = partials + (slice * p.elements.length + element)
            total.value += ragged.load(place, lanes)
        return total.value

    whole = span.length - left
    with k.loop(whole, step=k.lanes) as element:
        result[element] = total_at(element, None)
    with k.when(left > 0):
        (result + whole).store_first(total_at(whole, left), left)
