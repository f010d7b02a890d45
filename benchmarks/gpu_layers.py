"""Every layer of several networks against cuDNN, tuned and untuned.

    python -m benchmarks.gpu_layers [SUITE ...]

Each layer's whole tuning space is checked and timed, as `tune` would, but against cuDNN's result rather
than the host's reference, which is many times quicker. The winners then race cuDNN. Backward data
leaves out a network's first layer. The last three suites need torchvision.
The output file keeps its rows of other suites, if they are from the same card and versions.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from tabulate import tabulate

import miopen_py as mi
from benchmarks.gpu_timing import RESULTS, check, cudnn_call, in_directions, operands_of, race_us, save, saved
from solvers.gpu.conv import SOLVERS

Row = dict[str, Any]
ALL_DIRECTIONS = ("fwd", "bwd", "wrw")
WEIGHT_SOLVERS = ("GpuWrwAtomic", "GpuWrwV3", "GpuWrwTwoStage")


class Suite(NamedTuple):
    network: str
    batch: int
    dtype: str
    layout: str
    directions: tuple[str, ...] = ALL_DIRECTIONS
    grouped_only: bool = False
    side: int = 0  # of the images, if the network is one of torchvision's


SUITES = {
    "resnet50-fp16-nhwc": Suite("resnet50", 128, "fp16", "NHWC"),
    "resnet50-bf16-nhwc": Suite("resnet50", 128, "bf16", "NHWC"),
    "resnet50-fp16-nchw": Suite("resnet50", 128, "fp16", "NCHW"),
    "resnet50-bf16-nchw": Suite("resnet50", 128, "bf16", "NCHW"),
    "mobilenetv2-depthwise": Suite("mobilenetv2", 128, "fp16", "NHWC", grouped_only=True),
    "resnext50-grouped": Suite("resnext50", 128, "fp16", "NHWC", grouped_only=True),
    "unet": Suite("unet", 8, "fp16", "NHWC", ("fwd",)),
    "resnet3d": Suite("resnet3d", 8, "fp16", "NHWC", ("fwd",)),
    "resnet50-batch1": Suite("resnet50", 1, "fp16", "NHWC", ("fwd",)),
    "resnet50-fp32": Suite("resnet50", 32, "fp32", "NHWC", ("fwd",)),
    "convnext-tiny": Suite("convnext_tiny", 128, "fp16", "NHWC", side=224),
    "regnety-grouped": Suite("regnet_y_400mf", 128, "fp16", "NHWC", grouped_only=True, side=224),
    "inception-v3": Suite("inception_v3", 128, "fp16", "NHWC", side=299),
}


@cache
def torchvision_layers(network: str, side: int) -> Counter[mi.ConvProblem]:
    import torchvision

    layers = Counter[mi.ConvProblem]()

    def note(conv: Any, inputs: Any) -> None:
        sizes = {"n": 1, "c": conv.in_channels, "k": conv.out_channels, "size": tuple(inputs[0].shape[2:])}
        geometry = {"filter": conv.kernel_size, "stride": conv.stride, "pad": conv.padding}
        layers[mi.ConvProblem(**sizes, **geometry, dilation=conv.dilation, groups=conv.groups)] += 1

    options = {"init_weights": False} if network == "inception_v3" else {}  # else it warns
    model = torchvision.models.get_model(network, **options).eval().to("meta")
    for module in model.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.register_forward_pre_hook(note)
    model(torch.empty(1, 3, side, side, device="meta"))
    return layers


def layers_of(suite: Suite) -> Iterator[tuple[mi.ConvProblem, int]]:
    layers = torchvision_layers(suite.network, suite.side) if suite.side else mi.load_workload(suite.network)
    fields: dict[str, Any] = {"n": suite.batch, "dtype": suite.dtype, "layout": suite.layout}
    for problem, count in in_directions(layers, suite.directions):
        if problem.groups > 1 or not suite.grouped_only:
            yield problem.replace(**fields), count


def tuning_space(problem: mi.ConvProblem, ctx: mi.Context) -> Iterator[tuple[mi.Solver, mi.Config]]:
    for solver in (solver_class() for solver_class in SOLVERS):
        if solver.algorithm not in ("naive", "vendor", "unfused") and solver.IsApplicable(ctx, problem):
            yield from ((solver, config) for config in solver.GetConfigs(ctx, problem))


def compile_all(problems: Iterable[mi.ConvProblem], ctx: mi.Context) -> None:
    plans = (
        solver.GetSolution(ctx, problem, config)
        for problem in problems
        for solver, config in tuning_space(problem, ctx)
    )
    ctx.target.runtime.compile([kernel for plan in plans for kernel in plan.kernels])


def measure(
    problem: mi.ConvProblem, ctx: mi.Context, handle: mi.Handle, rounds: int
) -> tuple[Row, list[Row]]:
    operands = first, second, out = operands_of(problem, handle)
    cudnn, runtime = cudnn_call(problem, operands), handle.target.runtime
    expected = cudnn()

    def checked(name: str, config: mi.Config | None) -> Callable[[], Any]:
        """Like cuDNN's, the call that is timed allocates its result."""
        solution = mi.find_convolution(problem, handle, solver=name, config=config)
        runtime.poison(out)
        check(problem, solution, solution(first, second, out=out), expected)
        return partial(solution, first, second)

    trials = [
        {"solver": solver.name, "config": config, **race_us(handle, {"us": checked(solver.name, config)}, 1)}
        for solver, config in tuning_space(problem, ctx)
    ]
    trials.sort(key=lambda trial: trial["us"])
    untuned = mi.find_convolution(problem, handle)
    finalists = {"tuned": trials[0], "untuned": {"solver": untuned.solver, "config": untuned.config}}
    for name in WEIGHT_SOLVERS if problem.groups == 1 else ():  # narrow groups would take them seconds
        if best := next((trial for trial in trials if trial["solver"] == name), None):
            finalists[name] = best
    calls = {name: checked(pick["solver"], pick["config"]) for name, pick in finalists.items()}
    times = race_us(handle, {"cudnn": cudnn, **calls, "vendor": checked("GpuVendor", None)}, rounds)
    pick = " ".join(map(str, [trials[0]["solver"], *trials[0]["config"].values()]))
    return {"layer": problem.label(), "direction": problem.direction, "pick": pick, "us": times}, trials


