"""Which depthwise layers can slide, with which configs, and their launch."""

from functools import lru_cache
from typing import Any, NamedTuple

import miopen_py as mi
from solvers.gpu.conv.kernels.indexing import Divisor
from solvers.gpu.conv.kernels.sliding import Side, sliding_depthwise
from solvers.gpu.conv.planning.estimate import memory_seconds
from solvers.gpu.conv.planning.views import ceil_div
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.device.launch import Fixed, Integer, Launch

THREADS = 128
_SHAPES = ((7, 2), (4, 2), (7, 1), (2, 4), (2, 2), (4, 1))  # columns and channels of a thread
_MOST_REGISTERS, _SPARE_REGISTERS = 240, 22
_INDEX_LIMIT = 2**30


class Slide(NamedTuple):
    """A config: the columns and channels of one thread, and the rows that it walks."""

    columns: int
    vector: int
    band: int


def can_slide(p: mi.ConvProblem) -> bool:
    """Backward data at stride 1 is a forward layer with a mirrored filter."""
    if p.rank != 2 or not p.channels_last or p.direction == "wrw" or max(p.dilation) > 1:
        return False
    is_within = all(0 <= pad < taps for pad, taps in zip(p.pad, p.filter, strict=True))
    is_dense = max(p.stride) <= (2 if p.direction == "fwd" else 1) and p.stride[0] < p.filter[0]
    image = max((rows + 16) * (columns + 32) for rows, columns in (p.size, p.out_size)) * p.c
    return is_within and is_dense and max(image, p.n * max(p.size[1], p.out_size[1]) * p.c * 4) < _INDEX_LIMIT


def sides(p: mi.ConvProblem) -> list[tuple[int, int, int, int, int]]:
    """The fields of a `Side`, for each axis."""
    if p.direction == "fwd":
        return list(zip(p.size, p.out_size, p.pad, p.filter, p.stride, strict=True))
    pads = [taps - 1 - pad for taps, pad in zip(p.filter, p.pad, strict=True)]
    return list(zip(p.out_size, p.size, pads, p.filter, p.stride, strict=True))


def _loads(p: mi.ConvProblem, columns: int) -> int:
    return p.stride[0] * ((columns - 1) * p.stride[1] + p.filter[1])


def _registers(p: mi.ConvProblem, columns: int, vector: int) -> int:
    sums, loads = (ceil_div(p.filter[0], p.stride[0]) - 1) * columns, _loads(p, columns)
    stored = ceil_div(vector * mi.ITEM_SIZES[p.dtype], 4)
    return (p.filter[0] * p.filter[1] + sums + loads) * vector + loads * stored + _SPARE_REGISTERS


def shapes(p: mi.ConvProblem) -> list[tuple[int, int]]:
    fitting = (shape for shape in _SHAPES if _registers(p, *shape) <= _MOST_REGISTERS)
    return [shape for shape in fitting if p.c % shape[1] == 0] if can_slide(p) else []


def counts(p: mi.ConvProblem, slide: Slide) -> tuple[int, int, int]:
    """Of bands, of strips, and of the programs in a band."""
    (_, rows, *_), (_, columns, *_) = sides(p)
    strips = ceil_div(columns, slide.columns)
    return ceil_div(rows, slide.band), strips, ceil_div(p.n * strips * p.c // slide.vector, THREADS)


def fits(p: mi.ConvProblem, slide: Slide) -> bool:
    if not 1 <= slide.band <= sides(p)[0][1]:
        return False
    bands, strips, _ = counts(p, slide)
    return p.n * bands * strips * p.c < _INDEX_LIMIT


def seconds(p: mi.ConvProblem, slide: Slide, hardware: Hardware) -> float:
    """A multiprocessor issues four instructions in a cycle, unless all its programs wait for their rows."""
    (bands, _, blocks), taps = counts(p, slide), p.filter[0] * p.filter[1]
    loads, results = _loads(p, slide.columns), slide.columns * slide.vector
    activation = 6 if p.fusion and p.fusion.activation else 1
    step = results * (taps + activation) + loads * (slide.vector + 3) + 3 * slide.columns + 15
    steps = slide.band + (ceil_div(p.filter[0], p.stride[0]) - 1) * (bands - 1) / bands
    turns = ceil_div(bands * blocks, hardware.multiprocessors)
    resident = 512 // _registers(p, slide.columns, slide.vector)
    waves, stalls = ceil_div(turns, resident), (1 + 1 / min(resident, 4)) * (1.35 if slide.vector == 1 else 1)
    issuing = turns * (steps * step + taps * (slide.vector + 3) + 150) * stalls
    waiting = waves * (steps + 2) * max(step * 1.6, 900)
    moving = memory_seconds(p.traffic, hardware) * hardware.clock_hz
    return (issuing**3 + waiting**3 + moving**3) ** (1 / 3) / hardware.clock_hz


@lru_cache(maxsize=256)
def slides(p: mi.ConvProblem, hardware: Hardware) -> list[Slide]:
    """Each shape with its best band, the quickest first."""
    rows = sides(p)[0][1] if (fitting := shapes(p)) else 0
    bands = dict.fromkeys(ceil_div(rows, 2**power) for power in range(rows.bit_length()))
    timed = (min((seconds(p, s := Slide(*shape, band), hardware), s) for band in bands) for shape in fitting)
    return [slide for _, slide in sorted(timed) if fits(p, slide)]


def sliding_launch(p: mi.ConvProblem, slide: Slide, tap_pitch: int, **operands: Any) -> Launch:
    """The filters have a row of channels for each tap."""
    bands, strips, blocks = counts(p, slide)
    down, across = (Side(*side[:3], Fixed(side[3]), Fixed(side[4])) for side in sides(p))
    is_mirrored, last_tap = p.direction == "bwd", p.filter[0] * p.filter[1] - 1
    arguments = {
        "down": down,
        "across": across,
        "images": p.n,
        "channels": Integer(p.c, slide.vector),
        "first_tap": Integer(last_tap * tap_pitch * is_mirrored, slide.vector),
        "tap_stride": Integer(-tap_pitch if is_mirrored else tap_pitch, slide.vector),
        "vectors": Divisor.of(p.c // slide.vector),
        "strips": Divisor.of(strips),
        "bands": Divisor.of(bands),
        "band": slide.band,
        "COLUMNS": slide.columns,
        "VECTOR": slide.vector,
        "LANES": THREADS,
    }
    return Launch(sliding_depthwise, bands * blocks, arguments | operands)
