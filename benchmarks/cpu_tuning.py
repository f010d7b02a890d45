"""The WTI picks against the tuned ones, timed side by side after tuning.

python -m benchmarks.cpu_tuning resnet50 mobilenetv2 --batch 8
"""

from __future__ import annotations

import time

import click

import miopen_py as mi
from benchmarks.cpu_networks import layers_as
from benchmarks.cpu_timing import keep_freed_memory, operands_of, our_call, race


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, required=True)
@click.option("--direction", default="fwd")
@click.option("--layout", default="NHWC")
@click.option("--batch", default=8)
@click.option("--rounds", default=3)
def main(workloads: list[str], direction: str, layout: str, batch: int, rounds: int) -> None:
    keep_freed_memory()
    for name in workloads:
        layers = layers_as(name, n=batch, direction=direction, layout=layout)
        handles = {"untuned": mi.Handle(db=":memory:"), "tuned": mi.Handle(db=":memory:")}
        start = time.perf_counter()
        mi.tune([problem for problem, _ in layers], handles["tuned"])
        seconds, totals = time.perf_counter() - start, dict.fromkeys(handles, 0.0)
        for problem, count in layers:
            operands = operands_of(problem)
            times = race(
                {side: our_call(problem, handle, operands) for side, handle in handles.items()}, rounds
            )
            totals = {side: totals[side] + count * times[side] for side in handles}
        untuned, tuned = totals.values()
        print(f"{name} {direction} {layout} batch {batch}, tuned in {seconds:.0f} s:", end=" ")
        print(f"{untuned:.1f} ms untuned, {tuned:.1f} ms tuned, {untuned / tuned:.2f}x", flush=True)


if __name__ == "__main__":
    main()