def summary(rows: list[Row]) -> str:
    def total(chosen: list[Row], *names: str) -> float:
        return sum(row["count"] * min(row["us"][name] for name in names) for row in chosen)

    lines = []
    for suite in dict.fromkeys(row["suite"] for row in rows):
        directions = SUITES[suite].directions
        for direction in (*directions, "all") if len(directions) > 1 else directions:
            chosen = [row for row in rows if row["suite"] == suite and direction in ("all", row["direction"])]
            cudnn, tuned = total(chosen, "cudnn"), total(chosen, "tuned")
            worst = min(total([row], "cudnn") / total([row], "tuned", "vendor") for row in chosen)
            figures = [
                cudnn / tuned,
                cudnn / total(chosen, "untuned"),
                cudnn / total(chosen, "tuned", "vendor"),
                worst,
            ]
            three = (
                total(chosen, WEIGHT_SOLVERS[0]) / total(chosen, *WEIGHT_SOLVERS)
                if all(WEIGHT_SOLVERS[0] in row["us"] for row in chosen)
                else None
            )
            lines.append([suite, direction, round(cudnn), round(tuned), *figures, three])
    headers = [
        "Suite",
        "Direction",
        "cuDNN µs",
        "Ours µs",
        "Tuned",
        "Untuned",
        "With vendor",
        "Worst layer with vendor",
    ]
    return tabulate(lines, [*headers, "Original wrw over best"], "github", floatfmt=".2f")


@click.command(help=__doc__)
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--rounds", default=7)
@click.option("--output", type=Path, default=RESULTS / "layers.json")
@click.option("--trials", "trials_path", type=Path, help="Also write every config's time here.")
def main(suites: tuple[str, ...], rounds: int, output: Path, trials_path: Path | None) -> None:
    handle = mi.Handle("gpu", ":memory:")
    ctx = mi.Context(target=handle.target, threads=1, find=partial(mi.find_convolution, handle=handle))
    layers = [(suite, *layer) for suite in suites or SUITES for layer in layers_of(SUITES[suite])]
    compile_all([problem for _, problem, _ in layers], ctx)
    rows = [row for row in saved(output, handle).get("layers", []) if suites and row["suite"] not in suites]
    for suite, problem, count in layers:
        row, trials = measure(problem, ctx, handle, rounds)
        rows.append({"suite": suite, "count": count, **row})
        rows.sort(key=lambda row: list(SUITES).index(row["suite"]))
        save({"layers": rows}, output, handle)
        if trials_path:
            with trials_path.open("a") as lines:
                lines.writelines(json.dumps({"key": problem.key, **trial}) + "\n" for trial in trials)
    print(summary(rows))


if __name__ == "__main__":
    main()
