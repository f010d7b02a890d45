"""The fused epilogue as a pass of its own, for sums that NumPy's transforms left in the workspace."""

from __future__ import annotations

from typing import NamedTuple

from solvers.cpu.jit import program
from solvers.cpu.jit.builder import Builder
from solvers.cpu.jit.kernel import Routine, routine
from solvers.cpu.micro.blocks import Block
from solvers.cpu.micro.pack import Scatter


class Images(NamedTuple):
    """A task is one image, which lies alike in the workspace and in the result."""

    block: Block
    scatter: Routine


def _finish_image(k: Builder) -> None:
    task, p = k.task(Images)
    offset = task.number * p.block.row_stride
    k.call(p.scatter, Scatter(task.buffers, offset, task.buffer(program.WORKSPACE) + offset, p.block))


FINISH_IMAGE = routine(_finish_image)
