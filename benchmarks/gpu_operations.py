"""The operations between convolutions on a GPU, beside Inductor's kernels and a plain copy.

    python -m benchmarks.gpu_operations [--every-config] [--only WORD]

The tensors are those of real models, in bf16 with channels last. All sides are timed by graph replay in
turn, so tensors that fit the card's cache stay there, as they do between a model's layers.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn import functional

import miopen_py as mi
from benchmarks.gpu_timing import RESULTS, race_us, save
from miopen_py import internal
from miopen_py.internal import Term, View
from solvers.gpu.ops.solvers import SOLVERS

_SILU = Term("silu", (0,))
_TYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Case(NamedTuple):
    problem: Any
    peer: Callable[..., torch.Tensor]  # of the problem's operands, with a result in the same order


def _images(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda x, *rest: function(x.movedim(-1, 1), *rest).movedim(1, -1).contiguous()


def group_norm(n: int, side: int, c: int) -> Case:
    problem = internal.NormProblem(
        n=n, pixels=side * side, c=c, groups=32, eps=1e-6, activation=_SILU, dtype="bf16"
    )
    norm = _images(lambda x, *factors: functional.silu(functional.group_norm(x, 32, *factors, 1e-6)))
    return Case(problem, lambda x, w, b: norm(x.view(n, side, side, c), w.to(x.dtype), b.to(x.dtype)))


def layer_norm(rows: int, c: int) -> Case:
    problem = internal.NormProblem(n=rows, pixels=1, c=c, groups=1, eps=1e-6, dtype="bf16")
    return Case(problem, lambda x, w, b: functional.layer_norm(x.float(), (c,), w, b, 1e-6).to(x.dtype))


def rms_norm(rows: int, c: int) -> Case:
    problem = internal.NormProblem(
        n=rows, pixels=1, c=c, groups=1, eps=1e-6, centred=False, activation=_SILU, dtype="bf16"
    )
    return Case(
        problem,
        lambda x, w, b: functional.silu(functional.rms_norm(x.float(), (c,), w, 1e-6) + b).to(x.dtype),
    )


def _map(shape: tuple[int, ...], others: list[View], *terms: Term) -> Any:
    inputs = (View.dense(shape, "bf16"), *others)
    return internal.ElementwiseProblem(shape=shape, inputs=inputs, expression=terms, dtype="bf16")


def add(size: int) -> Case:
    return Case(_map((size,), [View.dense((size,), "bf16")], Term("add", (0, 1))), lambda x, y: x + y)


def excite(n: int, pixels: int, c: int) -> Case:
    gate = View(n * c, 0, (c, 0, 1), "bf16")
    problem = _map((n, pixels, c), [gate], Term("logistic", (1,)), Term("mul", (0, 2)))
    return Case(problem, lambda x, s: x.view(n, pixels, c) * s.view(n, 1, c).sigmoid())


def batch_norm_relu(rows: int, c: int) -> Case:
    factors = [View(c, 0, (0, 1), "fp32")] * 2
    problem = _map((rows, c), factors, Term("mul", (0, 1)), Term("add", (3, 2)), Term("relu", (4,)))
    return Case(problem, lambda x, a, b: (x.view(rows, c) * a + b).relu().to(x.dtype))


def geglu(rows: int, c: int) -> Case:
    halves = [View(2 * rows * c, offset, (2 * c, 1), "bf16") for offset in (0, c)]
    terms = (Term("gelu", (1,)), Term("mul", (0, 2)))
    problem = internal.ElementwiseProblem(shape=(rows, c), inputs=halves, expression=terms, dtype="bf16")
    return Case(problem, lambda x, y: x.view(rows, -1)[:, :c] * functional.gelu(y.view(rows, -1)[:, c:]))


def to_channels_last(n: int, pixels: int, c: int) -> Case:
    source = View(n * c * pixels, 0, (c * pixels, 1, pixels), "bf16")
    problem = internal.CopyProblem(shape=(n, pixels, c), source=source, dtype="bf16")
    return Case(problem, lambda x: x.view(n, c, pixels).transpose(1, 2).contiguous())


def concat(rows: int, *widths: int) -> Case:
    inputs = [View.dense((rows, width), "bf16") for width in widths]
    problem = internal.ConcatProblem(rows=rows, widths=widths, inputs=inputs, dtype="bf16")
    return Case(problem, lambda *parts: torch.cat([part.view(rows, -1) for part in parts], 1))


def mean(n: int, pixels: int, c: int) -> Case:
    problem = internal.ReduceProblem(outer=n, length=pixels, inner=c, op="mean", dtype="bf16")
    return Case(problem, lambda x: x.mean(1))


def pool(mode: str, n: int, side: int, c: int, window: int) -> Case:
    geometry: dict[str, Any] = {"window": (window,) * 2, "stride": (2, 2), "pad": (window % 2,) * 2}
    problem = internal.PoolProblem(n=n, c=c, size=(side, side), mode=mode, dtype="bf16", **geometry)
    function = functional.max_pool2d if mode == "max" else functional.avg_pool2d
    return Case(problem, _images(lambda x: function(x, window, 2, window % 2)))


def upsample(mode: str, n: int, side: int, c: int) -> Case:
    sizes: dict[str, Any] = {"size": (side, side), "out_size": (2 * side, 2 * side), "scales": (0.5, 0.5)}
    problem = internal.ResizeProblem(n=n, c=c, mode=mode, dtype="bf16", **sizes)
    name = "bilinear" if mode == "linear" else mode
    return Case(problem, _images(lambda x: functional.interpolate(x, scale_factor=2.0, mode=name)))


CASES = {
    "decoder group norm 1024": group_norm(1, 1024, 128),
    "decoder group norm 256": group_norm(1, 256, 512),
    "decoder add": add(256 * 512 * 512),
    "decoder upsample": upsample("nearest", 1, 512, 256),
    "u-net group norm 64": group_norm(2, 64, 320),
    "u-net group norm 16": group_norm(2, 16, 1280),
    "u-net layer norm": layer_norm(8192, 320),
    "u-net geglu": geglu(8192, 1280),
    "u-net concat": concat(8192, 640, 320),
    "convnext layer norm 56": layer_norm(128 * 56 * 56, 96),
    "convnext layer norm 14": layer_norm(128 * 14 * 14, 384),
    "wan rms norm": rms_norm(4 * 480 * 832, 96),
    "efficientnet mean 112": mean(128, 112 * 112, 32),
    "efficientnet mean 56": mean(128, 56 * 56, 144),
    "efficientnet mean 7": mean(128, 49, 1152),
    "efficientnet excite": excite(128, 56 * 56, 144),
    "densenet batch norm": batch_norm_relu(64 * 28 * 28, 480),
    "densenet concat": concat(64 * 28 * 28, 128, *[32] * 12),
    "densenet average pool": pool("avg", 64, 56, 128, 2),
    "resnet max pool": pool("max", 128, 112, 64, 3),
    "resnet image layout": to_channels_last(128, 224 * 224, 3),
    "feature layout": to_channels_last(1, 512 * 512, 256),
    "segformer resize": upsample("linear", 16, 64, 256),
}


def _inputs(problem: mi.Problem) -> list[torch.Tensor]:
    return [torch.randn(o.shape, dtype=_TYPES[o.dtype], device="cuda") for o in problem.operands[:-1]]


def _inductor(case: Case, inputs: list[torch.Tensor]) -> Callable[[], torch.Tensor]:
    torch.compiler.reset()  # cases share their code, and Dynamo would give up after a few
    call = partial(torch.compile(case.peer, dynamic=False, fullgraph=True), *inputs)
    call()
    return call


def _solutions(handle: mi.Handle, problem: mi.Problem, every_config: bool) -> dict[str, mi.Solution]:
    untuned = mi.find_convolution(problem, handle)
    solver = next(solver() for solver in SOLVERS if solver.name == untuned.solver)
    others = list(solver.GetConfigs(handle.engine.context, problem))[1:] if every_config else []
    named = {str(c): mi.find_convolution(problem, handle, solver=untuned.solver, config=c) for c in others}
    return {"ours": untuned, **named}


def _compile(names: list[str], every_config: bool) -> None:
    """Fills both sides' caches."""
    with mi.Handle("gpu", ":memory:") as handle:
        for name in names:
            _inductor(CASES[name], _inputs(CASES[name].problem))
            for solution in _solutions(handle, CASES[name].problem, every_config).values():
                solution.compile()


