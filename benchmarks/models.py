"""Whole models beside their peers, on our kernels alone. Each figure is a median of interleaved rounds.

python -m benchmarks.models cpu [inference mobile sizes training replay memory]
python -m benchmarks.models gpu [inference fused replay memory]

The CPU run needs onnxruntime and onnxscript.
"""

from __future__ import annotations

import argparse
import copy
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

import miopen_py as mi
from benchmarks import networks
from miopen_py.torch import OptimizedModule, optimize, problems_of

CAPTURE = "+convolution"
Contenders = dict[str, Callable[[], object]]


class Bench:
    def __init__(self, target: str, db: str, budget_s: float | None, rounds: int) -> None:
        self.target, self.db, self.budget_s, self.rounds = target, db, budget_s, rounds
        self.on_gpu = target == "gpu"
        self.device, self.dtype = ("cuda", torch.float16) if self.on_gpu else ("cpu", torch.float32)
        self.tuned = mi.Handle(target, db, exclude=["vendor"])
        self.untuned = self.tuned.replace(db=":memory:")

    def variants(self) -> dict[str, tuple[mi.Handle, str | None]]:
        """The handle and `capture` of each of our contenders."""
        return {
            "tuned": (self.tuned, CAPTURE),
            "untuned": (self.untuned, CAPTURE),
            "no capture": (self.tuned, None),
        }

    def optimized(self, model: torch.nn.Module) -> dict[str, OptimizedModule]:
        return {name: optimize(model, h, capture=capture) for name, (h, capture) in self.variants().items()}

    def tune(self, fast: OptimizedModule, x: torch.Tensor) -> None:
        if self.budget_s != 0:
            fast.tune(x, budget_s=self.budget_s)

    def placed(self, value):
        moved = value.to(self.device, self.dtype)
        return moved.to(memory_format=torch.channels_last) if self.on_gpu else moved

    def images(self, batch: int, height: int = 224, width: int = 224) -> torch.Tensor:
        return self.placed(torch.randn(batch, 3, height, width))

    def timed_ms(self, call: Callable[[], object], repeats: int = 1) -> float:
        self.tuned.target.runtime.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        self.tuned.target.runtime.synchronize()
        return (time.perf_counter() - start) * 1e3 / repeats

    def race(self, contenders: Contenders) -> dict[str, float]:
        repeats = {}
        for name, call in contenders.items():
            warm_ms = min(self.timed_ms(call) for _ in range(3))
            repeats[name] = max(1, min(200, round(40 / warm_ms)))
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(self.rounds):
            for name, call in list(contenders.items())[:: -1 if turn % 2 else 1]:
                if not self.on_gpu:
                    time.sleep(0.1)  # the last contender's threads spin for a while
                if repeats[name] > 1:
                    call()
                times[name].append(self.timed_ms(call, repeats[name]))
        return {name: statistics.median(taken) for name, taken in times.items()}


def row(what: str, times: dict[str, float], peer: str, unit: str = "ms") -> str:
    ours = [f"{name} {t:.3f} {unit} ({times[peer] / t:.2f}x)" for name, t in times.items() if name != peer]
    return f"{what}: {peer} {times[peer]:.3f} {unit} | " + " | ".join(ours)


def onnx_runtime(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], object]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with tempfile.TemporaryDirectory() as directory:
        torch.onnx.export(model, (x,), path := f"{directory}/model.onnx", input_names=["x"], verbose=False)
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x.numpy()})


def against_peer(bench: Bench, name: str, model: torch.nn.Module, batch: int) -> str:
    x = bench.images(batch)
    ours = bench.optimized(model)
    bench.tune(ours["tuned"], x)
    if bench.on_gpu:
        compiled = torch.compile(model, mode="reduce-overhead", dynamic=False)
        peer = {"torch.compile": lambda: compiled(x)}
    else:
        peer = {"ONNX Runtime": onnx_runtime(model, x)}
    with torch.no_grad():
        times = bench.race(
            {**peer, "eager": lambda: model(x), **{n: lambda f=f: f(x) for n, f in ours.items()}}
        )
        exact = copy.deepcopy(model).double()(x[:8].double())
        errors = [((f(x)[:8] - exact).abs().max() / exact.abs().max()).item() for f in (ours["tuned"], model)]
    return row(f"{name}, batch {batch}", times, *peer) + " | error {:.1e}, eager's {:.1e}".format(*errors)


