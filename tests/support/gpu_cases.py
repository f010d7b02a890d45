"""Problems, imaginary cards and checks that the GPU tests share."""

import json
import random
import re
from pathlib import Path

import numpy as np

import miopen_py as mi
from gpu_cards import CARDS
from miopen_py.registry.plugins import problem_types
from miopen_py.selection.filters import Option
from miopen_py.tuning.bench import Bench
from solvers.gpu.conv import SOLVERS
from solvers.gpu.device.hardware import H100
from solvers.gpu.device.interpreter import InterpreterRuntime
from solvers.gpu.target import GpuTarget

BY_NAME = {solver.name: solver() for solver in SOLVERS}
ACTIVATIONS = [
    *["logistic", "tanh", "relu", "softrelu", "abs", "power", "clippedrelu", "leakyrelu", "elu"],
    *["gelu", "silu", "hardswish"],
]
REPORTED = Path(__file__).parent.parent / "solvers" / "cpu" / "reported-convolutions.jsonl"


RTX_3090, MI300X = CARDS["sm_89"], CARDS["gfx942"]


def imaginary(hardware=H100, **settings):
    """A handle that selects and plans for a card that is not there."""
    target = GpuTarget(hardware, InterpreterRuntime(), mi.Identity(name=f"gpu:{hardware.model}"))
    return mi.Handle(target, ":memory:", environ={}, **settings)


def context(handle):
    return handle.engine.context


def options(handle, name, problem):
    """Every config that a solver offers, each of which must pass the handle's filters."""
    filters, solver, canonical = handle.engine.filters, BY_NAME[name], problem.canonical()
    filters.reraise = True
    if type(problem) not in problem_types(type(solver)) or filters.refusal(solver, canonical) is not None:
        return []
    return [option for option in filters.options(solver, canonical) if isinstance(option, Option)]


def admitted(handle, name, problem, config):
    option = handle.engine.filters.admit(BY_NAME[name], problem.canonical(), config)
    assert isinstance(option, Option), option
    return option


def program(handle, option, problem):
    return option.solver.program(context(handle), problem.canonical(), option.config)


def faults(handle, cases):
    """Runs (problem, option) pairs against the reference, on NaN-filled outputs and workspace."""
    ctx, benches, found = context(handle), {}, []
    plans = [option.solver.GetSolution(ctx, problem.canonical(), option.config) for problem, option in cases]
    ctx.target.runtime.compile([kernel for plan in plans for kernel in getattr(plan, "kernels", ())])
    for number, (problem, option) in enumerate(cases):
        if problem not in benches:
            benches = {problem: Bench(ctx, problem)}
        if fault := benches[problem].check(option, bound=number % 3 == 1).fault:
            found.append(f"{option.solver.name} {option.config} on {problem.label()}: {fault}")
    return found


def fused(problem, activation):
    parameters = {"alpha": 1.5, "beta": 0.5, "gamma": 2.0} if activation == "power" else {}
    return problem.fuse(bias=True, residual=True, activation=activation, **parameters)


def random_problem(rng, tiny):
    """Of any rank, direction, type and layout. A tiny one suits the interpreter."""
    rank = rng.choice([1, 2, 2, 2, 3])

    def axes(*choices):
        return [rng.choice(choices) for _ in range(rank)]

    widths = [8, 16, 19, 24] if tiny else [8, 19, 24, 64, 72, 128, 200]
    sides = [3, 4, 5] if tiny or rank == 3 else [7, 8, 14, 16, 23, 33]
    fields = {
        "c": rng.choice(widths),
        "k": rng.choice(widths),
        "filter": axes(1, 2, 3) if tiny else axes(1, 2, 3, 3, 3, 5),
        "stride": axes(1, 1, 1, 2, 3),
        "pad": axes(0, 1, 2),
        "dilation": axes(1, 1, 1, 2),
    }
    groups, width = rng.choice([2, 3, 8] if tiny else [2, 3, 16, 32]), rng.choice([1, 4, 6, 8])
    fields |= rng.choice(
        [
            {},
            {},
            {"filter": 1, "pad": 0, "stride": rng.choice([1, 1, 2])},
            {"filter": 2, "stride": 2, "pad": 0, "dilation": 1},
            {"c": rng.choice([1, 3, 4]), "filter": axes(2, 3, 5), "dilation": 1},
            dict.fromkeys(["c", "k", "groups"], rng.choice([1, 3, *widths])),
            {"groups": groups, "c": groups * width, "k": groups * rng.choice([width, width, 2])},
        ]
    )
    if rng.random() < 0.3:
        fields["pad_end"] = axes(-2, -1, 0, 1, 4)
    try:
        problem = mi.ConvProblem(
            n=rng.choice([1, 2] if tiny else [1, 2, 5, 16, 128]),
            size=axes(*sides),
            dtype=rng.choice(["fp16", "fp16", "fp16", "bf16", "fp32", "int8"]),
            layout=rng.choice(["NHWC", "NCHW"]),
            direction=rng.choice(["fwd", "bwd", "wrw"]),
            transposed=rng.random() < 0.15,
            **fields,
        )
    except mi.BadProblem:
        return random_problem(rng, tiny)
    if problem.flops > 3e8:
        return random_problem(rng, tiny)
    if problem.direction == "fwd" and problem.dtype != "int8" and rng.random() < 0.3:
        return fused(problem, rng.choice(ACTIVATIONS))
    return problem


