"""How long kernels take, from the card's figures and constants fitted to an H200. Nothing is timed."""

import math
from functools import lru_cache
from typing import NamedTuple

import miopen_py as mi
from solvers.gpu.conv.planning.instance import Tile
from solvers.gpu.conv.planning.shape import GemmShape
from solvers.gpu.conv.planning.strips import RowAxis, step_of
from solvers.gpu.conv.planning.views import Sides, ceil_div
from solvers.gpu.device.hardware import Hardware

LAUNCH_SECONDS = 8.4e-07
MEMORY_EFFICIENCY = 0.8  # of the data sheet's bandwidth
COPY_COST = 1.1  # of a staging copy's bytes, relative to streaming them
PARTIAL_SUM_COST = 1.54  # likewise, of adding up slices

# In cycles of one multiprocessor, by the tile's kind of loads.
MATRIX_EFFICIENCY = {"box": 0.87, "gather": 0.75}
LOADED_BYTES_PER_CYCLE = {"box": 63.0, "gather": 43.0}
STORED_BYTES_PER_CYCLE = {"box": 25.0, "gather": 18.0}
START_CYCLES = {"box": 2700.0, "gather": 4900.0}
SHORTEST_STEP_CYCLES = {"box": 365.0, "gather": 430.0}
LATENCY_CYCLES = {"cache": 960.0, "memory": 1770.0}
STRIP_PRODUCT_CYCLES = 54.0
PROGRAM_CYCLES = 560.0  # to set up a program for boxes, which persistent ones do only once

# Factors on the cost of an access or a product.
ACCESS_COSTS = {"straddling": 1.27, "pixels": 1.4, "scalar": 4.6}
SHORT_ROW_COST = 0.25  # the share of a 128-byte row's cost that a shorter row still has
# The copy engine is slow to fill in what lies past the channels' end. These weigh the share that does.
OVERHANG_COSTS = {"columns": 0.76, "depth": 0.94, "wrw": 0.4}
TWO_STAGE_WAIT = 0.3  # the share of the latency that a two-stage pipeline adds to a step
TF32X3_COST = 14.0  # relative to a 16-bit product

_MATRIX_COSTS = {"int8": 0.5, "fp32": 2.0}  # likewise, by the data sheet; fp32 as tf32
_REGISTERS = 65536
_SPARE_REGISTERS = {"box": 30, "gather": 70}  # per thread, besides its sums


def ideal_seconds(problem: mi.Problem, hardware: Hardware) -> float:
    if isinstance(problem, mi.ConvProblem):
        arithmetic = problem.flops * _MATRIX_COSTS.get(problem.dtype, 1.0) / hardware.matrix_flops
    else:
        arithmetic = problem.flops / hardware.vector_flops
    return max(arithmetic, problem.traffic / hardware.bandwidth)


def wti(problem: mi.Problem, hardware: Hardware, seconds: float) -> float:
    """Approaches its floor smoothly, so that the solvers of a tiny problem keep their order."""
    return math.hypot(ideal_seconds(problem, hardware) / seconds, mi.WTI_COMPUTED_MIN)


def memory_seconds(nbytes: float, hardware: Hardware) -> float:
    return nbytes / (hardware.bandwidth * MEMORY_EFFICIENCY)


class TileCosts(NamedTuple):
    """Cycles, whatever the problem's size."""

    step: float  # of the multiprocessor's time
    lone_step: float  # of a program that has the multiprocessor to itself, waits included
    store: float
    partial_store: float
    resident: int  # programs that share a multiprocessor


