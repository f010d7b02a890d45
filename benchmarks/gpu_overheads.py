"""What the GPU path costs besides its kernels: host time per call, selection, and unseen shapes.

python -m benchmarks.gpu_overheads
"""

from __future__ import annotations

import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import miopen_py as mi
from benchmarks.cpu_unseen import random_layer
from benchmarks.gpu_timing import RESULTS, cudnn_call, operands_of, save

_CALLS = 50  # few enough that the card's queue never fills


def host_us(handle: mi.Handle, calls: dict[str, Callable[[], Any]], rounds: int = 9) -> dict[str, float]:
    """Median time for a call to return, its result's allocation included."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            handle.target.runtime.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS):
                call()
            samples[name].append((time.perf_counter() - start) / _CALLS * 1e6)
    return {name: statistics.median(times) for name, times in samples.items()}


def host_time(batch: int, layout: str) -> dict[str, Any]:
    """The mean over ResNet-50's forward calls."""
    handle, totals = mi.Handle("gpu", ":memory:"), Counter[str]()
    workload = mi.load_workload("resnet50", batch=batch, dtype="fp16", layout=layout)
    calls = sum(count for _, count in workload.items())
    misses = []
    for problem, count in workload.items():
        start = time.perf_counter()
        solution = mi.find_convolution(problem, handle)
        misses.append((time.perf_counter() - start) * 1e6)
        operands = operands_of(problem, handle)
        both = {"ours_us": partial(solution, *operands[:2]), "conv2d_us": cudnn_call(problem, operands)}
        totals.update({name: us * count / calls for name, us in host_us(handle, both).items()})
    means = {name: round(us, 1) for name, us in totals.items()}
    return {"batch": batch, "layout": layout, **means, "miss_us": round(statistics.median(misses))}


def miss_in_a_row(layout: str) -> dict[str, Any]:
    """The median over ResNet-50's layers at many batch sizes, with no other work between them."""
    handle, times = mi.Handle("gpu", ":memory:"), []
    for batch in range(2, 129, 6):
        for problem in mi.load_workload("resnet50", batch=batch, dtype="fp16", layout=layout):
            start = time.perf_counter()
            mi.find_convolution(problem, handle)
            times.append((time.perf_counter() - start) * 1e6)
    return {"layout": layout, "miss_us": round(statistics.median(times))}


def unseen_shapes(shapes: int, layout: str) -> dict[str, Any]:
    rng = random.Random(0)
    problems = [random_layer(rng).replace(dtype="fp16", layout=layout) for _ in range(shapes)]
    with tempfile.TemporaryDirectory() as cache:
        handle = mi.Handle("gpu", ":memory:", exclude=["vendor"], cache_dir=cache)
        solutions = [mi.find_convolution(problem, handle).compile() for problem in problems]
    return {
        "layout": layout,
        "compiles": handle.stats.compiles,
        "measurements": handle.stats.measurements,
        "on_naive": sum(solution.algorithm == "naive" for solution in solutions),
    }


@click.command(help=__doc__)
@click.option("--shapes", default=200)
@click.option("--output", type=Path, default=RESULTS / "overheads.json")
def main(shapes: int, output: Path) -> None:
    handle = mi.Handle("gpu", ":memory:")
    results = {"host": [host_time(*case) for case in ((128, "NHWC"), (128, "NCHW"), (1, "NHWC"))]}
    results["misses_in_a_row"] = [miss_in_a_row(layout) for layout in ("NHWC", "NCHW")]
    save(results, output, handle)
    results["unseen"] = [unseen_shapes(shapes, layout) for layout in ("NHWC", "NCHW")]
    save(results, output, handle)
    print(output.read_text())


if __name__ == "__main__":
    main()
