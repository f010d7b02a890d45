"""A replayed chain of small layers, and fused layers beside PyTorch's three calls."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

import miopen_py as mi
from benchmarks.model_sections import Row, compared
from benchmarks.model_timing import race

_CAPTURES = {"captured": "+convolution", "default": None}


def _handle(options: Namespace, problems: list[mi.ConvProblem]) -> mi.Handle:
    handle = mi.Handle(
        options.target, ":memory:" if options.budget is None else options.db, exclude=["vendor"]
    )
    if options.budget:
        mi.tune(problems, handle, budget_s=options.budget)
    return handle


def replay(options: Namespace, capture: str) -> tuple[Row, str]:
    """Fifty 1x1 layers of 32,768 FLOP on the CPU, or 3x3 layers of 14 MFLOP on a GPU, in a command buffer."""
    if options.target == "gpu":
        problem = mi.ConvProblem(n=1, c=64, k=64, size=(14, 14), filter=3, pad=1, dtype="fp16", layout="NHWC")
    else:
        problem = mi.ConvProblem(n=1, c=16, k=16, size=(8, 8), filter=1, layout="NHWC")
    handle = _handle(options, [problem])
    inputs, upload = problem.sample(np.random.default_rng(0)), handle.target.runtime.upload
    w, arrays = upload(inputs["w"]), [upload(inputs["x"]) for _ in range(51)]

    def chain(call: Callable[..., object]) -> None:
        for x, y in itertools.pairwise(arrays):
            call(x, w, out=y)

    solution, buffer = mi.find_convolution(problem, handle), mi.CommandBuffer(handle, _CAPTURES[capture])
    chain(partial(buffer.add, solution))
    times = race({"one by one": partial(chain, solution), "buffer": buffer.run}, options.rounds)
    return {"ms": times}, compared(times, "one by one")


def fused(options: Namespace, network: str) -> tuple[Row, str]:
    """Convolution, bias and ReLU on a GPU, summed over a built-in network's layers in fp16 at batch 128."""
    layers = mi.load_workload(network, batch=options.batch or 128, dtype="fp16", layout="NHWC")
    problems = [plain.replace(constant_weights=True).fuse(bias=True, activation="relu") for plain in layers]
    handle, totals = _handle(options, problems), {"eager": 0.0, "ours": 0.0}
    torch.backends.cudnn.benchmark = True
    for problem, (_, count) in zip(problems, layers.items(), strict=True):
        shapes = problem.x_shape, problem.w_shape, problem.k
        x, w, bias = (torch.randn(shape, device="cuda", dtype=torch.half) for shape in shapes)
        given = (x.movedim(-1, 1), w.movedim(-1, 1), bias, problem.stride, problem.pad, 1, problem.groups)
        calls = {
            "eager": lambda given=given: F.conv2d(*given).relu_(),
            "ours": partial(mi.find_convolution(problem, handle), x, w, bias=bias),
        }
        for call in calls.values():
            call()
        for name, time_ms in race(calls, options.rounds).items():
            totals[name] += count * time_ms
    return {"ms": totals}, compared(totals, "eager")
