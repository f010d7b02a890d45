"""The loop nest that the direct and Winograd convolutions share.

A task is one box of cells by one block of filters, summed over chunks of channels. Each algorithm
supplies three routines that take a `NestStep`: two put the input and the weights in the form it
multiplies, and the third multiplies them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from solvers.cpu.conv.tensors import Axes, Box, Span
from solvers.cpu.jit import records
from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routines
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Int
from solvers.cpu.micro.product import Upcoming

R = TypeVar("R")


class NestStep(NamedTuple):
    parameters: Pointer
    buffers: Pointer
    scratch: Pointer
    group: Int
    box: Box
    filters: Span
    channels: Span
    is_last_chunk: Int
    inputs: Pointer
    weights: Pointer
    has_shared_weights: Index
    upcoming: Upcoming  # this step's share of what the next block's weights are made from


def read_step(k: Builder, parameters: type[R]) -> tuple[NestStep, R]:
    """The arguments of an algorithm's routine, and that algorithm's own record."""
    step = k.arguments(NestStep)
    return step, records.read(step.parameters, parameters)


class Cut(NamedTuple):
    """A length, cut into `parts` of `size`; the last may be shorter."""

    length: int
    size: int
    parts: int

    @classmethod
    def of(cls, length: int, size: int) -> Cut:
        return cls(length, size, -(-length // size))

    def span(self, k: Builder, part: Index) -> Span:
        first = part * self.size
        return Span(first, k.min(self.size, self.length - first))


class Supply(NamedTuple):
    """Where the prepared pieces of one operand lie. An item is a box, or a block of filters.

    A shared supply holds every piece, made by an earlier stage. Otherwise each thread makes pieces
    as it needs them, and keeps an item's chunks for its next task unless they overwrite each other.
    """

    prepare: Routine
    is_shared: int
    slot: int  # of a shared supply's buffer
    start: int  # in bytes, like the strides
    item_stride: int
    chunk_stride: int
    is_kept: int
    items_per_group: int  # 0 where every group has the same ones
    # Of a shared piece's channels, for the tasks that make it.
    parts: Cut = Cut(1, 1, 1)
    part_bytes: int = 0

    def piece(self, k: Builder, task: records.Task, item: Index, chunk: Index) -> Pointer:
        memory = k.select(self.is_shared > 0, task.buffer(self.slot), task.scratch)
        return memory.plus_bytes(self.start + item * self.item_stride + chunk * self.chunk_stride)

    def prepare_part(self, k: Builder, step: NestStep, part: Int) -> None:
        first, shift = part * self.parts.size, part * self.part_bytes
        channels = Span(step.channels.first + first, k.min(self.parts.size, step.channels.length - first))
        with k.when(channels.length > 0):
            k.call(
                self.prepare,
                step._replace(
                    channels=channels,
                    inputs=step.inputs.plus_bytes(shift),
                    weights=step.weights.plus_bytes(shift),
                ),
            )


class Runs(NamedTuple):
    """Each block's weights as one run of memory. `block_bytes` is 0 where they are not, or are cached."""

    slot: int
    group_bytes: int
    block_bytes: int


def box_at(k: Builder, cuts: Sequence[Cut], number: Int) -> Box:
    """One of the boxes that a cut of each axis leaves."""
    spans = []
    for cut in reversed(cuts):
        number, part = divmod(number, cut.parts)
        spans.append(cut.span(k, part))
    return Box(*map(Axes.of, zip(*reversed(spans), strict=True)))


class Nest(NamedTuple):
    """A stage's parameters. The algorithm's own record follows it in memory."""

    n: Cut
    d: Cut
    h: Cut
    w: Cut
    filters: Cut
    channels: Cut
    boxes: int
    boxes_innermost: int  # successive tasks share their weights, rather than their input
    inputs: Supply
    weights: Supply
    runs: Runs
    multiply: Routine

    def decode(self, k: Builder, task: Int) -> tuple[Int, Int, Int]:
        """The group, box and block of a task."""
        group, rest = divmod(task, self.boxes * self.filters.parts)
        by_box = self.boxes_innermost > 0
        outer, inner = divmod(rest, k.select(by_box, k.int(self.boxes), self.filters.parts))
        return group, k.select(by_box, inner, outer), k.select(by_box, outer, inner)

    def step(self, k: Builder, task: records.Task, group: Int, box: Int, block: Int, chunk: Int) -> NestStep:
        own_parameters = task.parameters.cast("word") + len(list(records.leaves(self)))
        return NestStep(
            own_parameters,
            task.buffers,
            task.scratch,
            group,
            box_at(k, (self.n, self.d, self.h, self.w), box),
            self.filters.span(k, block),
            self.channels.span(k, chunk),
            k.select(chunk + 1 < self.channels.parts, k.int(0), 1),
            self.inputs.piece(k, task, group * self.inputs.items_per_group + box, chunk),
            self.weights.piece(k, task, group * self.weights.items_per_group + block, chunk),
            self.weights.is_shared,
            self._upcoming(k, task, group, box, block, chunk),
        )

    def _upcoming(
        self, k: Builder, task: records.Task, group: Int, box: Int, block: Int, chunk: Int
    ) -> Upcoming:
        runs, chunks, by_box = self.runs, self.channels.parts, self.boxes_innermost > 0
        share = runs.block_bytes // k.select(by_box, k.int(self.boxes * chunks), chunks)
        done = k.select(by_box, box * chunks + chunk, chunk)
        start = group * runs.group_bytes + (block + 1) * runs.block_bytes + done * share
        return Upcoming(task.buffer(runs.slot).plus_bytes(start), share)


def _run_task(k: Builder) -> None:
    task, nest = k.task(Nest)
    group, *items = nest.decode(k, task.number)
    last_group, *last_items = nest.decode(k, k.max(task.previous, 0))
    with k.loop(nest.channels.parts) as chunk:
        step = nest.step(k, task, group, items[0], items[1], chunk)
        for supply, item, last_item in zip((nest.inputs, nest.weights), items, last_items, strict=True):
            is_same = k.equal((group - last_group) * supply.items_per_group + item, last_item)
            is_ready = (supply.is_shared > 0) | (is_same & (supply.is_kept > 0) & (task.previous >= 0))
            with k.when(~is_ready):
                k.call(supply.prepare, step)
        k.call(nest.multiply, step)


def _share_inputs(k: Builder) -> None:
    task, nest = k.task(Nest)
    piece, part = divmod(task.number, nest.inputs.parts.parts)
    item, chunk = divmod(piece, nest.channels.parts)
    group, box = divmod(item, nest.boxes)
    nest.inputs.prepare_part(k, nest.step(k, task, group, box, k.int(0), chunk), part)


def _share_weights(k: Builder) -> None:
    task, nest = k.task(Nest)
    piece, part = divmod(task.number, nest.weights.parts.parts)
    item, chunk = divmod(piece, nest.channels.parts)
    group, block = divmod(item, nest.filters.parts)
    nest.weights.prepare_part(k, nest.step(k, task, group, k.int(0), block, chunk), part)


RUN_TASK, SHARE_INPUTS, SHARE_WEIGHTS = routines([_run_task, _share_inputs, _share_weights])