def measure(handle: mi.Handle, case: Case, every_config: bool) -> dict[str, Any]:
    problem, inputs = case.problem, _inputs(case.problem)
    calls: dict[str, Callable[[], Any]] = {
        name: partial(solution, *inputs)
        for name, solution in _solutions(handle, problem, every_config).items()
    }
    exact = case.peer(*(tensor.float() for tensor in inputs)).flatten()
    error = max(float((call().flatten() - exact).abs_().max() / exact.abs().max()) for call in calls.values())
    source, copied = torch.randn(2, problem.traffic // 32 * 4, device="cuda")
    calls |= {"inductor": _inductor(case, inputs), "copy": partial(copied.copy_, source)}
    return {"error": error, "bytes": problem.traffic, "us": race_us(handle, calls, rounds=5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-config", action="store_true", help="also time what tuning could pick")
    parser.add_argument("--only", default="", help="the cases whose name has this word")
    parser.add_argument("--out", type=Path, default=RESULTS / "operations.json")
    arguments = parser.parse_args()
    names = [name for name in CASES if arguments.only in name]
    processes = min(internal.default_threads(), math.ceil(len(names) / 2))
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as compilers:
        shares = [names[first::processes] for first in range(processes)]
        list(compilers.map(partial(_compile, every_config=arguments.every_config), shares))

    rows = []
    with mi.Handle("gpu", ":memory:") as handle:
        print(f"{'':26}{'ours, us':>10}{'Inductor':>10}{'copy':>8}{'ratio':>7}{'error':>8}  other configs")
        for name in names:
            rows.append(row := {"case": name, **measure(handle, CASES[name], arguments.every_config)})
            ours, *others, peer, copy = row["us"].values()
            print(
                f"{name:26}{ours:10.1f}{peer:10.1f}{copy:8.1f}{peer / ours:7.2f}{row['error']:8.4f} ", *others
            )
        ratio = statistics.geometric_mean(row["us"]["inductor"] / row["us"]["ours"] for row in rows)
        print(f"geometric mean against Inductor: {ratio:.2f}")
        save({"rows": rows}, arguments.out, handle)


if __name__ == "__main__":
    main()