def inference(bench: Bench) -> Iterator[str]:
    model = bench.placed(networks.resnet50())
    for batch in (128, 1) if bench.on_gpu else (1, 8):
        yield against_peer(bench, "ResNet-50", model, batch)


def mobile(bench: Bench) -> Iterator[str]:
    yield against_peer(bench, "MobileNetV2", bench.placed(networks.mobilenetv2()), 1)


def sizes(bench: Bench) -> Iterator[str]:
    """Each size is timed at its first and only call, after five other sizes have loaded the kernels."""
    model, rng = bench.placed(networks.resnet50()), np.random.default_rng(0)
    # Each has its own sizes and handle, or one would find the other's plans cached.
    for variant in ("untuned", "tuned", "no capture"):
        handle, capture = bench.variants()[variant]
        contenders = [("eager", model), (variant, optimize(model, handle.replace(), capture=capture))]
        totals = {name: 0.0 for name, _ in contenders}
        sides = zip(*(rng.permutation(np.arange(160, 321))[:55].tolist() for _ in range(2)), strict=True)
        with torch.no_grad():
            for index, (height, width) in enumerate(sides):
                x = bench.images(1, height, width)
                for name, network in contenders[:: -1 if index % 2 else 1]:
                    totals[name] += bench.timed_ms(partial(network, x)) * (index >= 5) / 50
        yield row("ResNet-50 on fifty unseen sizes, mean", totals, "eager")


def training(bench: Bench) -> Iterator[str]:
    def stepper(model: torch.nn.Module, x: torch.Tensor) -> Callable[[], None]:
        optimiser, labels = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9), torch.arange(len(x))

        def step() -> None:
            optimiser.zero_grad()
            F.cross_entropy(model(x), labels.to(x.device)).backward()
            optimiser.step()

        return step

    contenders = {}
    for layout, memory_format in (("NCHW", torch.contiguous_format), ("NHWC", torch.channels_last)):
        model = networks.resnet50().to(bench.device, memory_format=memory_format).train()
        x = bench.images(8).float().contiguous(memory_format=memory_format)
        contenders[f"eager {layout}"] = stepper(model, x)
        contenders[f"untuned {layout}"] = stepper(optimize(copy.deepcopy(model), bench.untuned), x)
    bench.tune(fast := optimize(copy.deepcopy(model), bench.tuned), x)
    times = bench.race({**contenders, "tuned NHWC": stepper(fast, x)})
    yield row("ResNet-50 training step, batch 8", times, min(("eager NCHW", "eager NHWC"), key=times.get))


def fused(bench: Bench) -> Iterator[str]:
    totals = {"eager": 0.0, "tuned": 0.0}
    for plain, count in mi.load_workload("resnet50", batch=128, dtype="fp16", layout="NHWC").items():
        solution = mi.find_convolution(
            plain.replace(constant_weights=True).fuse(bias=True, activation="relu"), bench.tuned
        )
        x, w, bias = (
            torch.randn(s, device="cuda", dtype=torch.half) for s in (plain.x_shape, plain.w_shape, plain.k)
        )
        eager = (x.movedim(-1, 1), w.movedim(-1, 1), bias, plain.stride, plain.pad)
        calls = {
            "eager": lambda eager=eager: F.conv2d(*eager).relu_(),
            "tuned": lambda s=solution, x=x, w=w, bias=bias: s(x, w, bias=bias),
        }
        for name, time_ms in bench.race(calls).items():
            totals[name] += count * time_ms
    yield row("Convolution + bias + ReLU, ResNet-50's layers at batch 128", totals, "eager")


