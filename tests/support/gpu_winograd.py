"""Checks of GpuWinograd, for the interpreter and the card alike."""

import numpy as np
import torch

import gpu_cases
import miopen_py as mi
from solvers.gpu.device.tensors import TORCH_TYPES


def layer(**fields):
    usual = {
        "n": 2,
        "c": 16,
        "k": 24,
        "size": (6, 8),
        "filter": 3,
        "pad": 1,
        "dtype": "bf16",
        "layout": "NHWC",
    }
    return mi.ConvProblem(**usual | fields)


_VOLUME = {"n": 1, "size": (4, 3, 5)}
# Each is a problem's fields, a tile's outputs and the bands.
SHAPES = {
    "two axes": ({}, "4x4", "1x1x1"),
    "two axes, channels first": ({"layout": "NCHW", "size": (5, 8), "n": 1}, "4x4", "1x1x2"),
    "rows, odd channels": ({"c": 19, "k": 17, "dtype": "fp16", "pad": (2, 0)}, "1x4", "2x2x1"),
    "columns, dilated": (
        {"layout": "NCHW", "filter": (3, 2), "dilation": (1, 2), "pad": (0, 3)},
        "6x1",
        "1x1x2",
    ),
    "volume, two axes": (_VOLUME | {"pad": "causal"}, "1x4x4", "1x1x1x1"),
    "volume, last axis": (_VOLUME | {"n": 2, "pad_end": (1, 2, -1), "dtype": "fp16"}, "1x1x4", "1x2x1x1"),
    "volume, middle axis": (
        _VOLUME | {"dtype": "fp32", "filter": (2, 3, 2), "layout": "NCHW"},
        "1x4x1",
        "1x1x1x1",
    ),
}


def run(handle, problem, inputs, config=None, **changes):
    """The error relative to each image's largest result, and whether the direct kernel stepped in."""
    runtime = handle.target.runtime
    config = config or mi.find_convolution(problem, handle, solver="GpuWinograd").config
    option = gpu_cases.admitted(handle, "GpuWinograd", problem, {**config, **changes})
    plan = option.solver.GetSolution(gpu_cases.context(handle), problem, option.config)
    dtype = TORCH_TYPES[problem.dtype]
    tensors = {name: torch.as_tensor(values).to(runtime.device, dtype) for name, values in inputs.items()}
    expected = problem.reference({name: tensor.double().cpu().numpy() for name, tensor in tensors.items()})[
        "out"
    ]
    out, workspace = runtime.allocator(problem.operands[2])(), runtime.take_workspace(option.workspace)
    runtime.poison(out), runtime.poison(workspace)
    first, second, *others = tensors
    plan.run(tensors[first], tensors[second], out, workspace, **{name: tensors[name] for name in others})
    result = out.double().cpu().numpy()
    assert (np.isnan(result) == np.isnan(expected)).all()
    groups = 1 if problem.direction == "wrw" else problem.n
    errors, sizes = (np.nanmax(np.abs(a).reshape(groups, -1), 1) for a in (result - expected, expected))
    return (errors / np.maximum(sizes, 1e-300)).max(), bool(workspace[:4].any())


def random_inputs(problem):
    rng = np.random.default_rng(0)
    return {each.name: rng.standard_normal(each.shape) for each in problem.operands if each.access == "read"}


def shape_outcome(name, direction):
    fields, outputs, bands = SHAPES[name]
    problem = layer(**fields, direction=direction)
    if direction == "fwd":
        problem = gpu_cases.fused(problem, "leakyrelu")
    with mi.Handle("gpu", ":memory:") as handle:
        error, direct = run(handle, problem, random_inputs(problem), outputs=outputs, bands=bands)
    return error < problem.tolerance("standard"), direct


def _scaled(first_scale, second_scale):
    return lambda first, second: (first * first_scale, second * second_scale)


def _outlier(first, second):
    first[..., 3] *= 1e12
    return first, second


def _unheeded_outlier(first, second):
    first[..., 3] *= 1e12
    second[..., 3] = second[3:4] = 0
    return first, second


def _images_apart(first, second):
    first[0] *= 1e20
    first[1] *= 1e-20
    return first, second


def _blank_image(first, second):
    first[0] = 0
    return first, second


def _large_mean(first, second):
    return first + 200, second - second.mean((1, 2), keepdims=True)


def _nan(first, second):
    first[1, 2, 3, 4] = np.nan
    return first, second


# How to change random operands, and the directions in which the direct kernel must then step in.
DATA = {
    "huge": (_scaled(1e20, 1), ()),
    "tiny": (_scaled(1e-20, 1e-10), ()),
    "opposite": (_scaled(1e-30, 1e30), ()),
    "outlier channel": (_outlier, ()),
    "outlier that meets zeros": (_unheeded_outlier, ("fwd", "bwd")),
    "images far apart": (_images_apart, ()),
    "blank image": (_blank_image, ()),
    "large mean": (_large_mean, ("fwd",)),
    "large mean, centred gradient": (lambda first, second: _large_mean(second, first)[::-1], ("wrw",)),
    "NaN": (_nan, ("fwd", "bwd", "wrw")),
}


def data_outcome(name, direction, **fields):
    problem = layer(**{"pad": 0, "size": (6, 6)} | fields, direction=direction)
    inputs = random_inputs(problem)
    inputs = dict(zip(inputs, DATA[name][0](*inputs.values()), strict=True))
    with mi.Handle("gpu", ":memory:") as handle:
        error, direct = run(handle, problem, inputs, outputs="4x4")
    return error < problem.tolerance("standard"), direct
