"""Small rectangles of pixels that a thread holds in registers, as tuples in row-major order.

Two strips, of rows and of columns, make three *windows*: their results, their taps, and the source pixels
that these reach. Triton's time to compile grows steeply with a kernel's length, so each pixel is
addressed once, in one addition.
"""

# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from solvers.gpu.conv.kernels.indexing import Strip, shifted, source_indices
from solvers.gpu.conv.kernels.memory import Layout, inside, pixel_offsets

RESULTS, TAPS, SOURCE = map(tl.constexpr, ("results", "taps", "source"))


@triton.constexpr_function
def _distances(strip: Strip, window: str) -> list[int]:
    """Of a window's rows or columns, from its corner."""
    _, length, taps, *_ = strip
    if window == "source":
        return sorted(set(source_indices(strip).values()))
    return list(range(length if window == "results" else taps))


@triton.constexpr_function
def _side(strip: Strip, window: str) -> int:
    return len(_distances(strip, window))


@triton.constexpr_function
def _distance(strip: Strip, window: str, index: int) -> int:
    return _distances(strip, window)[index]


@triton.constexpr_function
def source_place(rows: Strip, columns: Strip, result: int, tap: int) -> int:
    """The source pixel in which a result and a tap meet, or -1. All are places in their windows."""
    _, width, tap_width, *_ = columns
    place = 0
    for strip, pair in (
        (rows, (result // width, tap // tap_width)),
        (columns, (result % width, tap % tap_width)),
    ):
        if pair not in (indices := source_indices(strip)):
            return -1
        distances = sorted(set(indices.values()))
        place = place * len(distances) + distances.index(indices[pair])
    return place


@triton.jit
def address_window(
    tensor: tl.tensor,
    layout: Layout,
    channels: tl.tensor,
    present: tl.tensor,
    outer: tl.tensor,
    corner: tl.tuple,
    rows: Strip,
    columns: Strip,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """Pointers to some channels of each pixel, and masks of those that are `present` and inside."""
    DOWN: tl.constexpr = len(corner) - 2
    top = shifted(corner, DOWN, -corner[DOWN])
    tops, valid, pointers, masks = (), (), (), ()
    for j in tl.static_range(_side(columns, WINDOW)):
        start = shifted(top, DOWN + 1, _distance(columns, WINDOW, j))
        tops += (tensor + (pixel_offsets(layout, outer, start) + channels * layout.channel_stride),)
        valid += (inside(layout, outer, start) & present,)
    for i in tl.static_range(_side(rows, WINDOW)):
        row = corner[DOWN] + _distance(rows, WINDOW, i)
        offset, within = (
            row * layout.strides[DOWN],
            row.to(tl.uint32) < tl.cast(layout.sizes[DOWN], tl.uint32),
        )
        for j in tl.static_range(len(tops)):
            pointers += (tops[j] + offset,)
            masks += (valid[j] & within,)
    return pointers, masks


@triton.jit
def load_window(
    tensor: tl.tensor,
    layout: Layout,
    channels: tl.tensor,
    present: tl.tensor,
    outer: tl.tensor,
    corner: tl.tuple,
    rows: Strip,
    columns: Strip,
    WINDOW: tl.constexpr,
) -> tl.tuple:
    """In fp32, and zero outside the tensor. Taps are known to lie inside it."""
    pointers, masks = address_window(tensor, layout, channels, present, outer, corner, rows, columns, WINDOW)
    values = ()
    for i in tl.static_range(len(pointers)):
        loaded = tl.load(pointers[i]) if WINDOW == TAPS else tl.load(pointers[i], masks[i], 0)
        values += (loaded.to(tl.float32),)
    return values
