"""What one step of a matrix kernel loads and multiplies, when a strip of rows is unrolled."""

from functools import lru_cache
from typing import NamedTuple

from solvers.gpu.conv.planning.instance import Tile
from solvers.gpu.device.hardware import Hardware

_LONGEST_FILTER = 7
_SUMS_PER_THREAD = 192  # registers


class RowAxis(NamedTuple):
    """The convolution along the axis that strips follow."""

    direction: str
    taps: int
    stride: int
    dilation: int
    pad: int


class Step(NamedTuple):
    loaded: int  # elements
    products: int  # of tiles
    sums: int  # elements that a program accumulates


@lru_cache(maxsize=1024)
def step_of(tile: Tile, rows: RowAxis) -> Step:
    area, weights = tile.block_m * tile.block_n, rows.direction == "wrw"
    if not tile.strip:
        return Step((tile.block_m + tile.block_n) * tile.block_k, 1, area)
    pairs = [(row, tap) for row in range(tile.strip) for tap in range(rows.taps)]
    if rows.direction == "bwd":
        reaches = [row - tap * rows.dilation + rows.pad for row, tap in pairs]
        reaches = [reach for reach in reaches if reach % rows.stride == 0]
    else:
        reaches = [row * rows.stride + tap * rows.dilation for row, tap in pairs]
    left, right = (tile.strip, len(set(reaches))) if weights else (len(set(reaches)), rows.taps)
    loaded = (left * tile.block_m + right * tile.block_n) * tile.block_k
    return Step(loaded, len(reaches), area * (rows.taps if weights else tile.strip))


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
