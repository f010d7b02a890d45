"""Sizes that all CPU planners choose: of even parts, of scratch memory, and of the team of threads."""

from __future__ import annotations

import miopen_py as mi

LINE = 16  # elements of scratch in a cache line
_TOTAL_SCRATCH_BYTES = 24 << 20
_LEAST_SCRATCH_BYTES = 1 << 20
_WORTH_WAKING_CYCLES, _WORTH_A_THREAD_CYCLES = 50_000, 8_000
_SHORTEST_TASK_CYCLES = 50_000
_SHORTEST_TEAM_TASK_CYCLES = 12_000  # threads that share a core, or have a slower one, need finer shares
TASKS_PER_THREAD = 16
FITTED_THREADS = 2  # the team that most sizes and costs were measured with


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, unit: int) -> int:
    return value + -value % unit


def even_size(length: int, largest: int, unit: int = 1) -> int:
    """The size of the fewest equal parts of whole units that are at most `largest`, or one unit."""
    if largest >= length:
        return length
    units = ceil_div(length, unit)
    return min(ceil_div(units, ceil_div(units, max(largest // unit, 1))) * unit, length)


def odd_lines(elements: int) -> int:
    """A stride of an odd number of cache lines, which spreads rows over all of a cache's sets."""
    return (ceil_div(elements, LINE) | 1) * LINE


class Scratch:
    """Hands out consecutive parts of a thread's scratch."""

    nbytes = 0

    def take(self, nbytes: int) -> int:
        start, self.nbytes = self.nbytes, self.nbytes + round_up(nbytes, 4 * LINE)
        return start


def scratch_room(ctx: mi.Context) -> int:
    """The bytes of scratch that each thread should keep to."""
    return max(_TOTAL_SCRATCH_BYTES // ctx.threads, _LEAST_SCRATCH_BYTES)


def useful_threads(ctx: mi.Context, cycles: float) -> int:
    return 1 if cycles < _WORTH_WAKING_CYCLES else min(ctx.threads, int(cycles / _WORTH_A_THREAD_CYCLES))


def wanted_tasks(threads: int, cycles: float) -> int:
    """Enough to even out the threads' loads, without making the tasks trivial."""
    if threads == 1:
        return 1
    most, shortest = TASKS_PER_THREAD, _SHORTEST_TASK_CYCLES
    if threads > FITTED_THREADS:
        most, shortest = most // 2, _SHORTEST_TEAM_TASK_CYCLES
    return threads * max(min(most, int(cycles / threads / shortest)), 1)
