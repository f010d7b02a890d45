"""What a call costs besides its arithmetic: the time of tiny convolutions or, given workloads, memory.

python -m benchmarks.cpu_overheads [WORKLOAD...]
"""

from __future__ import annotations

import itertools
import multiprocessing
import re
from pathlib import Path

import click
import numpy as np
from tabulate import tabulate

import miopen_py as mi
from benchmarks.cpu_timing import operands_of, our_call, race, torch_call

TINY = ((1, 5), (4, 8), (16, 8), (32, 14))  # channels and side of a 3x3 layer


def tiny_calls() -> str:
    handle, rows = mi.Handle(db=":memory:"), []
    for channels, side in TINY:
        for layout in ("NCHW", "NHWC"):
            problem = mi.ConvProblem(
                n=1, c=channels, k=channels, size=(side, side), filter=3, pad=1, layout=layout
            )
            operands = operands_of(problem)
            ms = race(
                {"ours": our_call(problem, handle, operands), "peer": torch_call(problem, operands)}, 31
            )
            rows.append([problem.label(), 1e3 * ms["ours"], 1e3 * ms["peer"], ms["peer"] / ms["ours"]])
    return tabulate(rows, ["Problem", "Ours, µs", "PyTorch, µs", "Ratio"], tablefmt="github", floatfmt=".2f")


def _status_mb(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def extra_memory_mb(problem: mi.ConvProblem) -> float:
    """How far a process's first call raises its peak memory, besides the declared workspace."""
    solution = mi.find_convolution(problem, mi.Handle(db=":memory:")).compile()
    first, second, out = (np.ones(operand.shape, np.float32) for operand in problem.operands)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_mb("VmRSS")
    solution(first, second, out=out)
    return _status_mb("VmHWM") - before - solution.workspace / 2**20


def memory(workloads: list[str]) -> str:
    rows = []
    # Load LLVM once, rather than in every child.
    mi.find_convolution(mi.ConvProblem(n=1, c=8, k=8, size=8, filter=3), mi.Handle(db=":memory:")).compile()
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as processes:
        for name, batch in itertools.product(workloads, (8, 80)):
            layers = dict.fromkeys(mi.load_workload(name, batch=batch))
            problems = [
                layer.replace(direction=direction, layout=("NCHW", "NHWC")[index % 2])
                for index, layer in enumerate(layers)
                for direction in ("fwd", "bwd", "wrw")
            ]
            extras = processes.map(extra_memory_mb, problems, chunksize=1)
            rows.append([name, batch, max(extras), problems[np.argmax(extras)].label()])
    return tabulate(rows, ["Workload", "Batch", "Most MB", "Layer"], tablefmt="github", floatfmt=".0f")


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1)
def main(workloads: list[str]) -> None:
    print(memory(workloads) if workloads else tiny_calls())


if __name__ == "__main__":
    main()
