"""Cutting a layer into tasks that fit the caches, and turning the cut into a plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import miopen_py as mi
from solvers.cpu.conv.layer import Cells, Layer
from solvers.cpu.jit import program
from solvers.cpu.jit.elements import ITEMSIZE
from solvers.cpu.jit.kernel import Routine
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.kernels import blocked
from solvers.cpu.kernels.blocked import Cut, Nest, Runs, Supply
from solvers.cpu.kernels.tensors import Axes
from solvers.cpu.runtime import aligned_empty

LINE = 16  # elements of scratch in a cache line
LARGEST_PIECE_BYTES = 8 << 20
SHARINGS = ("weights", "input", "none")

_TOTAL_SCRATCH_BYTES = 24 << 20
_LEAST_SCRATCH_BYTES = 1 << 20
_WORTH_A_THREAD_CYCLES = 25_000
_SHORTEST_TASK_CYCLES = 50_000
_TASKS_PER_THREAD = 16
_BOX_OVERHEAD = 2  # in cells
_ROW_PREFERENCE = 32  # how much longer than high a box should be, since rows are what is contiguous


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, unit: int) -> int:
    return value + -value % unit


def even_size(length: int, largest: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of whole units that are at most `largest`, or one unit."""
    if largest >= length + -length % unit:
        return length
    units = ceil_div(length, unit)
    return min(ceil_div(units, ceil_div(units, max(largest // unit, 1))) * unit, length)


def odd_lines(elements: int) -> int:
    """A stride of an odd number of cache lines, which spreads rows over all of a cache's sets."""
    return (ceil_div(elements, LINE) | 1) * LINE


def pitch(channels: int, lanes: int) -> int:
    """The stride between pixels in scratch."""
    return round_up(channels, lanes) if channels <= 4 * LINE else odd_lines(channels)


def dense_strides(extent: Sequence[int], pixel: int) -> tuple[Axes, int]:
    """The strides of a block in scratch, and its size in bytes with a vector to spare."""
    n, d, h, w = extent
    row = w * pixel
    if row % 256 == 0:
        row += LINE
    return Axes(d * h * row, h * row, row, pixel), 4 * (round_up(n * d * h * row, LINE) + LINE)


def scratch_room(ctx: mi.Context) -> int:
    """The bytes of scratch that each thread should keep to."""
    return max(_TOTAL_SCRATCH_BYTES // ctx.threads, _LEAST_SCRATCH_BYTES)


def useful_threads(ctx: mi.Context, cycles: float) -> int:
    return max(min(ctx.threads, int(cycles / _WORTH_A_THREAD_CYCLES)), 1)


def wanted_tasks(threads: int, cycles: float) -> int:
    """Enough to even out the threads' loads, without making the tasks trivial."""
    if threads == 1:
        return 1
    return threads * max(min(_TASKS_PER_THREAD, int(cycles / threads / _SHORTEST_TASK_CYCLES)), 1)


def box_of(cells: Sequence[Cells], target: int) -> Axes:
    """About `target` cells, in a shape that reads little of its neighbours' input."""
    overlaps = [max(cut.span / cut.in_advance - 1, 0) for cut in cells]
    overlaps[-1] = max(overlaps[-1], 0.25) * _ROW_PREFERENCE
    inner, sides = math.prod([cut.number for cut in cells]), []
    for index, cut in enumerate(cells):
        inner //= cut.number
        side = target // inner
        if overlaps[index] and side < cut.number:
            shares = [overlap for overlap in overlaps[index:] if overlap]
            side = max(side, round(overlaps[index] * (target / math.prod(shares)) ** (1 / len(shares))))
        sides.append(even_size(cut.number, min(side, target)) if side > 1 else 1)
        target = target // sides[-1] or 1
    return Axes(*sides)


def balanced_box(cells: Sequence[Cells], target: int, tasks_per_box: int, threads: int) -> Axes:
    """Somewhat smaller than `target`, if fewer threads then stand idle during the last tasks."""

    def elapsed(box: Axes) -> int:
        return ceil_div(count_boxes(cells, box) * tasks_per_box, threads) * (math.prod(box) + _BOX_OVERHEAD)

    box = box_of(cells, target)
    if threads == 1 or count_boxes(cells, box) * tasks_per_box > _TASKS_PER_THREAD * threads:
        return box
    return min([box, *(box_of(cells, ceil_div(target * eighths, 8)) for eighths in (7, 6, 5))], key=elapsed)


def count_boxes(cells: Sequence[Cells], box: Axes) -> int:
    return math.prod([-(-cut.number // side) for cut, side in zip(cells, box, strict=True)])


class Blocking(NamedTuple):
    """A layer's cut. A piece is one chunk of a box's input, or of a block's weights, as multiplied."""

    layer: Layer
    cells: tuple[Cells, ...]
    box: Axes
    block: int
    chunk: int
    shared: str  # the operand that is prepared once, in the workspace: "input", "weights" or "none"
    input_piece_bytes: int
    weights_piece_bytes: int
    threads: int

    @property
    def boxes(self) -> int:
        return count_boxes(self.cells, self.box)

    @property
    def blocks(self) -> int:
        return ceil_div(self.layer.filters, self.block)

    @property
    def chunks(self) -> int:
        return ceil_div(self.layer.channels, self.chunk)

    def pieces(self, operand: str) -> int:
        if operand == "weights":
            return self.layer.groups * self.blocks * self.chunks
        return (1 if self.layer.is_exchanged else self.layer.groups) * self.boxes * self.chunks

    def piece_bytes(self, operand: str) -> int:
        return self.weights_piece_bytes if operand == "weights" else self.input_piece_bytes

    def total_bytes(self, operand: str) -> int:
        return self.pieces(operand) * self.piece_bytes(operand)

    @property
    def workspace_bytes(self) -> int:
        return 0 if self.shared == "none" else self.total_bytes(self.shared)


class Algorithm(NamedTuple):
    """The routines that `kernels.blocked` calls, their record, and the size of their own scratch."""

    prepare_input: Routine
    prepare_weights: Routine
    multiply: Routine
    parameters: Any
    scratch_bytes: int


def blocked_plan(ctx: mi.Context, blocking: Blocking, algorithm: Algorithm, prepares: bool = True) -> mi.Plan:
    """`prepares` says whether `bind` gains by keeping the weights as they are multiplied."""
    workspace = {} if blocking.shared == "none" else {blocking.shared: program.WORKSPACE}
    run = _program(ctx, blocking, algorithm, workspace, fills=list(workspace))
    constant = "input" if blocking.layer.is_exchanged else "weights"
    prepared_bytes = blocking.total_bytes(constant)
    if not (prepares and prepared_bytes):
        return mi.Plan(run, run.kernels, launches=run.launches)
    others = [operand for operand in workspace if operand != constant]
    run_prepared = _program(ctx, blocking, algorithm, {**workspace, constant: program.SECOND}, fills=others)
    fill = _program(ctx, blocking, algorithm, {constant: program.OUT}, fills=[constant], multiplies=False)
    prepare = preparer(fill, prepared_bytes)
    return mi.Plan(run, run.kernels, prepare, run_prepared, run.launches, run_prepared.launches)


def blocked_program(ctx: mi.Context, blocking: Blocking, algorithm: Algorithm, shared_at: int) -> Program:
    """For operands that are never constant. The shared one starts `shared_at` bytes into the workspace."""
    workspace = {} if blocking.shared == "none" else {blocking.shared: program.WORKSPACE}
    return _program(ctx, blocking, algorithm, workspace, fills=list(workspace), shared_at=shared_at)


def unshared_program(ctx: mi.Context, blocking: Blocking, algorithm: Algorithm) -> Program:
    """One that leaves the workspace to its caller."""
    return _program(ctx, blocking, algorithm, {}, fills=[])


def preparer(fill: Program, nbytes: int) -> Callable[[np.ndarray], np.ndarray]:
    """`Plan.prepare`, from a program that reads its second operand and writes `nbytes` of output."""

    def prepare(w: np.ndarray) -> np.ndarray:
        prepared = aligned_empty((nbytes,), np.dtype(np.uint8))
        fill(w, w, prepared, prepared)
        return prepared

    return prepare


def _program(
    ctx: mi.Context,
    blocking: Blocking,
    algorithm: Algorithm,
    shared_slots: dict[str, int],
    fills: list[str],
    multiplies: bool = True,
    shared_at: int = 0,
) -> Program:
    layer, boxes, blocks = blocking.layer, blocking.boxes, blocking.blocks
    boxes_innermost = _keeps_weights(blocking, shared_slots)
    scratch = round_up(algorithm.scratch_bytes, 4 * LINE)
    room = scratch_room(ctx)
    supplies = []
    for operand, prepare, items, is_outer in (
        ("input", algorithm.prepare_input, boxes, not boxes_innermost),
        ("weights", algorithm.prepare_weights, blocks, boxes_innermost),
    ):
        piece, slot = blocking.piece_bytes(operand), shared_slots.get(operand)
        item = piece * blocking.chunks
        per_group = 0 if operand == "input" and layer.is_exchanged else items
        if slot is not None:
            supplies.append(Supply(prepare, True, slot, shared_at, item, piece, True, per_group))
            continue
        is_reused = (is_outer or items == 1) and blocking.pieces(operand) < _tasks(blocking) * blocking.chunks
        is_kept = blocking.chunks == 1 or (is_reused and scratch + item <= room)
        supplies.append(Supply(prepare, False, 0, scratch, 0, piece * is_kept, is_kept, per_group))
        scratch += item if is_kept else piece
    cuts = [Cut.of(cut.number, side) for cut, side in zip(blocking.cells, blocking.box, strict=True)]
    cuts += [Cut.of(layer.filters, blocking.block), Cut.of(layer.channels, blocking.chunk)]
    nest = Nest._make(
        [*cuts, boxes, boxes_innermost, *supplies, _runs(blocking, supplies[1]), algorithm.multiply]
    )
    parameters = (nest, algorithm.parameters)
    sharing = {"input": blocked.SHARE_INPUTS, "weights": blocked.SHARE_WEIGHTS}
    stages = [Stage(sharing[operand], parameters, blocking.pieces(operand)) for operand in fills]
    if multiplies:
        stages.append(Stage(blocked.RUN_TASK, parameters, _tasks(blocking)))
    return Program(ctx.target.runtime, stages, scratch, parallel=blocking.threads > 1)


def _runs(blocking: Blocking, supply: Supply) -> Runs:
    layer, w = blocking.layer, blocking.layer.weights
    if blocking.blocks * layer.groups == 1:
        return Runs(w.slot, 0, 0)
    if supply.is_shared:
        return Runs(supply.slot, blocking.blocks * supply.item_stride, supply.item_stride)
    itemsize = ITEMSIZE[layer.dtype]
    return Runs(
        w.slot, w.group * itemsize, blocking.block * w.filter * itemsize if w.filter > w.channel else 0
    )


def _tasks(blocking: Blocking) -> int:
    return blocking.layer.groups * blocking.boxes * blocking.blocks


def _keeps_weights(blocking: Blocking, shared_slots: dict[str, int]) -> bool:
    """Whether successive tasks should share a block of weights, rather than a box of input."""
    input_is_free = "input" in shared_slots or not blocking.input_piece_bytes
    if input_is_free != ("weights" in shared_slots):
        return input_is_free
    if input_is_free:
        # Nothing is prepared twice, so let the larger operand pass through the caches only once.
        pixels = math.prod(axis.in_size for axis in blocking.layer.axes)
        input_bytes = (
            blocking.total_bytes("input") or 4 * pixels * blocking.layer.channels * blocking.layer.groups
        )
        return blocking.total_bytes("weights") > input_bytes
    redone_input = blocking.total_bytes("input") * (blocking.blocks if blocking.boxes > 1 else 1)
    redone_weights = blocking.total_bytes("weights") * (blocking.boxes if blocking.blocks > 1 else 1)
    return redone_input + blocking.total_bytes("weights") <= redone_weights + blocking.total_bytes("input")
