"""What one step of a matrix kernel loads and multiplies, when a strip of rows is unrolled."""

from functools import lru_cache
from typing import NamedTuple

from solvers.gpu.conv.planning.instance import Tile
from solvers.gpu.conv.planning.views import Conv
from solvers.gpu.device.hardware import Hardware

_LONGEST_FILTER = 7
_MOST_UNROLLED_TAPS = 10
_SUMS_PER_THREAD = 192  # registers


class RowAxis(NamedTuple):
    """The convolution along the axis that strips follow."""

    direction: str
    taps: int
    stride: int
    dilation: int
    pad: int
    column_taps: int = 1

    @classmethod
    def of(cls, conv: Conv) -> "RowAxis":
        if conv.rank == 1:
            return cls(conv.direction, 1, 1, 1, 0)
        *_, taps, column_taps = conv.w.sizes
        return cls(conv.direction, taps, conv.stride[-2], conv.dilation[-2], conv.pad[-2], column_taps)


class StepWork(NamedTuple):
    loaded: int  # elements
    products: int  # of tiles
    sums: int  # elements that a program accumulates
    filters: int  # of the loaded elements: all programs read the same, so they cost the cache little


def unrolled_columns(tile: Tile, rows: RowAxis) -> int:
    """The taps along a row that one program takes."""
    fits = rows.taps * rows.column_taps <= _MOST_UNROLLED_TAPS
    return rows.column_taps if tile.specialised and rows.direction == "wrw" and fits else 1


@lru_cache(maxsize=1024)
def step_of(tile: Tile, rows: RowAxis) -> StepWork:
    area, weights = tile.block_m * tile.block_n, rows.direction == "wrw"
    if not tile.strip:
        return StepWork(
            (tile.block_m + tile.block_n) * tile.block_k,
            1,
            area,
            0 if weights else tile.block_n * tile.block_k,
        )
    pairs = [(row, tap) for row in range(tile.strip) for tap in range(rows.taps)]
    if rows.direction == "bwd":
        reaches = [row - tap * rows.dilation + rows.pad for row, tap in pairs]
        reaches = [reach for reach in reaches if reach % rows.stride == 0]
    else:
        reaches = [row * rows.stride + tap * rows.dilation for row, tap in pairs]
    if weights:
        columns = unrolled_columns(tile, rows)
        loaded = (tile.strip * tile.block_m + columns * len(set(reaches)) * tile.block_n) * tile.block_k
        return StepWork(
            loaded, columns * len(reaches), area * rows.taps * columns * (1 + tile.specialised), 0
        )
    filters = rows.taps * tile.block_n * tile.block_k
    return StepWork(
        len(set(reaches)) * tile.block_m * tile.block_k + filters, len(reaches), area * tile.strip, filters
    )


def strip_fault(tile: Tile, rows: RowAxis, hardware: Hardware) -> str | None:
    if not tile.strip:
        return None
    if not 1 < rows.taps <= _LONGEST_FILTER:
        return f"strips need a filter of 2 to {_LONGEST_FILTER} rows"
    if rows.direction == "bwd" and tile.strip % rows.stride:
        return "a strip must be a multiple of the stride"
    if step_of(tile, rows).sums > _SUMS_PER_THREAD * 32 * tile.warps:
        return "the strip's sums do not fit in registers"
    if not hardware.chains_products and (tile.strip > 1 or rows.direction != "wrw"):
        return "on this card, this Triton miscompiles several products into the same sums"
    return None
