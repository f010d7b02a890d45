"""The epilogue as a pass of its own over a finished output."""

from __future__ import annotations

from typing import NamedTuple

import miopen_py as mi
from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder, Index
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.jit.pointer import Pointer
from solvers.cpu.jit.values import Vec
from solvers.cpu.micro import ragged
from solvers.cpu.micro.epilogue import Epilogue, as_compiled


class Rows(NamedTuple):
    """The output as rows: a pixel's channels, or one channel's pixels."""

    rows: int
    length: int
    rows_per_task: int
    channels: int


def in_place_routine(dtype: str, fusion: mi.Fusion, channels_last: bool) -> Routine:
    return routine(_in_place, dtype, as_compiled(fusion), channels_last)


def _in_place(k: Builder, dtype: str, fusion: mi.Fusion, channels_last: bool) -> None:
    task, p = k.task(Rows)
    out, epilogue = task.buffer(program.OUT, dtype), Epilogue(task.buffers, dtype, fusion)

    def finished(row: Index, column: Index, count: Index | None) -> Vec:
        def load(start: Pointer) -> Vec:
            return ragged.load(start, count)

        def bias(first: Pointer) -> Vec:
            return load(first + column) if channels_last else first.broadcast(row % p.channels)

        at = row * p.length + column
        return epilogue(load(out + at), bias, lambda residual: load(residual + at))

    first, whole = task.number * p.rows_per_task, p.length - p.length % k.lanes
    with k.loop(k.min(first + p.rows_per_task, p.rows), start=first) as row:
        with k.loop(whole, step=k.lanes) as column:
            out[row * p.length + column] = finished(row, column, None)
        with k.when(whole < p.length):
            left = p.length - whole
            (out + (row * p.length + whole)).store_first(finished(row, whole, left), left)
