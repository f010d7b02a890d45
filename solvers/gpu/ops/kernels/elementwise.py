"""An expression over strided inputs. With no terms it is a copy, and with wide vectors a transposition."""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.memory import await_previous_kernel
from solvers.gpu.ops.kernels.lanes import Lanes, take_lanes
from solvers.gpu.ops.kernels.terms import evaluate


class Strided(NamedTuple):
    """How lanes find their elements in one tensor."""

    data: Any
    offset: Any
    strides: tuple[Any, ...]  # one for each axis of the lanes
    step: Any  # between a vector's elements
    repeats: Any  # a constant: whether they are all the same one
    run: Any  # a constant: if not 0, lanes are neighbours in memory, in aligned runs of this many


@triton.jit
def _addresses(
    tensor: Strided, position: tl.tuple, valid: tl.tensor, inside: tl.tensor, lanes: Lanes
) -> tl.tuple:
    starts = tensor.offset + position[0] * tensor.strides[0]
    for axis in tl.static_range(1, len(position)):
        starts += position[axis] * tensor.strides[axis]
    offsets, mask = starts[:, None], valid[:, None]
    if not tensor.repeats:
        offsets += (tl.arange(0, lanes.vector).to(starts.dtype) * tensor.step)[None, :]
        if inside is not None:
            mask &= inside
            if tensor.run > 0:
                # Threads are laid along the axis that claims longer runs; no access exceeds the alignment.
                offsets = tl.max_contiguous(tl.multiple_of(offsets, [tensor.run, 1]), [2 * tensor.run, 1])
                mask = tl.max_constancy(mask, [tensor.run, 1])
    return tensor.data + offsets, mask


@triton.jit
def elementwise(
    inputs: tl.tuple, result: Strided, terms: tl.tuple, lanes: Lanes, width: int, OVERLAP: tl.constexpr
) -> None:
    """With a `width`, the lanes' last axis but one counts the vectors of a row, whose last may be short."""
    _, position, valid = take_lanes(lanes)
    inside = None
    if width is not None:
        left = width - position[len(position) - 2] * lanes.vector
        inside = tl.arange(0, lanes.vector)[None, :] < left[:, None]
    await_previous_kernel(OVERLAP)
    values = ()
    for i in tl.static_range(len(inputs)):
        values += (_load(inputs[i], position, valid, inside, lanes),)
    addresses, mask = _addresses(result, position, valid, inside, lanes)
    tl.store(addresses, evaluate(values, terms).to(result.data.dtype.element_ty), mask)


@triton.jit
def _load(
    tensor: Strided, position: tl.tuple, valid: tl.tensor, inside: tl.tensor, lanes: Lanes
) -> tl.tensor:
    addresses, mask = _addresses(tensor, position, valid, inside, lanes)
    return tl.broadcast_to(tl.load(addresses, mask).to(tl.float32), (lanes.rows, lanes.vector))
