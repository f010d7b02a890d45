"""Very large problems: offsets past 32 bits, and scratch that does not grow with them."""

import mmap

import numpy as np
import pytest

import miopen_py as mi
from solvers.cpu.jit.program import Program

MAP_NORESERVE = 0x4000
SCRATCH_LIMIT = 32 << 20  # for two threads; twice that for sixteen


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("taps", [1, 2])
def test_offsets_past_32_bits(bench, layout, taps):
    small = mi.ConvProblem(n=2, c=8, k=8, size=(2 * taps,) * 2, filter=taps, stride=taps, layout=layout)
    side = 20_000
    huge = small.replace(size=(side, side), stride=side - taps)
    inputs = small.sample(np.random.default_rng(0))
    memory = mmap.mmap(-1, 4 * int(np.prod(huge.x_shape)), flags=mmap.MAP_PRIVATE | MAP_NORESERVE)
    x = np.frombuffer(memory, np.float32).reshape(huge.x_shape)
    assert x.size > 2**32
    corners = np.r_[:taps, side - taps : side]
    rows, columns = np.ix_(corners, corners)
    x[(slice(None), rows, columns) if huge.channels_last else (..., rows, columns)] = inputs["x"]
    expected = small.reference(inputs)["out"]
    for solver, _ in bench.candidates(huge, configs=1):
        y = mi.find_convolution(huge, mi.Handle(db=":memory:"), solver=solver.name)(x, inputs["w"])
        np.testing.assert_allclose(y, expected, atol=1e-5, err_msg=solver.name)


@pytest.mark.parametrize("threads", [2, 16])
@pytest.mark.parametrize("network", ["resnet50", "mobilenetv2", "unet", "resnet3d", "audio"])
def test_scratch_is_bounded_at_any_batch(make_bench, network, threads):
    bench = make_bench(threads=threads)
    for index, layer in enumerate(dict.fromkeys(mi.load_workload(network))):
        changes = {"n": (8, 80)[index % 2], "layout": ("NCHW", "NHWC")[index // 2 % 2]}
        for direction in ("fwd", "bwd", "wrw"):
            problem = layer.replace(**changes, direction=direction).canonical()
            ranked = bench.candidates(problem, configs=1)
            solver, config = max(ranked, key=lambda pair: pair[0].GetWti(bench.ctx, problem))
            run = solver.GetSolution(bench.ctx, problem, config).run
            if isinstance(run, Program):
                assert threads * run.scratch_bytes <= SCRATCH_LIMIT * (1 if threads == 2 else 2), problem
