"""What the Gluon kernels share: buffers in shared memory, which a loading warp fills in turn."""

# ruff: noqa: RUF005

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from solvers.gpu.conv.kernels.boxes import Box

# Triton renamed these after 3.6.
synchronise = getattr(gl, "barrier", None) or gl.thread_barrier
start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
start_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.constexpr_function
def sum_layout(width: int) -> Any:
    """Of one warp group's sums."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])


@gluon.jit
def allocate_boxes(descriptor: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(
        descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout
    )


@gluon.jit
def allocate_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=ARRIVALS)
    return barriers


@gluon.jit
def as_matrix(buffer: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """With all axes but the last merged."""
    COLUMNS: gl.constexpr = buffer.shape[len(buffer.shape) - 1]
    return buffer.reshape([buffer.numel // COLUMNS, COLUMNS])


@gluon.jit
def as_pixels(buffer: gl.shared_memory_descriptor, box: Box) -> gl.shared_memory_descriptor:
    """A box as pixels by channels."""
    if box.channels_first:
        return buffer.reshape([buffer.shape[1], buffer.numel // buffer.shape[1]]).permute((1, 0))
    else:
        return as_matrix(buffer)


@gluon.jit
def next_stage(stage: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> gl.tuple:
    """A barrier's phase flips with each lap of the ring."""
    wraps = stage == STAGES - 1
    return gl.where(wraps, 0, stage + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def release(barrier: gl.shared_memory_descriptor, when: gl.tensor = True) -> None:
    """One thread arrives for its whole warp group."""
    synchronise()
    mbarrier.arrive(barrier, pred=when)
