"""Loading and storing tiles of pixels by channels, in either layout."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait


class Layout(NamedTuple):
    """Bounds and strides of a tensor whose axes are outer (images or filters), space, channels."""

    outer: Any
    sizes: tuple[Any, ...]
    channels: Any  # of one group
    outer_stride: Any
    strides: tuple[Any, ...]
    channel_stride: Any
    channels_last: Any  # a constant
    run: Any  # a constant: with channels first, this many tile rows form one aligned vector


@triton.jit
def await_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Comes before a kernel's first memory access, so that its launch can overlap the last one."""
    if OVERLAP:
        gdc_wait()


class Gate(NamedTuple):
    """Lets a launch work only if an earlier one set a flag. Its few programs then take turns."""

    flag: Any
    programs: Any  # that an ungated launch would have


@triton.jit
def gated_turns(gate: Gate, OVERLAP: tl.constexpr) -> tl.tensor:
    await_previous_kernel(OVERLAP)
    return tl.load(gate.flag) * tl.cdiv(gate.programs - tl.program_id(0), tl.num_programs(0))


@triton.jit
def pixel_offsets(layout: Layout, outer: tl.tensor, position: tl.tuple) -> tl.tensor:
    offsets = outer * layout.outer_stride
    for i in tl.static_range(len(position)):
        offsets += position[i] * layout.strides[i]
    return offsets


@triton.jit
def inside(layout: Layout, outer: tl.tensor, position: tl.tuple) -> tl.tensor:
    valid = outer < layout.outer
    for i in tl.static_range(len(position)):
        # As unsigned numbers, negative coordinates are too large as well.
        valid &= position[i].to(tl.uint32) < tl.cast(layout.sizes[i], tl.uint32)
    return valid


@triton.jit
def _address_tile(
    layout: Layout, offsets: tl.tensor, valid: tl.tensor, group: tl.tensor, channels: tl.tensor
) -> tl.tuple:
    tile = offsets[:, None] + ((group * layout.channels + channels) * layout.channel_stride)[None, :]
    mask = valid[:, None] & (channels < layout.channels)[None, :]
    if not layout.channels_last:
        # Threads are laid along the axis that claims the longer runs. A claim beyond the alignment
        # changes nothing else: no access is wider than its alignment.
        tile = tl.max_contiguous(tl.multiple_of(tile, [layout.run, 1]), [2 * layout.run, 1])
        mask = tl.max_constancy(mask, [layout.run, 1])
    return tile, mask


@triton.jit
def load_tile(
    tensor: tl.tensor,
    layout: Layout,
    offsets: tl.tensor,
    valid: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
) -> tl.tensor:
    """The given channels of one group at each pixel offset; zero outside the tensor."""
    tile, mask = _address_tile(layout, offsets, valid, group, channels)
    return tl.load(tensor + tile, mask, 0)


@triton.jit
def store_tile(
    tensor: tl.tensor,
    layout: Layout,
    offsets: tl.tensor,
    valid: tl.tensor,
    group: tl.tensor,
    channels: tl.tensor,
    values: tl.tensor,
    ATOMIC: tl.constexpr = False,
) -> None:
    tile, mask = _address_tile(layout, offsets, valid, group, channels)
    rounded = values.to(tensor.dtype.element_ty)
    if ATOMIC:
        tl.atomic_add(tensor + tile, rounded, mask, sem="relaxed")
    else:
        tl.store(tensor + tile, rounded, mask)