def replay(bench: Bench) -> Iterator[str]:
    """A chain of 1x1 layers of 32,768 FLOP on the CPU, and of 3x3 layers of 14 MFLOP on a GPU."""
    if bench.on_gpu:
        problem = mi.ConvProblem(n=1, c=64, k=64, size=(14, 14), filter=3, pad=1, dtype="fp16", layout="NHWC")
    else:
        problem = mi.ConvProblem(n=1, c=16, k=16, size=(8, 8), filter=1, layout="NHWC")
    if bench.budget_s != 0:
        mi.tune(problem, bench.tuned, budget_s=bench.budget_s)
    inputs, upload = problem.sample(np.random.default_rng(0)), bench.tuned.target.runtime.upload
    w, arrays = upload(inputs["w"]), [upload(inputs["x"]) for _ in range(51)]

    def chain(call: Callable[..., object]) -> None:
        for x, y in itertools.pairwise(arrays):
            call(x, w, out=y)

    for name, (handle, capture) in bench.variants().items():
        solution, buffer = mi.find_convolution(problem, handle), mi.CommandBuffer(handle, capture)
        chain(partial(buffer.add, solution))
        times = bench.race({"one by one": partial(chain, solution), name: buffer.run})
        yield row(f"Fifty of {problem.label()}", times, "one by one")


CHILD = """
import re, sys, time, torch, miopen_py as mi
from benchmarks import models, networks
from miopen_py.torch import optimize
target, db, batch, ours = sys.argv[1:]
gpu = target == "gpu"
model, x = networks.resnet50(), torch.randn(int(batch), 3, 224, 224)
if gpu:
    model, x = (value.to("cuda", torch.half, memory_format=torch.channels_last) for value in (model, x))
    torch.cuda.synchronize()
start = time.perf_counter()
if ours == "yes":
    model = optimize(model, mi.Handle(target, db, exclude=["vendor"]), capture=models.CAPTURE)
with torch.no_grad():
    model(x).cpu()
    first = time.perf_counter() - start
    for _ in range(3):
        model(x)
# `ru_maxrss` would start from the parent's size.
resident = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(first, torch.cuda.max_memory_allocated() if gpu else resident)
"""


def new_process(bench: Bench, batch: int, ours: bool) -> list[float]:
    command = [sys.executable, "-c", CHILD, bench.target, bench.db, str(batch), "yes" if ours else "no"]
    return list(map(float, subprocess.check_output(command, cwd=Path(__file__).parent.parent).split()))


def prepared_bytes(bench: Bench, model: torch.nn.Module, x: torch.Tensor) -> int:
    """What `bind` keeps allocated, over the model's layers."""
    total, upload = 0, bench.tuned.target.runtime.upload
    allocated = torch.cuda.memory_allocated if bench.on_gpu else lambda: tracemalloc.get_traced_memory()[0]
    for problem, count in problems_of(model, x).items():
        solution = mi.find_convolution(problem, bench.tuned)
        w = upload(problem.sample(np.random.default_rng(0))["w"])
        solution.bind(w)  # loads the kernels
        tracemalloc.start()
        before = allocated()
        bound = solution.bind(w)
        total += count * (allocated() - before)
        tracemalloc.stop()
        del bound
    return total


def memory(bench: Bench) -> Iterator[str]:
    """On the CPU the process's peak resident size; on a GPU the allocator's peak."""
    batch = 128 if bench.on_gpu else 8
    (_, eager), (first_s, ours) = (new_process(bench, batch, ours) for ours in (False, True))
    prepared = prepared_bytes(bench, bench.placed(networks.resnet50()), bench.images(batch))
    yield (
        f"Peak memory at batch {batch}: eager {eager / 1e6:.0f} MB | ours {ours / 1e6:.0f} MB | "
        f"prepared weights {prepared / 1e6:.0f} MB | the rest {(ours - prepared) / eager:.2f}x eager's | "
        f"first call in a new process {first_s:.2f} s"
    )


SECTIONS = {
    "cpu": [inference, mobile, sizes, training, replay, memory],
    "gpu": [replay, inference, memory, fused],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=SECTIONS)
    parser.add_argument("sections", nargs="*")
    parser.add_argument("--db", help="keeps the tuning for the next run")
    parser.add_argument(
        "--budget", type=float, help="seconds of tuning for each problem; 0 uses --db as it is"
    )
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as directory:
        bench = Bench(
            options.target, options.db or os.path.join(directory, "find.db"), options.budget, options.rounds
        )
        print(bench.tuned.target.identity.name, "torch", torch.__version__)
        for section in SECTIONS[options.target]:
            if section.__name__ in options.sections or not options.sections:
                for line in section(bench):
                    print(line, flush=True)


if __name__ == "__main__":
    main()
