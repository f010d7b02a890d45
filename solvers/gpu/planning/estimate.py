"""How long kernels take, from the card's figures and constants fitted to an H200. Nothing is timed."""

import math

import miopen_py as mi
from solvers.gpu.device.hardware import Hardware
from solvers.gpu.planning import limits
from solvers.gpu.planning.boxes import box_count, box_pixels, is_line
from solvers.gpu.planning.instance import Instance, Tile
from solvers.gpu.planning.staging import Staging
from solvers.gpu.planning.views import Conv, ceil_div

LAUNCH_SECONDS = 1.5e-6
MEMORY_EFFICIENCY = 0.85  # of the data sheet's bandwidth
CACHED_SPEEDUP = 1.4  # over device memory, of traffic that fits in the cache

# In cycles of one multiprocessor.
MATRIX_EFFICIENCY = {"box": 0.8, "gather": 0.68}
LOADED_BYTES_PER_CYCLE = {"box": 55.0, "gather": 36.0}
STORED_BYTES_PER_CYCLE = {"box": 40.0, "gather": 20.0}
STEP_CYCLES = {"box": 20.0, "gather": 40.0}
START_CYCLES = {"box": 1500.0, "gather": 2500.0}
LATENCY_CYCLES = 900.0
SHORT_ROW_COST = 0.5  # the share of a 128-byte row's cost that a shorter row still has
NARROW_LOAD_COST = 0.6  # what each halving of the access width adds
UNALIGNED_LOAD_COST = 8.0
STRIP_PRODUCT_CYCLES = 30.0
REGISTER_OPERAND_COST = 1.2

# Matrix throughput relative to 16-bit operands.
_RATES = {"int8": 2.0, "tf32": 0.5, "tf32x3": 0.12}


def ideal_seconds(problem: mi.ConvProblem, hardware: Hardware) -> float:
    rate = {"fp32": _RATES["tf32"], "int8": _RATES["int8"]}.get(problem.dtype, 1.0)
    return max(problem.flops / (hardware.matrix_flops * rate), problem.traffic / hardware.bandwidth)


def wti(problem: mi.ConvProblem, hardware: Hardware, seconds: float) -> float:
    """Rises with the ratio throughout, so that solvers of a tiny problem keep their order above the floor."""
    ratio = ideal_seconds(problem, hardware) / seconds
    return math.hypot(ratio, mi.WTI_COMPUTED_MIN)


def memory_seconds(nbytes: float, hardware: Hardware) -> float:
    speedup = CACHED_SPEEDUP if nbytes < hardware.cache_bytes / 2 else 1.0
    return nbytes / (hardware.bandwidth * MEMORY_EFFICIENCY * speedup)


def staging_seconds(staging: Staging, hardware: Hardware) -> float:
    seconds = 0.0
    for copy in staging.copies:
        narrow = min(max(view.channel_vector(), view.pixel_vector()) for view in copy[:2]) == 1
        nbytes = (copy.source.nbytes + copy.result.nbytes) * (1.7 if narrow else 1)
        seconds += LAUNCH_SECONDS + memory_seconds(nbytes, hardware)
    return seconds


