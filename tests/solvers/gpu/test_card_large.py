"""On the card, at full size: reported problems, and tensors past 32-bit offsets and the grid's limits."""

import fcntl
import itertools
import math
import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

import gpu_cases
import miopen_py as mi

pytestmark = pytest.mark.gpu

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SMALL_FLOPS = 2e10
SMALL_BYTES = 1 << 28


def plain(tensor, problem):
    """With channels second, whatever the layout."""
    return tensor.movedim(-1, 1) if problem.channels_last else tensor


def meeting(problem, axis, x=None, tap=None, y=None):
    """The coordinates of x, the filter and y that meet along one axis, given one of them."""
    taps = torch.arange(problem.filter[axis]) if tap is None else torch.tensor([tap])
    ys = torch.arange(problem.out_size[axis]) if y is None else torch.tensor([y])
    taps, ys = torch.meshgrid(taps, ys, indexing="ij")
    xs = ys * problem.stride[axis] - problem.pad[axis] + taps * problem.dilation[axis]
    valid = (xs >= 0) & (xs < problem.size[axis]) if x is None else xs == x
    return xs[valid], taps[valid], ys[valid]


def picked(tensor, coordinates):
    for axis, indices in enumerate(coordinates, tensor.dim() - len(coordinates)):
        tensor = tensor.index_select(axis, indices.to(tensor.device))
    return tensor.double()


def element(problem, first, second, index):
    """One element of the result in float64. Giving such inputs to the host's reference takes minutes."""
    outer, channel, *place = index
    given = {"fwd": "y", "bwd": "x", "wrw": "tap"}[problem.direction]
    xs, taps, ys = zip(*(meeting(problem, axis, **{given: at}) for axis, at in enumerate(place)), strict=True)
    c, k = problem.c // problem.groups, problem.k // problem.groups
    if problem.direction == "fwd":
        factors = picked(first[outer].narrow(0, channel // k * c, c), xs), picked(second[channel], taps)
    elif problem.direction == "bwd":
        filters = slice(channel // c * k, (channel // c + 1) * k)
        factors = picked(first[outer, filters], ys), picked(second[filters, channel % c], taps)
    else:
        factors = picked(first[:, outer], ys), picked(second[:, outer // k * c + channel], xs)
    return float((factors[0] * factors[1]).sum())


@contextmanager
def memory_for(problem):
    """Parallel test processes take turns with large problems."""
    with Path(os.environ["MIOPEN_PY_CACHE"], "large.lock").open("w") as lock:
        if problem.traffic > SMALL_BYTES:
            fcntl.flock(lock, fcntl.LOCK_EX)
        if 4 * problem.traffic > torch.cuda.mem_get_info()[0]:
            pytest.skip("too large for this card")
        try:
            yield
        finally:
            torch.cuda.empty_cache()


def check_every_solver(handle, problem):
    problem = problem.canonical()
    solutions = [each for each in mi.get_solutions(problem, handle) if each.algorithm != "vendor"]
    if problem.flops > SMALL_FLOPS:
        # The rest would take minutes: the naive solver, and dense tiles for a depthwise problem.
        solutions = solutions[: 2 if problem.groups > 1 else -1]
    assert [solution.compile() for solution in solutions]
    with memory_for(problem):
        check_solutions(problem, solutions, handle.target.runtime)


def check_solutions(problem, solutions, runtime):
    generator = torch.Generator("cuda").manual_seed(0)
    first, second = (
        torch.randn(operand.shape, device="cuda", dtype=TYPES[problem.dtype], generator=generator)
        for operand in problem.operands[:2]
    )
    out = torch.empty(problem.operands[2].shape, device="cuda", dtype=first.dtype)
    second *= max(math.sqrt(2 * out.numel() / problem.flops), 1 / 256)
    shape, rng = plain(out, problem).shape, torch.Generator().manual_seed(0)
    corners = [[0] * len(shape), [size - 1 for size in shape]]
    indices = corners + [[int(torch.randint(size, (), generator=rng)) for size in shape] for _ in range(14)]
    expected = [element(problem, plain(first, problem), plain(second, problem), index) for index in indices]

    witness = None
    for solution in solutions:
        solution(first, second, out=out.fill_(torch.nan))
        if witness is None:
            witness, bound = out.clone(), problem.tolerance("standard") * float(out.max().abs())
        actual = [float(plain(out, problem)[tuple(index)]) for index in indices]
        assert actual == pytest.approx(expected, abs=bound), solution
        # Catches any element that was never written, or on which two solvers disagree.
        assert runtime.largest_difference(out, witness)[0] <= 2 * bound, solution


@pytest.mark.parametrize("problem", list(gpu_cases.reported_problems()), ids=mi.ConvProblem.label)
def test_reported_convolutions(card, problem):
    check_every_solver(card, problem)


EXTREMES = {
    "past 2**31 elements": {"n": 9, "c": 64, "k": 64, "size": (2048, 1900)},
    "depthwise past 2**31 elements": {"n": 9, "c": 64, "k": 64, "groups": 64, "size": (2048, 1900)},
    "batch past 65535": {"n": 70_000, "c": 8, "k": 16, "size": (3, 3)},
    "groups past 65535": {"n": 2, "c": 140_000, "k": 140_000, "groups": 70_000, "size": (4, 4)},
}


@pytest.mark.parametrize(
    ("direction", "layout"), list(itertools.product(["fwd", "bwd", "wrw"], ["NHWC", "NCHW"]))
)
@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_sizes(card, extreme, direction, layout):
    fields = {"filter": 3, "pad": 1, "dtype": "bf16", "direction": direction, "layout": layout}
    check_every_solver(card, mi.ConvProblem(**fields, **EXTREMES[extreme]))
