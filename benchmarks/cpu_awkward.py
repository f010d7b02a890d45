"""Shapes from public reports of slow convolutions, against PyTorch in the same type and its faster layout.

python -m benchmarks.cpu_awkward
"""

from __future__ import annotations

import json
from pathlib import Path

import click
import torch

import miopen_py as mi
from benchmarks.cpu_timing import keep_freed_memory, operands_of, our_call, race, torch_call

REPORTS = Path(__file__).parents[1] / "tests" / "solvers" / "cpu" / "slow-convolutions.jsonl"


def reported() -> list[mi.ConvProblem]:
    reports = map(json.loads, REPORTS.read_text().splitlines())
    return [mi.ConvProblem(**{name: each[name] for name in each.keys() - {"kind"}}) for each in reports]


@click.command(help=__doc__)
@click.option("--only", default="", help="Only the shapes whose label contains this text.")
@click.option("--rounds", default=3)
def main(only: str, rounds: int) -> None:
    keep_freed_memory()
    handle = mi.Handle(db=":memory:", threads=torch.get_num_threads())
    for problem in reported():
        if only not in problem.label():
            continue
        calls = {"ours": our_call(problem, handle, operands_of(problem))}
        for layout in ("NHWC", "NCHW"):
            laid_out = problem.replace(layout=layout)
            calls[layout] = torch_call(laid_out, operands_of(laid_out))
        times, solver = race(calls, rounds), mi.find_convolution(problem, handle).solver
        ours = times.pop("ours")
        print(f"{problem.label()}: {solver}, {ours:.3f} ms, {min(times.values()) / ours:.2f}x", flush=True)


if __name__ == "__main__":
    main()
