"""Groups that fill an odd number of half vectors."""

import numpy as np
import pytest

import miopen_py as mi
from operation_cases import pick


@pytest.mark.parametrize("filters", [24, 40])
def test_awkward_layers(filters, make_bench):
    bench, rng = make_bench(lanes=16), np.random.default_rng(filters)
    for number in range(24):
        groups, window = pick(rng, 2, 3, 5), (pick(rng, 1, 3, 3), pick(rng, 1, 2, 3, 5))
        problem = mi.ConvProblem(
            n=pick(rng, 1, 1, 2),
            c=groups * pick(rng, 2, 6, 16, 24),
            k=groups * filters,
            groups=groups,
            size=(pick(rng, 4, 7, 30), pick(rng, 6, 14, 150)),
            filter=window,
            stride=(pick(rng, 1, 1, 2), pick(rng, 1, 1, 3)),
            pad=(pick(rng, 0, 1, 4), pick(rng, 0, 1)),
            pad_end=(pick(rng, -1, 0, 1), pick(rng, -1, 1, 6)),
            layout="NHWC",
        )
        problem = problem.fuse(True, True, "leakyrelu", 0.2) if number % 2 else problem
        assert bench.check(problem, only=lambda solver: solver.name == "CpuPaired")
