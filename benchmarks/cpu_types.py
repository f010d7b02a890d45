"""fp16, bf16 and int8 against our own fp32, summed over a workload's layers.

python -m benchmarks.cpu_types resnet50
"""

from __future__ import annotations

from collections import Counter

import click
from tabulate import tabulate

import miopen_py as mi
from benchmarks.cpu_timing import keep_freed_memory, operands_of, our_call, race

DTYPES = ("fp32", "fp16", "bf16", "int8")


@click.command(help=__doc__)
@click.argument("workload")
@click.option("--direction", default="fwd", help="One or more of fwd, bwd and wrw, with commas.")
@click.option("--rounds", default=3)
@click.option("--layers", is_flag=True, help="Also print every layer's times.")
def main(workload: str, direction: str, rounds: int, layers: bool) -> None:
    keep_freed_memory()
    handle, rows = mi.Handle(db=":memory:"), []
    for each in direction.split(","):
        dtypes = DTYPES if each == "fwd" else DTYPES[:-1]
        for layout in ("NHWC", "NCHW"):
            totals: Counter[str] = Counter()
            for problem, count in mi.load_workload(workload, direction=each, layout=layout).items():
                typed = {dtype: problem.replace(dtype=dtype) for dtype in dtypes}
                times = race(
                    {dtype: our_call(p, handle, operands_of(p)) for dtype, p in typed.items()}, rounds
                )
                totals.update({dtype: count * ms for dtype, ms in times.items()})
                if layers:
                    print(problem.label(), *(f"{ms:.2f}" for ms in times.values()))
            rows.append(
                [each, layout, totals["fp32"], *(totals["fp32"] / totals[dtype] for dtype in dtypes[1:])]
            )
    print(tabulate(rows, ["Direction", "Layout", "fp32 ms", *DTYPES[1:]], tablefmt="github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