@lru_cache(maxsize=4096)
def tile_costs(
    tile: Tile,
    rows: RowAxis,
    accesses: tuple[str, str],
    source: str,
    dtype: str,
    precision: str,
    hardware: Hardware,
) -> TileCosts:
    """`accesses` are those of x and y. `source` is where loads come from: "cache" or "memory"."""
    step, item, loads = step_of(tile, rows), mi.ITEM_SIZES[dtype], tile.loads
    x_cost, y_cost = (ACCESS_COSTS.get(access, 1.0) for access in accesses)
    load_cost, store_cost = {
        "fwd": (x_cost, y_cost),
        "bwd": (y_cost, x_cost),
        "wrw": ((x_cost + y_cost) / 2, 1.0),
    }[rows.direction]

    flops = hardware.product_flops / _MATRIX_COSTS.get(dtype, 1.0)
    if precision == "tf32x3":
        flops = hardware.product_flops / TF32X3_COST
    elif not hardware.uses_matrix_units or (dtype, precision) == ("fp32", "ieee"):
        flops = hardware.vector_flops / 2
    per_cycle = flops * MATRIX_EFFICIENCY[loads] / (hardware.multiprocessors * hardware.clock_hz)
    # Narrow tiles wait for shared memory, as if they were wider.
    product = 2 * max(tile.block_m, 64) * max(tile.block_n, 48) * tile.block_k / per_cycle
    matrix = step.products * (product + (STRIP_PRODUCT_CYCLES if tile.strip else 0))

    row_bytes = (min(tile.block_m, tile.block_n) if rows.direction == "wrw" else tile.block_k) * item
    load_cost *= 1 + SHORT_ROW_COST * max(128 / row_bytes - 1, 0)
    cycles = _soft_max(matrix, step.loaded * item * load_cost / LOADED_BYTES_PER_CYCLE[loads])
    wait = max(SHORTEST_STEP_CYCLES[loads], LATENCY_CYCLES[source] / max(tile.stages - 1, 1))
    lone = _soft_max(cycles, wait)
    if tile.stages == 2:  # a step's loads start only once the step before it has been multiplied
        lone = max(lone, cycles + TWO_STAGE_WAIT * wait)

    registers = step.sums + 32 * tile.warps * _SPARE_REGISTERS[loads]
    shared = step.loaded * item * hardware.pipeline_buffers(tile.stages)
    fitting = min(hardware.shared_memory // shared, _REGISTERS // registers)
    resident = tile.persistent or (2 if tile.scheduler == "interwave" else max(fitting, 1))
    store = step.sums / STORED_BYTES_PER_CYCLE[loads]
    return TileCosts(cycles, lone, store * item * store_cost, store * 4, resident)


class GemmEstimate:
    """One tile on one shape: its waste at the edges, its waves over the card, and its traffic."""

    __slots__ = ("_costs", "_hardware", "_shape", "_tile", "resident", "steps", "tiles")

    def __init__(
        self,
        shape: GemmShape,
        tile: Tile,
        blocks: int,
        box: Sides,
        dtype: str,
        precision: str,
        hardware: Hardware,
    ) -> None:
        """`blocks` counts tiles of pixels."""
        self._shape, self._tile, self._hardware = shape, tile, hardware
        source = "cache" if 2 * shape.traffic < hardware.cache_bytes else "memory"
        accesses = (shape.x_access, shape.y_access)
        self._costs = tile_costs(tile, shape.rows, accesses, source, dtype, precision, hardware)
        self.resident = self._costs.resident

        taps, phases = shape.taps, math.prod(shape.stride) if shape.direction == "bwd" else 1
        if tile.strip:
            blocks = blocks // shape.sizes[-2] * ceil_div(shape.sizes[-2], tile.strip)
            taps, phases = taps // shape.rows.taps, max(phases // shape.rows.stride, 1)
        self.steps: float  # of a tile on average, before any split
        if shape.direction == "wrw":
            tiles = ceil_div(shape.filters, tile.block_m) * ceil_div(shape.channels, tile.block_n)
            self.tiles, self.steps = taps * tiles * shape.groups, blocks
            filled = shape.filters * shape.channels / (tiles * tile.block_m * tile.block_n)
            overhang = OVERHANG_COSTS["wrw"] * (1 - filled)
        else:
            forward = shape.direction == "fwd"
            columns, depth = (shape.filters, shape.channels) if forward else (shape.channels, shape.filters)
            column_blocks, depth_blocks = ceil_div(columns, tile.block_n), ceil_div(depth, tile.block_k)
            self.tiles = blocks * shape.groups * column_blocks
            self.steps = taps * depth_blocks / phases
            overhang = OVERHANG_COSTS["columns"] * (1 - columns / (column_blocks * tile.block_n))
            overhang += OVERHANG_COSTS["depth"] * (1 - depth / (depth_blocks * tile.block_k))
        if tile.loads == "box" and shape.groups == 1:
            self.steps *= 1 + overhang
        if box and max(box) == 1 and not tile.persistent and (shape.direction != "wrw" or source == "cache"):
            self.steps *= 1 - shape.padding / (2 if tile.strip else 1)  # such taps are skipped

    def seconds(self, split: int) -> float:
        shape, tile, costs, hardware = self._shape, self._tile, self._costs, self._hardware
        steps, store = self.steps, costs.store
        launches, moved = 1 + shape.copies, COPY_COST * shape.copied_bytes
        if split > 1:
            steps, store, launches = math.ceil(steps / split), costs.partial_store, launches + 1
            moved += PARTIAL_SUM_COST * split * self.tiles * step_of(tile, shape.rows).sums * 4
        turns = ceil_div(self.tiles * split, hardware.multiprocessors)
        waves = ceil_div(turns, costs.resident)
        # Programs that share a multiprocessor hide each other's waits, but not each other's work.
        set_up = PROGRAM_CYCLES if tile.loads == "box" and not tile.persistent else 0
        working = turns * (set_up + steps * costs.step + store)
        starts = START_CYCLES[tile.loads] * (1 if tile.persistent else waves)
        waiting = starts + waves * (steps * costs.lone_step + store)
        seconds_per_byte = memory_seconds(1, hardware)
        kernel = _soft_max(max(working, waiting) / hardware.clock_hz, shape.traffic * seconds_per_byte)
        return kernel + launches * LAUNCH_SECONDS + moved * seconds_per_byte


def _soft_max(first: float, second: float) -> float:
    """Two bounds that are close to each other never overlap perfectly."""
    return (first**6 + second**6) ** (1 / 6)
