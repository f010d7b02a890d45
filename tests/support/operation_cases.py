"""Small, awkward problems of each operation between convolutions."""

import math

import numpy as np

import miopen_py as mi
from miopen_py.internal import (
    AttentionProblem,
    BottleneckProblem,
    ConcatProblem,
    CopyProblem,
    ElementwiseProblem,
    MatmulProblem,
    NormProblem,
    PoolProblem,
    ProjectionProblem,
    ReduceProblem,
    ResizeProblem,
    SoftmaxProblem,
    Term,
    View,
)

WIDTHS = (1, 2, 3, 4, 7, 16, 21, 64, 85, 130)
CLAMP = Term("clamp", (0,), (-0.5, 2))


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _shape(rng):
    shape = [pick(rng, 1, 2, 3, 5) for _ in range(rng.integers(0, 5))]
    shape.insert(rng.integers(len(shape) + 1), pick(rng, *WIDTHS))
    return (*shape, pick(rng, *WIDTHS)) if math.prod(shape) < 500 else tuple(shape)


def _view(rng, shape, dtype, is_permuted):
    """It ends on its operand's last element, so that reading past it faults."""
    strides, step, is_plain = [0] * len(shape), 1, rng.random() < 0.5
    for axis in rng.permutation(len(shape)) if is_permuted else reversed(range(len(shape))):
        if is_plain or rng.random() < 0.8:
            strides[axis] = step if is_plain else step * pick(rng, 1, 1, 1, 2)
            step = strides[axis] * (shape[axis] + (0 if is_plain else pick(rng, 0, 0, 3)))
    offset = pick(rng, 0, 0, 5)
    last = offset + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))
    return View(last + 1, offset, strides, dtype)


def elementwise(rng, dtype):
    shape = _shape(rng)
    inputs = _view(rng, shape, dtype, False), _view(rng, shape, "fp32", rng.random() < 0.3)
    terms = (
        Term("const", (), (rng.random(),)),
        Term("mul", (0, 2)),
        Term("sub", (3, 1)),
        Term("clamp", (4,), (-1, 2)),
    )
    return ElementwiseProblem(shape=shape, inputs=inputs, expression=terms, dtype=dtype)


def copy(rng, dtype):
    shape, is_padded = _shape(rng), rng.random() < 0.5
    pad = [[pick(rng, 0, 0, 1, 2, 19 * (side > 5)) for _ in range(2)] for side in shape] if is_padded else ()
    source, mode = (
        _view(rng, shape, "fp32", rng.random() < 0.7),
        pick(rng, "constant", "reflect", "replicate"),
    )
    return CopyProblem(shape=shape, source=source, dtype=dtype, pad=pad, mode=mode, value=-1.5)