def random_cases(handle, name, count, tiny):
    """Seeded problems that a solver accepts: every third with its default config, the others with any."""
    rng, cases = random.Random(name), []
    while len(cases) < count:
        problem = random_problem(rng, tiny)
        if offered := options(handle, name, problem):
            cases.append((problem, rng.choice(offered) if len(cases) % 3 else offered[0]))
    return cases


def far_padding_cases(handle, direction):
    """The untuned picks where only the far end is padded or cropped, which no shortcut may overlook."""
    usual = {"n": 2, "c": 8, "k": 16, "size": (4, 4), "filter": 1, "dtype": "fp16", "layout": "NHWC"}
    layers = [
        {"pad_end": (1, 2)},
        {"pad_end": (-1, -2), "layout": "NCHW"},
        {"pad_end": (4, -2), "layout": "NCHW"},  # as many pixels out as in
        {"pad_end": (3, -2), "stride": 2},
        {"pad": "causal", "filter": (3, 2), "c": 16},
        {"pad_end": (2, -1), "filter": (2, 3), "c": 3, "size": (3, 7), "stride": (1, 2)},
        {"pad_end": (3, -1), "filter": 2, "k": 8, "groups": 8},
        {"transposed": True, "filter": 2, "dilation": 3, "output_pad": 2, "size": (2, 2)},
    ]
    problems = [mi.ConvProblem(**usual | fields, direction=direction) for fields in layers]
    picks = [mi.find_convolution(problem, handle) for problem in problems]
    assert not {"GpuNaive", "GpuVendor"} & {pick.solver for pick in picks}
    return [
        (p, admitted(handle, pick.solver, p, pick.config)) for p, pick in zip(problems, picks, strict=True)
    ]


def reported_problems():
    for line in REPORTED.read_text().splitlines():
        fields = json.loads(line)
        if fields.pop("kind") != "invalid":
            directions = ["fwd", "bwd", "wrw"] if fields["direction"] == "all" else [fields["direction"]]
            yield from (mi.ConvProblem(**fields | {"direction": direction}) for direction in directions)


def extreme_activation_faults():
    """Every activation, element by element, from the smallest fp32 numbers to the largest."""
    sizes = np.array([0, 1e-30, 1e-8, 1e-3, 0.09, 0.11, 1, 4.5, 20, 100, 1e36, 1e38, np.finfo("f").max], "f")
    inputs = {"x": np.append(sizes, -sizes).reshape(1, 1, -1), "w": np.ones((1, 1, 1), "f")}
    plain, found = mi.ConvProblem(n=1, c=1, k=1, size=(2 * len(sizes),), filter=1), []
    with mi.Handle("gpu", ":memory:") as handle:
        runtime = handle.target.runtime
        for name in ACTIVATIONS:
            parameters = {"alpha": 1.5, "beta": 0.5, "gamma": 0.5} if name == "power" else {}
            problem = plain.fuse(activation=name, **parameters)
            solution = mi.find_convolution(problem, handle, solver="GpuNaive")
            result = runtime.download(solution(*map(runtime.upload, inputs.values())))
            floor = 1e-6 if name == "gelu" else 1e-37  # its tail cancels, as PyTorch's does
            if not np.allclose(result, problem.reference(inputs)["out"], rtol=1e-4, atol=floor):
                found.append(name)
    return found


def interpreted_faults(cases):
    """For a process with TRITON_INTERPRET=1. A case is a problem, a solver's name and a config."""
    with mi.Handle("gpu", ":memory:") as handle:
        return faults(
            handle, [(problem, admitted(handle, name, problem, config)) for problem, name, config in cases]
        )


def parameter_sizes(ptx):
    declarations = ptx.split(".entry")[1].split(")")[0]
    return [
        int(bits) // 8 * int(count or 1)
        for bits, count in re.findall(
            r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^,\[]*(?:\[(\d+)\])?", declarations
        )
    ]
