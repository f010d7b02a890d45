"""What a learned ranker knows about a canonical convolution."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from miopen_py.problems.conv.problem import ConvProblem

_WIDEST_TILE = 128


def features(problem: ConvProblem) -> dict[str, float | str]:
    n, c, k = problem.n, problem.c // problem.groups, problem.k // problem.groups
    inputs, outputs, taps = (math.prod(sides) for sides in (problem.size, problem.out_size, problem.filter))
    rows, columns, depth = {
        "fwd": (n * outputs, k, c * taps),
        "bwd": (n * inputs, c, k * taps),
        "wrw": (k, c * taps, n * outputs),
    }[problem.direction]
    described: dict[str, float | str] = {
        "direction": problem.direction,
        "dtype": problem.dtype,
        "layout": problem.layout,
        "rank": f"{problem.rank}D",
        "weights": "constant" if problem.constant_weights else "changing",
        "n": n,
        "c": problem.c,
        "k": problem.k,
        "groups": problem.groups,
        "c per group": c,
        "k per group": k,
        "fewer channels": min(c, k),
        "more channels": max(c, k),
        "c times k": c * k,
        "c over k": c / k,
        "input pixels": inputs,
        "output pixels": outputs,
        "taps": taps,
        "flops": problem.flops,
        "flops per image": problem.flops / max(n, 1),
        "bytes": problem.traffic,
        "flops per byte": problem.flops / problem.traffic,
        "x elements": n * problem.c * inputs,
        "y elements": n * problem.k * outputs,
        "w elements": problem.k * c * taps,
        "GEMM rows": rows,
        "GEMM columns": columns,
        "GEMM depth": depth,
        "GEMM outputs": rows * columns,
        "GEMM rows over columns": rows / columns,
        "GEMM depth over outputs": depth / max(rows * columns, 1),
    }
    for field in ("size", "out_size", "filter", "stride", "pad", "dilation"):
        sides = (*[int(field != "pad")] * (3 - problem.rank), *getattr(problem, field))
        described |= {
            f"{field} {axis}": side for axis, side in zip(("depth", "height", "width"), sides, strict=True)
        }
    divisible = {
        "n": n,
        "c": c,
        "k": k,
        "width": problem.size[-1],
        "pixels": outputs,
        "rows": rows,
        "depth": depth,
    }
    return described | {
        f"twos in {name}": math.log2(math.gcd(v, _WIDEST_TILE)) for name, v in divisible.items()
    }