class GemmEstimator:
    """Estimates instances on one staged convolution, whose own figures it works out once."""

    def __init__(self, staging: Staging, hardware: Hardware) -> None:
        conv = self._conv = staging.conv
        self._hardware = hardware
        self._weights = conv.direction == "wrw"
        self._item = mi.ITEM_SIZES[conv.x.dtype]
        self._phases = math.prod(conv.stride) if conv.direction == "bwd" else 1
        pixels = conv.x if conv.direction == "bwd" else conv.y
        self._pixels = pixels.outer * pixels.plane
        self._taps = conv.w.plane
        self._filters, self._channels = conv.w.outer // conv.groups, conv.w.channels
        self._result_elements = conv.result.outer * conv.result.plane * conv.result.channels
        self._has_output_copy = staging.output_copy is not None
        self._fixed_seconds = LAUNCH_SECONDS + staging_seconds(staging, hardware)
        x_bytes = min(conv.x.nbytes, conv.x.span * self._item)
        self._memory_seconds = memory_seconds(x_bytes + conv.w.nbytes + conv.y.nbytes, hardware)
        self._load_cost = self._store_cost = 1.0
        if not (conv.x.channels_last and conv.y.channels_last) or (self._channels | self._filters) % 8:
            self._price_narrow_accesses(conv)

    def _price_narrow_accesses(self, conv: Conv) -> None:
        costs = []
        for view, in_order in (
            (conv.x, conv.is_pointwise or (conv.direction == "bwd" and self._phases == 1)),
            (conv.y, conv.is_pointwise or conv.direction != "bwd"),
        ):
            vector = max(view.channel_vector(conv.groups), view.pixel_vector() if in_order else 1)
            halved = 1 + NARROW_LOAD_COST * (vector < view.full_vector)
            costs.append(halved if vector > 1 else UNALIGNED_LOAD_COST)
        if self._weights:
            self._load_cost = max(costs)
        else:
            self._load_cost, self._store_cost = costs[::-1] if conv.direction == "bwd" else costs

    def work(self, instance: Instance) -> tuple[int, float]:
        """The number of tiles, and the steps that each takes on average, before any split."""
        conv, tile = self._conv, instance.tile
        pixels = box_pixels(conv, tile)
        blocks = (
            box_count(conv, pixels, instance.box) if tile.loads == "box" else ceil_div(self._pixels, pixels)
        )
        taps, phases = self._taps, self._phases
        if tile.strip:
            rows = (conv.x if conv.direction == "bwd" else conv.y).sizes[-2]
            blocks = blocks // rows * ceil_div(rows, tile.strip)
            taps //= conv.w.sizes[-2]
            phases //= conv.stride[-2] if conv.direction == "bwd" else 1
        if self._weights:
            tiles = ceil_div(self._filters, tile.block_m) * ceil_div(self._channels, tile.block_n)
            return tiles * taps * conv.groups, blocks
        columns, depth = (
            (self._filters, self._channels) if conv.direction == "fwd" else (self._channels, self._filters)
        )
        return blocks * ceil_div(columns, tile.block_n) * conv.groups, taps * ceil_div(
            depth, tile.block_k
        ) / phases

    def resident(self, instance: Instance) -> int:
        """Programs that share a multiprocessor."""
        tile = instance.tile
        if tile.persistent or tile.scheduler == "interwave":
            return tile.persistent or 2
        by_memory = self._hardware.shared_memory // limits.shared_bytes(self._conv, instance)
        registers = self._sums(tile) + 32 * tile.warps * (30 if tile.loads == "box" else 70)
        return max(1, min(by_memory, 65536 // registers))

    def _sums(self, tile: Tile) -> int:
        copies = (self._conv.w.sizes[-2] if self._weights else tile.strip) if tile.strip else 1
        return copies * tile.block_m * tile.block_n

    def seconds(self, instance: Instance) -> float:
        hardware, tile, split = self._hardware, instance.tile, instance.split
        tiles, steps = self.work(instance)
        steps = steps if split == 1 else math.ceil(steps / split)
        step = self._step_cycles(instance)
        stored = self._sums(tile) * (4 if split > 1 else self._item)
        store = stored * (1 if split > 1 else self._store_cost) / STORED_BYTES_PER_CYCLE[tile.loads]
        turns = ceil_div(tiles * split, hardware.multiprocessors)

        # Programs that share a multiprocessor hide each other's waits, but not each other's work.
        busy = turns * (steps * step + store)
        start = START_CYCLES[tile.loads]
        alone = steps * max(step, LATENCY_CYCLES / max(tile.stages - 1, 1)) + store
        waves = ceil_div(turns, self.resident(instance))
        waiting = waves * alone + start * (1 if tile.persistent else waves)
        seconds = _soft_max(busy / hardware.clock_hz, waiting / hardware.clock_hz, self._memory_seconds)
        if split > 1:
            seconds += memory_seconds(4 * split * self._result_elements, hardware)
            seconds += 0 if self._has_output_copy else LAUNCH_SECONDS
        return seconds + self._fixed_seconds

    def _step_cycles(self, instance: Instance) -> float:
        conv, hardware, tile = self._conv, self._hardware, instance.tile
        products = limits.strip_loads(conv, tile)[2]
        if conv.x.dtype == "fp32" and instance.precision == "ieee":
            flops = hardware.vector_flops / 2
        else:
            flops = hardware.matrix_flops * _RATES.get(instance.precision, _RATES.get(conv.x.dtype, 1.0))
        per_cycle = flops * MATRIX_EFFICIENCY[tile.loads] / (hardware.multiprocessors * hardware.clock_hz)
        # Narrow tiles wait for shared memory, as if they were 64 wide.
        matrix = products * 2 * max(tile.block_m, 64) * max(tile.block_n, 48) * tile.block_k / per_cycle
        if tile.strip:
            matrix += products * STRIP_PRODUCT_CYCLES
        if self._weights and not is_line(instance.box, tile.block_k):
            matrix *= REGISTER_OPERAND_COST

        row_bytes = (min(tile.block_m, tile.block_n) if self._weights else tile.block_k) * self._item
        short_rows = 1 + SHORT_ROW_COST * max(128 / row_bytes - 1, 0)
        loaded = limits.step_elements(conv, tile) * self._item * short_rows * self._load_cost
        return _soft_max(matrix, loaded / LOADED_BYTES_PER_CYCLE[tile.loads]) + STEP_CYCLES[tile.loads]


def _soft_max(first: float, second: float, third: float = 0.0) -> float:
    """Bounds that are close to each other never overlap perfectly."""
    return (first**6 + second**6 + third**6) ** (1 / 6)
