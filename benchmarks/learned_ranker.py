"""The learned ranker on MIOpen's own find-dbs: its quality on held-out layers, and the cost of a miss.

python benchmarks/learned_ranker.py gfx942130.HIP.fdb.txt.bz2 [...]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path

from tabulate import tabulate

import miopen_py as mi

MISSES = 500


def miss_ms(handle: mi.Handle) -> float:
    """ResNet-50's layers at batch sizes that no record has."""
    layers = mi.load_workload("resnet50", dtype="fp16", direction="all")
    times = []
    for problem in [layer.replace(n=n) for n in range(37, 100, 2) for layer in layers][:MISSES]:
        start = time.perf_counter()
        solution = mi.find_convolution(problem, handle)
        if solution.source == "learned":
            times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure(find_db: Path) -> list[object]:
    with tempfile.TemporaryDirectory() as directory:
        handle = mi.Handle(find_db.name.partition(".")[0], Path(directory, "find.db"), system_db=find_db)
        start = time.perf_counter()
        report = mi.learn(handle)
        seconds = time.perf_counter() - start
        miss = miss_ms(handle.replace(system_db=None, heuristic="learned"))
    qualities = [f"{q.best_solver:.1%} / {q.slowdown:.3f}" for q in (report.learned, report.wti)]
    return [report.target, report.records, report.held_out, *qualities, f"{seconds:.0f} s", f"{miss:.2f} ms"]


if __name__ == "__main__":
    headers = ["Target", "Records", "Held out", "Learned", "WTI", "`learn`", "A miss"]
    print(tabulate([measure(Path(name)) for name in sys.argv[1:]], headers, tablefmt="github"))
