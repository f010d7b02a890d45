"""Turning a cut layer into programs of the loop nest in `conv.nest_kernel`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import miopen_py as mi
from miopen_py.internal import lasting_bytes
from solvers.cpu.conv import nest_kernel
from solvers.cpu.conv.blocking import Blocking
from solvers.cpu.conv.nest_kernel import Cut, Nest, Runs, Supply
from solvers.cpu.jit import program
from solvers.cpu.jit.elements import ITEMSIZE
from solvers.cpu.jit.kernel import Routine
from solvers.cpu.jit.program import Program, Stage
from solvers.cpu.micro.epilogue import slots_of
from solvers.cpu.sizing import LINE, ceil_div, even_size, round_up, scratch_room


class Algorithm(NamedTuple):
    """The routines that `conv.nest_kernel` calls, their record, and the size of their own scratch."""

    prepare_input: Routine
    prepare_weights: Routine
    multiply: Routine
    parameters: Any
    scratch_bytes: int
    # From one word of channels to the next in a piece, where parts of a piece can be prepared alone.
    input_word_bytes: int = 0
    weights_word_bytes: int = 0


def blocked_plan(ctx: mi.Context, blocking: Blocking, algorithm: Algorithm, prepares: bool = True) -> mi.Plan:
    """`prepares` says whether `bind` gains by keeping the weights as they are multiplied."""
    workspace = {} if blocking.shared == "none" else {blocking.shared: program.WORKSPACE}
    run = _program(ctx, blocking, algorithm, workspace, fills=list(workspace))
    constant = "input" if blocking.layer.is_exchanged else "weights"
    prepared_bytes = blocking.total_bytes(constant)
    if not (prepares and prepared_bytes):
        return mi.Plan(run, run.kernels, launches=run.launches)
    others = [operand for operand in workspace if operand != constant]
    deferred = functools.partial(program.Deferred, _program, ctx, blocking, algorithm)
    run_prepared = deferred({**workspace, constant: program.SECOND}, fills=others)
    fill = deferred({constant: program.OUT}, fills=[constant], multiplies=False)
    prepare = preparer(fill, prepared_bytes)
    return mi.Plan(
        run,
        run.kernels,
        prepare,
        run_prepared,
        run.launches,
        run_prepared.launches,
        prepared_bytes=prepared_bytes,
    )


def blocked_program(ctx: mi.Context, blocking: Blocking, algorithm: Algorithm, shared_at: int) -> Program:
    """For operands that are never constant. The shared one starts `shared_at` bytes into the workspace."""
    workspace = {} if blocking.shared == "none" else {blocking.shared: program.WORKSPACE}
    return _program(ctx, blocking, algorithm, workspace, fills=list(workspace), shared_at=shared_at)


def unshared_program(ctx: mi.Context, blocking: Blocking, algorithm: Algorithm) -> Program:
    """One that leaves the workspace to its caller."""
    return _program(ctx, blocking, algorithm, {}, fills=[])


def preparer(fill: Callable[..., None], nbytes: int) -> Callable[[np.ndarray], np.ndarray]:
    """`Plan.prepare`, from a program that reads its second operand and writes `nbytes` of output."""

    def prepare(w: np.ndarray) -> np.ndarray:
        prepared = lasting_bytes(nbytes)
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
    for operand, prepare, word_bytes, items, is_outer in (
        ("input", algorithm.prepare_input, algorithm.input_word_bytes, boxes, not boxes_innermost),
        ("weights", algorithm.prepare_weights, algorithm.weights_word_bytes, blocks, boxes_innermost),
    ):
        piece, slot = blocking.piece_bytes(operand), shared_slots.get(operand)
        item = piece * blocking.chunks
        per_group = 0 if operand == "input" and layer.is_exchanged else items
        if slot is not None:
            parts = _parts(blocking, operand) if word_bytes else Cut.of(blocking.chunk, blocking.chunk)
            part_bytes = parts.size // layer.fold * word_bytes
            supplies.append(
                Supply(prepare, True, slot, shared_at, item, piece, True, per_group, parts, part_bytes)
            )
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
    sharing = {
        "input": (nest_kernel.SHARE_INPUTS, nest.inputs),
        "weights": (nest_kernel.SHARE_WEIGHTS, nest.weights),
    }
    stages = [
        Stage(share, parameters, blocking.pieces(operand) * supply.parts.parts)
        for operand, (share, supply) in sharing.items()
        if operand in fills
    ]
    if multiplies:
        stages.append(Stage(nest_kernel.RUN_TASK, parameters, _tasks(blocking)))
    return Program(
        ctx.target.runtime,
        stages,
        scratch,
        parallel=blocking.threads > 1,
        slots=slots_of(layer.fusion),
    )


def _parts(blocking: Blocking, operand: str) -> Cut:
    """Of a shared piece's channels, so that every thread has some to prepare."""
    wanted = ceil_div(2 * blocking.threads, blocking.pieces(operand))
    return Cut.of(
        blocking.chunk,
        even_size(blocking.chunk, ceil_div(blocking.chunk, wanted), LINE * blocking.layer.fold),
    )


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
