"""The float64 reference, against PyTorch."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import miopen_py as mi
from miopen_py.problems.conv import reference


def random_problem(rng, rank, **fields):
    def axes(low, high):
        return tuple(rng.integers(low, high + 1, rank))

    while True:
        groups, stride, dilation = rng.integers(1, 4), axes(1, 3), axes(1, 3)
        extra = tuple(rng.integers(0, np.maximum(stride, dilation))) if fields.get("transposed") else 0
        try:
            return mi.ConvProblem(
                n=rng.integers(1, 4),
                c=groups * rng.integers(1, 4),
                k=groups * rng.integers(1, 4),
                size=axes(1, 8),
                filter=axes(1, 4),
                stride=stride,
                pad=axes(0, 4),
                pad_end=axes(-2, 4) if rng.integers(2) else None,
                dilation=dilation,
                groups=groups,
                output_pad=extra,
                **fields,
            )
        except mi.BadProblem:
            continue


def padded(tensor, ends):
    """Pads before it crops, as PyTorch cannot crop more than there is."""
    return F.pad(F.pad(tensor, [max(end, 0) for end in ends]), [min(end, 0) for end in ends])


def pytorch_result(problem, inputs):
    def tensor(name, shape):
        values = torch.from_numpy(inputs.get(name, np.zeros(shape)).astype(np.float64))
        return (values.movedim(-1, 1) if problem.channels_last else values).contiguous().requires_grad_()

    x, w = tensor("x", problem.x_shape), tensor("w", problem.w_shape)
    geometry = (problem.stride, [0] * problem.rank, problem.dilation, problem.transposed, problem.output_pad)
    ends = [
        end for axis in reversed(range(problem.rank)) for end in (problem.pad[axis], problem.pad_after[axis])
    ]
    if problem.transposed:
        result = padded(torch.convolution(x, w, None, *geometry, problem.groups), [-end for end in ends])
    else:
        result = torch.convolution(padded(x, ends), w, None, *geometry, problem.groups)
    if problem.direction != "fwd":
        wanted = x if problem.direction == "bwd" else w
        (result,) = torch.autograd.grad(result, wanted, tensor("dy", problem.y_shape))
    return (result.movedim(1, -1) if problem.channels_last else result).detach().numpy()


def assert_reference(problem, inputs, expected, rng):
    np.testing.assert_allclose(problem.reference(inputs)["out"], expected, atol=1e-11, err_msg=repr(problem))
    indices = rng.integers(0, expected.size, 20)
    sampled = problem.reference_at(inputs, "out", indices)
    np.testing.assert_allclose(sampled, expected.reshape(-1)[indices], atol=1e-11, err_msg=repr(problem))


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_matches_pytorch(direction, rank, layout):
    rng = np.random.default_rng(rank)
    kinds = [
        *itertools.product(["fp32", "fp16", "bf16"], [False, True]),
        *[("int8", False)] * (direction == "fwd"),
    ]
    for dtype, transposed in kinds * 4:
        problem = random_problem(
            rng, rank, direction=direction, layout=layout, dtype=dtype, transposed=transposed
        )
        inputs = problem.sample(rng)
        assert_reference(problem, inputs, pytorch_result(problem, inputs), rng)


@pytest.mark.parametrize("direction", ["fwd", "bwd", "wrw"])
def test_working_in_blocks_changes_nothing(direction, monkeypatch):
    monkeypatch.setattr(reference, "_COLUMN_ELEMENTS", 500)
    rng = np.random.default_rng(0)
    problem = mi.ConvProblem(n=3, c=4, k=6, size=(7, 8), filter=3, pad=1, groups=2, direction=direction)
    inputs = problem.sample(rng)
    assert_reference(problem, inputs, pytorch_result(problem, inputs), rng)


@pytest.mark.parametrize(
    ("fusion", "activate"),
    [
        ({"activation": "pasthru"}, lambda v: v),
        ({"activation": "logistic"}, torch.sigmoid),
        ({"activation": "tanh", "alpha": 2, "beta": 3}, lambda v: 3 * torch.tanh(2 * v)),
        ({"activation": "relu"}, F.relu),
        ({"activation": "softrelu"}, F.softplus),
        ({"activation": "abs"}, torch.abs),
        ({"activation": "power", "alpha": 1, "beta": 2, "gamma": 3}, lambda v: F.relu(1 + 2 * v) ** 3),
        ({"activation": "clippedrelu", "alpha": 1}, lambda v: v.clamp(0, 1)),
        ({"activation": "leakyrelu"}, F.leaky_relu),
        ({"activation": "elu"}, F.elu),
        ({"activation": "gelu"}, F.gelu),
        ({"activation": "silu"}, F.silu),
        ({"activation": "hardswish"}, F.hardswish),
    ],
)
def test_fused_matches_pytorch(fusion, activate):
    rng = np.random.default_rng(1)
    for rank, layout, transposed in itertools.product([1, 2], ["NCHW", "NHWC"], [False, True]):
        plain = random_problem(rng, rank, layout=layout, transposed=transposed)
        problem = plain.fuse(bias=True, residual=True, **fusion)
        inputs = problem.sample(rng)
        bias = inputs["bias"].reshape(-1, *[1] * rank * (layout == "NCHW"))
        residual = inputs["residual_scale"] * inputs["residual"].astype(np.float64)
        total = inputs["conv_scale"] * pytorch_result(plain, inputs) + residual + bias
        assert_reference(problem, inputs, activate(torch.from_numpy(total)).numpy(), rng)


def test_an_empty_batch_has_zero_weight_gradients():
    problem = mi.ConvProblem(n=0, c=2, k=3, size=(4, 4), filter=3, direction="wrw")
    result = problem.reference(problem.sample(np.random.default_rng(0)))["out"]
    assert result.shape == (3, 2, 3, 3)
    assert not result.any()