def concat(rng, dtype):
    rows = pick(rng, 1, 2, 9, 200)
    widths = [pick(rng, *WIDTHS, 5000 // rows) for _ in range(pick(rng, 1, 2, 3, 20))]
    pitches = [pick(rng, width, width, width + 3, 0) for width in widths]
    views = [
        View(2 + (rows - 1) * pitch + width, 2, (pitch, 1), pick(rng, dtype, "fp32"))
        for width, pitch in zip(widths, pitches, strict=True)
    ]
    return ConcatProblem(rows=rows, widths=widths, inputs=views, dtype=dtype)


def _size(rng):
    rank = pick(rng, 1, 2, 2, 3)
    return [int(side) for side in rng.integers(1, (60, 18, 7)[rank - 1], rank)]


def pool(rng, dtype):
    size = _size(rng)
    window, stride, pad = (
        [pick(rng, *each) for _ in size] for each in ((1, 2, 3, 3, 5), (1, 2, 3), (0, 0, 1, 2))
    )
    flags = {"ceil_mode": rng.random() < 0.5, "count_include_pad": rng.random() < 0.5}
    sizes = {"n": pick(rng, 1, 3), "c": pick(rng, *WIDTHS), "size": size}
    return PoolProblem(
        **sizes, window=window, stride=stride, pad=pad, mode=pick(rng, "max", "avg"), **flags, dtype=dtype
    )


def reduce(rng, dtype):
    inner = pick(rng, 1, 1, 1, *WIDTHS, 2100)
    length = pick(rng, 1, 5, 49, 130, 60_000 // inner)
    op = pick(rng, "sum", "mean", "max")
    return ReduceProblem(outer=pick(rng, 1, 1, 2, 13), length=length, inner=inner, op=op, dtype=dtype)


def norm(rng, dtype):
    groups, width = pick(rng, 1, 1, 3, 32), pick(rng, *WIDTHS)
    pixels = pick(rng, 1, 1, 7, 40_000 // (groups * width))
    return NormProblem(
        n=pick(rng, 1, 2, 3, 13),
        pixels=pixels,
        c=groups * width,
        groups=groups,
        eps=1e-3,
        **pick(rng, {}, {"affine": False}, {"centred": False, "activation": Term("leakyrelu", (0,), (0.2,))}),
        dtype=dtype,
    )


def resize(rng, dtype):
    size, mode = _size(rng), pick(rng, "nearest", "linear")
    out_size = [pick(rng, side, 2 * side, side + 3, side // 3 + 1) for side in size]
    corners = mode == "linear" and rng.random() < 0.5
    scales = [
        np.float32(a - corners) / np.float32(max(b - corners, 1)) for a, b in zip(size, out_size, strict=True)
    ]
    sizes = {"n": pick(rng, 1, 2), "c": pick(rng, *WIDTHS), "size": size, "out_size": out_size}
    return ResizeProblem(**sizes, mode=mode, scales=scales, align_corners=corners, dtype=dtype)


def projection(rng, dtype):
    n, pixels = pick(rng, 1, 1, 3), pick(rng, 1, 3, 6, 13, 49, 64, 500)
    widths = [pick(rng, *WIDTHS) for _ in range(pick(rng, 1, 2, 9))]
    views = [View(1 + n * pixels * (width + 2), 3, (width + 2, 1), dtype) for width in widths]
    normed = {"affine": True, "before": Term("leakyrelu", (0,), (0.3,))}
    steps = pick(rng, normed, {"gated": True, "residual": True, "activation": CLAMP}, {})
    return ProjectionProblem(n=n, pixels=pixels, widths=widths, inputs=views, k=pick(rng, *WIDTHS), **steps)


def bottleneck(rng, dtype):
    c, expands = pick(rng, *WIDTHS), rng.random() < 0.7
    taps, stride, dilation = pick(rng, (3, 1, 1), (3, 2, 1), (5, 1, 2), (2, 3, 1))
    window = {
        "filter": (pick(rng, 1, 3, 7), taps),
        "stride": (pick(rng, 1, 2), stride),
        "dilation": (pick(rng, 1, 1, 3), dilation),
    }
    pads = {name: (pick(rng, 0, 1, 2), pick(rng, 0, 1, 1, 4)) for name in ("pad", "pad_end")}
    return BottleneckProblem(
        n=pick(rng, 1, 1, 2),
        size=(pick(rng, 1, 7, 12, 60), pick(rng, 2, 7, 19, 150)),
        c=c,
        hidden=pick(rng, *WIDTHS) if expands else c,
        k=pick(rng, *WIDTHS),
        expands=expands,
        squeezed=pick(rng, 0, 0, 5, 70),
        **window,
        **pads,
        activations=(CLAMP, Term("elu", (0,), (0.5,)), CLAMP, Term("hardsigmoid", (0,)), None),
        residual=rng.random() < 0.5,
    )


def attention(rng, dtype):
    sides = {"n": pick(rng, 1, 2), "heads": pick(rng, 1, 3), "queries": pick(rng, *WIDTHS, 700)}
    sides |= {"masks": pick(rng, 1, sides["n"])} | {
        name: pick(rng, *WIDTHS) for name in ("keys", "depth", "width")
    }
    *rows, scores = AttentionProblem(**sides, inputs=[View(1 << 20, 0, (0, 0, 0, 1))] * 3, scale=1).shapes
    views = [View.dense(shape) for shape in rows]
    views = [View(2 * v.size + 3, v.size + 3, v.strides) if rng.random() < 0.5 else v for v in views]
    views += [_view(rng, scores, dtype, True)] * pick(rng, 0, 1)
    return AttentionProblem(**sides, inputs=views, scale=pick(rng, 1, 3) / math.sqrt(sides["depth"]))


def matmul(rng, dtype):
    batch = [pick(rng, 1, 2, 3) for _ in range(pick(rng, 1, 2))]
    rows, depth, columns = (pick(rng, *WIDTHS, most) for most in (800, 600, 16))
    a, b = (
        _view(rng, (*batch, *sides), dtype, rng.random() < 0.6) for sides in ((rows, depth), (depth, columns))
    )
    return MatmulProblem(batch=batch, rows=rows, depth=depth, columns=columns, a=a, b=b)


def softmax(rng, dtype):
    return SoftmaxProblem(
        outer=pick(rng, 1, 2, 130), length=pick(rng, *WIDTHS, 5000), inner=pick(rng, 1, 1, 1, *WIDTHS, 2500)
    )


MAKERS = (elementwise, copy, concat, pool, reduce, norm, resize)
CHAINS = (projection, bottleneck, attention, matmul, softmax)  # in fp32, on the CPU


def cases(make, count, dtype="fp32", seed=0):
    rng, problems = np.random.default_rng(seed), []
    while len(problems) < count:
        try:
            problem = make(rng, dtype)
        except mi.BadProblem:
            continue
        if math.prod(problem.y_shape) < 150_000:
            problems.append(problem)
    return problems
