"""How many measurements to take, and what to make of them. A time is the fastest of its measurements."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence

Timer = Callable[[], float]

_FEWEST, _MOST, _ENOUGH_S, _PLENTY_S = 4, 25, 0.03, 1.0
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_ROUNDS_S = 7, 31, 0.25
_NOISE_FLOOR, _NOISE_CEILING = 0.01, 0.1


def best_time(timer: Timer, to_beat_ms: float = math.inf) -> float:
    """Stops early on a candidate that is far behind `to_beat_ms`."""
    start, best = time.perf_counter(), math.inf
    for taken in range(1, _MOST + 1):
        best = min(best, timer())
        spent = time.perf_counter() - start
        hopeless = best > to_beat_ms * (3 if taken == 1 else 1.5) and spent > 1e-3
        if hopeless or spent > _PLENTY_S or (taken >= _FEWEST and spent > _ENOUGH_S):
            break
    return best


def interleaved(timers: Sequence[Timer], limit_s: float) -> list[list[float]]:
    """Each timer's measurements, taken in turns so that a slow spell of the machine hits all alike."""
    start = time.perf_counter()
    measurements: list[list[float]] = [[] for _ in timers]
    for turn in range(_MOST_ROUNDS):
        for offset in range(len(timers)):
            index = (turn + offset) % len(timers)
            measurements[index].append(timers[index]())
        spent = time.perf_counter() - start
        if spent * (turn + 2) / (turn + 1) > limit_s or (turn >= _FEWEST_ROUNDS and spent > _ENOUGH_ROUNDS_S):
            break
    return measurements


def noise(measurements: Sequence[Sequence[float]]) -> float:
    """How far, as a fraction, the fastest measurement stands from the lower quartile."""
    spreads = [sorted(times)[len(times) // 4] / min(times) - 1 for times in measurements if min(times) > 0]
    return min(max(statistics.fmean(spreads or [0]), _NOISE_FLOOR), _NOISE_CEILING)
