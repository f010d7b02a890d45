"""What a model has gained, and where its time goes now."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from miopen_py.graph.report import Benchmark
from miopen_py.torch import compat
from miopen_py.torch.session import Session

_WARM_UP_CALLS, _FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 5, 5, 200, 2.0


def measure(session: Session, original: Callable[[], Any], fast: Callable[[], Any]) -> Benchmark:
    steps: dict[tuple[str, str], float] = defaultdict(float)

    def timer(name: str, solver: str, step: Callable[[], Any]) -> Any:
        ms, result = _timed(step)
        steps[name, solver] += ms
        return result

    for _ in range(_WARM_UP_CALLS):
        fast()
    results = []
    for side in (original, fast):
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            results.append(
                [t.double() for t in compat.flatten(side())[0] if torch.is_tensor(t) and t.numel()]
            )
    gaps = [
        float((a - b).abs().max() / a.abs().max().clamp(1e-30)) if a.shape == b.shape else torch.inf
        for a, b in zip(*results, strict=True)
    ]
    rounds, end = list[tuple[float, float]](), time.monotonic() + _SECONDS
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < _MOST_ROUNDS and time.monotonic() < end):
        rounds.append((_timed(original)[0], _timed(fast)[0]))
    session.layers.timer = timer
    try:
        whole = _timed(fast)[0]
    finally:
        session.layers.timer = None
    steps["Python, and what it runs outside any graph", "PyTorch"] = whole - sum(steps.values())
    listed = sorted(((*key, ms) for key, ms in steps.items()), key=lambda row: -row[2])
    before, now = (statistics.median(times) for times in zip(*rounds, strict=True))
    return Benchmark(
        before, now, float(torch.tensor([0.0, *gaps]).max()), listed, list(session.report()._notes())
    )


def _timed(work: Callable[[], Any]) -> tuple[float, Any]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start, result = time.perf_counter(), work()
    wait()
    return (time.perf_counter() - start) * 1e3, result
